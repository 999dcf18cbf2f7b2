"""crash replay and crash bisect, on real crashes."""

import ctypes
import os
import shutil
import signal
import subprocess
import sys
from contextlib import suppress
from itertools import combinations

import pytest

from nbinfer import ChatTemplateConfig, EngineCrashed, GenerationConfig, Pipeline
from nbinfer.crash_report import CrashReport
from nbinfer.faults import Fault, armed
from nbinfer.protocol.messages import Open, Request, SamplingParams, Submit
from nbinfer.state import crash_store
from nbinfer.tools.bisect import fewest
from nbinfer.tools.replay_script import write_script
from tests.cli.test_cli import nbinfer, nbinfer_json
from tests.support import GPTQ, wait_until

pytestmark = pytest.mark.filterwarnings("ignore::nbinfer.NbinferWarning")
needs_gdb = pytest.mark.skipif(not shutil.which("gdb"), reason="needs gdb")
FATAL_TOKEN = 400
PROMPTS = [[10 + row, FATAL_TOKEN if row == 20 else 7, 8] for row in range(32)]


def first_crash(*faults, prompts=("Hi",), gen_config=None, **engine_fields):
    """The id of the first report, in whose fatal step all the prompts are suspects."""
    with suppress(EngineCrashed), armed(*faults), Pipeline(GPTQ, device="cpu", **engine_fields) as pipe:
        pipe.submit(list(prompts), gen_config, max_new_tokens=4, ignore_eos=True)
        wait_until(lambda: pipe.crashes)
    return min(crash_store.ids())


def crash_caused_by(script, folder):
    """The first, without waiting for the script's pipeline to give up."""
    earlier = set(crash_store.ids())
    with subprocess.Popen([sys.executable, "-c", script], cwd=folder) as process:
        wait_until(lambda: set(crash_store.ids()) - earlier or process.poll() is not None)
        process.terminate()
    return crash_store.load(min(set(crash_store.ids()) - earlier))


def test_fewest_finds_any_needed_set():
    for size in range(4):
        for needed in combinations(range(9), size):
            assert fewest(list(range(9)), set(needed).issubset) == list(needed)


@pytest.mark.slow
def test_a_replay_reproduces_a_crash_and_disturbs_nothing(home):
    with armed(Fault("segfault")), Pipeline(GPTQ, device="cpu", name="mine") as pipe:
        pipe("Hi", max_new_tokens=4, ignore_eos=True)
        outcome = nbinfer_json("crash", "replay")
        assert outcome["reproduced"]
        assert outcome["crash"]["signal"] == "SIGSEGV"
        assert crash_store.ids() == [report.id for report in pipe.crashes]
        assert [(entry["name"], entry["status"]["restarts"]) for entry in nbinfer_json("ps")] == [("mine", 1)]
        nbinfer("stop", "mine")
        assert nbinfer_json("ps") == []


@pytest.mark.slow
@needs_gdb
@pytest.mark.parametrize(("fault", "said"), [("segfault", "#0 "), ("exit", "exited with code 03")])
def test_a_replay_under_gdb(home, fault, said):
    original = crash_store.load(first_crash(Fault(fault)))
    outcome = nbinfer_json("crash", "replay", "--gdb")
    assert outcome["reproduced"]
    assert (outcome["crash"]["signal"], outcome["crash"]["exit_code"]) == (original.signal, original.exit_code)
    assert said in outcome["crash"]["log_tail"]


