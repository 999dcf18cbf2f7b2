"""A job that is stopped says so."""

import asyncio
import threading
import warnings

import pytest

from nbinfer import NbinferWarning
from tests.support import paced, wait_until

ENDLESS = {"max_new_tokens": 400, "ignore_eos": True, "logits_processors": [paced(0.05)]}


def stop_from_a_thread(pipe):
    """Once the next job is under way."""
    earlier = pipe.last_job

    def stop():
        wait_until(lambda: (job := pipe.last_job) is not earlier and job.responses[0].token_ids)
        pipe.last_job.cancel()

    threading.Thread(target=stop).start()


def test_a_batch_that_is_stopped_from_elsewhere_warns_and_is_not_shown_as_done(pipe, capsys):
    stop_from_a_thread(pipe)
    with pytest.warns(NbinferWarning, match="2 of 2 answers are cut off"):
        answers = pipe(["a", "b"], use_tqdm=True, **ENDLESS)
    assert [each.finish_reason for each in answers] == ["abort"] * 2
    shown = capsys.readouterr().err
    assert "0/2 rows · stopped" in shown and "2/2" not in shown
    assert repr(pipe.last_job) == "<Job: 0 of 2 rows done, stopped>"


def test_every_way_to_wait_hears_of_it(pipe):
    async def awaited():
        job = pipe.submit("a", **ENDLESS)
        asyncio.get_running_loop().call_soon(job.cancel)
        await job

    for wait in (
        pipe,
        pipe.chat,
        lambda *a, **k: pipe.submit(*a, **k).result(),
        lambda *a, **k: [*pipe.stream_infer(*a, **k)],
    ):
        stop_from_a_thread(pipe)
        with pytest.warns(NbinferWarning, match="The answer is cut off"):
            wait("a", **ENDLESS)
    with pytest.warns(NbinferWarning, match="The answer is cut off"):
        asyncio.run(awaited())


def test_whoever_cancels_needs_no_warning(pipe):
    job = pipe.submit("a", **ENDLESS)
    job.cancel()
    with warnings.catch_warnings(action="error"):
        assert job.result().finish_reason == "abort"
