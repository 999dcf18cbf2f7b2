"""Whose prompts a crash leaves on the disk."""

import os
import signal
import stat
import sys
import time

import pytest

from nbinfer import Pipeline
from nbinfer.crash.render import as_text
from nbinfer.state import crash_store
from nbinfer.system.scrub import without_messages
from tests.server.serving import request, steer
from tests.support import GPTQ, paced, wait_until

pytestmark = pytest.mark.filterwarnings("ignore::nbinfer.NbinferWarning")

CALLERS = {
    "messages": [{"role": "user", "content": "caller-text"}],
    "stop": "caller-stop",
    "response_format": {"type": "regex_schema", "regex_schema": "caller-pattern"},
}


def quoting_crash(mark):
    """Once, it fails as a library might: with a warning and an error that quote the request."""

    def crash(input_ids, logits):
        if not mark.exists():
            mark.touch()
            print("cannot read", "-".join(["caller", "text"]), file=sys.stderr, flush=True)
            time.sleep(0.3)
            raise MemoryError("-".join(["caller", "text"]))
        return logits

    return crash


@pytest.mark.parametrize(
    ("policy", "stored"),
    [(None, 1), pytest.param("all", 2, marks=pytest.mark.slow), pytest.param("none", 0, marks=pytest.mark.slow)],
)
@pytest.mark.slow
def test_a_crash_stores_only_the_prompts_that_it_may(home, tmp_path, monkeypatch, policy, stored):
    with Pipeline(GPTQ, device="cpu", **{"store_prompts": policy} if policy else {}) as pipe:
        job = pipe.submit("owner-text", ignore_eos=True, max_new_tokens=2000, logits_processors=[paced(0.02)])
        wait_until(lambda: pipe.status().tokens_generated)
        steer(monkeypatch, pipe, quoting_crash(tmp_path / "crashed"))
        status, _, reply = request(pipe.serve(port=0), "/v1/chat/completions", CALLERS)
        assert (status, reply["choices"][0]["message"]["content"].strip()) == (200, "caller-pattern")
        job.cancel()
        (report,) = pipe.crashes
    files = [path for path in home.rglob("*") if path.is_file()]
    holding = {word: {path.suffix for path in files if word in path.read_bytes()} for word in (b"caller-", b"owner-")}
    assert holding[b"caller-"] == ({".json", ".replay", ".log"} if policy == "all" else set())
    assert holding[b"owner-"] == ({".replay"} if stored else set())
    assert not any(stat.S_IMODE(path.stat().st_mode) & 0o077 for path in files)
    assert report.error.startswith("MemoryError") and "in crash" in report.python_stack
    assert crash_store.load(report.id) == report and report.stored_prompts == stored
    for shown in (str(report), as_text(report), report._repr_html_()):
        assert ("stored beside this report" in shown) == bool(stored)
        assert ("are left out" in shown) == ("caller-" not in shown and policy != "all")


def test_a_message_that_looks_like_a_traceback_is_left_out_too():
    frames = 'Traceback (most recent call last):\n  File "a.py", line 1, in f\n    g()\n'
    assert without_messages(f"{frames}ValueError: see\n{frames.replace('a.py', 'private.py')}") == frames
    assert without_messages(f"the end of a message\n{frames}") == ""


@pytest.mark.parametrize("policy", ["own", pytest.param("all", marks=pytest.mark.slow)])
@pytest.mark.slow
def test_what_a_dying_supervisor_printed_is_withheld_once_it_has_served(home, policy):
    with Pipeline(GPTQ, device="cpu", store_prompts=policy) as pipe:
        assert request(pipe.serve(port=0), "/v1/chat/completions", CALLERS)[0] == 200
        supervisor = pipe.client._supervisor
        supervisor._output.write(b"Warning: cannot read caller-text\n")
        os.kill(supervisor.pid, signal.SIGKILL)
        wait_until(lambda: pipe.crashes)
        (report,) = pipe.crashes
    assert report.kind == "supervisor_died" and report.withheld == (policy == "own")
    assert any(b"caller-" in path.read_bytes() for path in home.rglob("*") if path.is_file()) == (policy == "all")
