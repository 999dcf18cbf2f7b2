"""Images, adapters and labels in what a crash leaves: its replay, its export and its script."""

import base64
import io
from dataclasses import asdict

import msgspec
import pytest
from PIL import Image

from nbinfer import EngineConfig, GenerationConfig
from nbinfer.client.adapters import find_adapter
from nbinfer.client.prompts import encode
from nbinfer.config.checked import rules_of
from nbinfer.crash.environment import new_report
from nbinfer.crash.export import as_markdown
from nbinfer.protocol.messages import Open, Request, SamplingParams, Submit
from nbinfer.state import crash_store
from nbinfer.supervisor.journal import Journal
from nbinfer.supervisor.preprocessor import Preprocessor
from nbinfer.supervisor.recovery.crash_log import CrashLog
from nbinfer.tools.bisect import _changes, _keeping
from nbinfer.tools.replay_script import write_script
from nbinfer.vl.sources import read_image
from tests.support import DATA, GPTQ

SHORT = [SamplingParams({"max_new_tokens": 2})]
REPORT = new_report("abort")


def png(colour):
    Image.new("RGB", (8, 8), colour).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def case_of(*requests, **config):
    submits = [Submit([request], [] if request.settings is None else SHORT) for request in requests]
    return crash_store.Replay(Open(str(GPTQ), config), submits)


def run_with(pipe, case, monkeypatch):
    monkeypatch.setattr("nbinfer.Pipeline", lambda *arguments, **fields: pipe)
    exec(write_script(case, REPORT), {})


def test_a_script_sends_the_same_adapters_and_labels(pipe, monkeypatch):
    adapter, asked = find_adapter(DATA / "qwen2-lora-r8-qv", None), [{"role": "user", "content": "Well?"}]
    requests = [
        Request(0, tokens=[1, 2], settings=0, adapter=adapter),
        Request(1, tokens=[3, 4], settings=0),
        Request(2, tokens=[5, 6], adapter=adapter),
        Request(3, messages=asked, answer="good", adapter=adapter),
        Request(4, text="raw", answer="yes"),
    ]
    sent, submit = [], pipe.client.submit
    monkeypatch.setattr(pipe.client, "adapters", {})
    monkeypatch.setattr(pipe.client, "submit", lambda call: (sent.extend(call.submission().requests), submit(call)))
    run_with(pipe, case_of(*requests), monkeypatch)
    essentials = [(request.prompt, request.adapter, request.answer) for request in sent]
    assert all((request.prompt, request.adapter, request.answer) in essentials for request in requests)


@pytest.mark.parametrize(
    ("prompt", "templated"),
    [
        (("Look.", [png("red"), png("blue")]), True),
        (("Look.", png("red")), False),
        (
            [
                {"role": "user", "content": [{"type": "text", "text": "One"}, {"type": "image", "image": png("red")}]},
                {"role": "assistant", "content": "Red."},
                {"role": "user", "content": [{"type": "image", "image": png("blue")}]},
            ],
            True,
        ),
    ],
    ids=["pair", "raw", "conversation"],
)
def test_a_script_sends_the_same_images(prompt, templated, monkeypatch):
    class Recorder(list):
        crashes = ()

        def __call__(self, prompt, config, do_preprocess=True):
            self.append(encode(prompt, do_preprocess, read_image))

    fields = encode(prompt, templated, read_image)
    run_with(recorded := Recorder(), case_of(Request(0, settings=0, **fields)), monkeypatch)
    assert recorded == [fields]


def test_only_an_export_with_prompts_tells_of_them_and_bisect_can_drop_them():
    fields = encode(("Look.", png("red")), True, read_image)
    request = Request(0, answer="a diagnosis", adapter=find_adapter(DATA / "qwen2-lora-r8-qv", None), **fields)
    case = case_of(request, tp=2, dp=2)
    told = as_markdown(REPORT, case.submits)
    assert all(
        word in told and word not in as_markdown(REPORT) for word in ("a diagnosis", "lora-r8", "bytes, left out")
    )
    assert base64.b64encode(png("red")).decode() not in told
    assert _changes(case, REPORT) == ["tp", "dp", "adapter", "images"]
    plain = _keeping(case, ["tp"], REPORT)
    assert plain.open.config == {"tp": 2}
    assert plain.submits[0].requests == [
        Request(0, messages=[{"role": "user", "content": "(image)Look."}], answer="a diagnosis")
    ]


def test_bisect_can_tell_settings_apart_by_their_names():
    assert not rules_of(EngineConfig).keys() & rules_of(GenerationConfig).keys()


def test_a_replay_keeps_its_images_private_and_its_size_bounded(home, monkeypatch):
    monkeypatch.setattr("nbinfer.supervisor.recovery.crash_log._REQUEST_BYTES", 250_000)
    opening = Open(str(GPTQ), asdict(EngineConfig()))
    preprocessor, journal, image = Preprocessor(opening, pytest.fail), Journal(), b"secret" * 17_000

    def prepare(request, call):
        entry = preprocessor.prepare(msgspec.structs.replace(request, images=[]), call)  # this model reads only text
        entry.request = request
        return entry

    journal.add(Submit([Request(row, tokens=[1], settings=0, images=[image]) for row in range(9)], SHORT))
    CrashLog(opening, lambda message: None).add_crash(report := new_report("abort"), journal.admit(9, prepare)[0], [])
    assert [submit.requests[0].images for submit in crash_store.load_replay(report.id).submits] == [[image]] * 2
    assert (crash_store.folder() / f"{report.id}.json").stat().st_size < 5000
    assert (crash_store.folder() / f"{report.id}.replay").stat().st_mode & 0o777 == 0o600