@pytest.mark.slow
def test_tools_that_are_missing_broken_or_hide_the_engines_exit_status(home, tmp_path):
    def install(name, body):
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)

    first_crash(Fault("abort"))
    assert (
        "gdb is not on the PATH"
        in nbinfer("crash", "replay", "--gdb", env=os.environ | {"PATH": str(tmp_path)}, status=1).stderr
    )
    environment = os.environ | {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    install("gdb", "echo 'ptrace: Operation not permitted'")
    assert "Operation not permitted" in nbinfer("crash", "replay", "--gdb", env=environment, status=1).stderr
    install("compute-sanitizer", 'while [ "$2" != -P ]; do shift; done; "$@"; echo "ERROR SUMMARY"; exit 11')
    shown = nbinfer("crash", "replay", "--compute-sanitizer", env=environment).stdout
    assert "ERROR SUMMARY" in shown
    assert "Reproduced. The engine aborted (SIGABRT)" in shown


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "kind"),
    [
        (Fault("native_hang"), "hang"),
        (Fault("abort", at="import"), "abort"),
        (Fault("bus_error", at="idle"), "bus_error"),
    ],
)
def test_hangs_and_crashes_outside_a_step_are_reproduced(home, fault, kind):
    report_id = first_crash(fault, hang_timeout=2 if kind == "hang" else 120)
    outcome = nbinfer_json("crash", "replay", report_id)
    assert outcome["reproduced"]
    assert outcome["crash"]["kind"] == kind


@pytest.mark.slow
def test_a_kill_from_outside_is_not_reproduced(home):
    with Pipeline(GPTQ, device="cpu") as pipe:
        os.kill(pipe.status().engine_pid, signal.SIGKILL)
        wait_until(lambda: pipe.crashes)
    outcome = nbinfer_json("crash", "replay")
    assert not outcome["reproduced"]
    assert "from outside" in outcome["explanation"]
    assert not nbinfer("crash", "bisect", status=1).stdout


@pytest.mark.slow
def test_bisect_finds_one_request_among_32_and_one_setting(home, tmp_path):
    fault = Fault("segfault", times=None, token=FATAL_TOKEN, settings={"quant_policy": 4})
    settings = {"quant_policy": 4, "max_batch_size": 32, "enable_prefix_caching": True, "session_len": 256}
    sampled = GenerationConfig(do_sample=True, top_k=5)
    result = nbinfer_json("crash", "bisect", first_crash(fault, prompts=PROMPTS, gen_config=sampled, **settings))
    assert result["original_requests"] == 32
    assert result["requests"] == [{"prompt": PROMPTS[20], "settings": {}}]
    assert result["settings"] == {"quant_policy": 4}
    assert result["engine_starts"] <= 8
    assert crash_caused_by(result["script"], tmp_path).signal == "SIGSEGV"


@pytest.mark.slow
def test_bisect_finds_a_logits_processor_that_segfaults(home, tmp_path):
    def fragile(input_ids, logits):
        if FATAL_TOKEN in input_ids[:3]:
            ctypes.string_at(0)
        return logits

    report_id = first_crash(prompts=PROMPTS[17:23], gen_config=GenerationConfig(logits_processors=[fragile]))
    script = nbinfer("crash", "bisect", report_id).stdout
    assert f"pipe = Pipeline({str(GPTQ)!r})\n" in script
    assert f"pipe({PROMPTS[20]}, GenerationConfig(logits_processors=processors_0))" in script
    assert crash_caused_by(script, tmp_path).user_function == "fragile"


@pytest.mark.slow
def test_a_script_can_hold_every_form_of_request(home, tmp_path):
    sampled = [SamplingParams({"do_sample": True, "max_new_tokens": 2})]
    messages = [{"role": "system", "content": "'''\n"}, {"role": "user", "content": "Hi"}]
    submits = [
        Submit([Request(0, messages=messages, settings=0, sample=1)], sampled, {"enable_thinking": False}),
        Submit([Request(1, text="raw", settings=0, seed=5)], sampled),
        Submit([Request(2, text="raw too", settings=0)], sampled),
        Submit([Request(3, tokens=[1, 2, 3])], []),
    ]
    opening = Open(str(GPTQ), {"device": "cpu"}, vars(ChatTemplateConfig(meta_instruction="Be brief.")))
    script = write_script(
        crash_store.Replay(opening, submits), CrashReport(id="", time="", kind="abort", summary="a\nb")
    )
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True, timeout=600)
