"""How a kernel that keeps failing falls back: the spare tile, plain torch, the reference."""

import pytest
import torch

from nbinfer import EngineConfig
from nbinfer.crash.environment import new_report
from nbinfer.crash.flight_recorder import FlightRecorder
from nbinfer.protocol.quarantine import KERNELS, WHOLE_LIBRARY, Quarantine
from nbinfer.supervisor.recovery.blame import Evidence
from nbinfer.supervisor.recovery.policy import Recovery
from nbinfer.system.processes import anonymous_file
from nbinfer_engine.diagnostics.injector import Injector
from nbinfer_engine.diagnostics.kernel_choice import choose_kernels
from nbinfer_engine.diagnostics.kernel_monitor import KernelMonitor

pytest.importorskip("triton")
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


@pytest.fixture
def flight_recorder():
    with anonymous_file() as file:
        return FlightRecorder(file.fileno())


def choose(flight_recorder, quarantines):
    monitor = KernelMonitor(flight_recorder, Injector(flight_recorder, []), DEVICE)
    return choose_kernels(EngineConfig(kernels="triton"), DEVICE, torch.float16, quarantines, monitor, len)


@pytest.mark.parametrize("kind", ["kernel_check", "segfault"])
def test_every_kernel_may_fall_all_the_way_with_one_notice_each(flight_recorder, kind):
    recovery, quarantines, tried = Recovery(), [], {name: [] for name in KERNELS}
    for name in KERNELS:
        while (choice := choose(flight_recorder, quarantines)).fallback(name):
            tried[name].append(choice.implementation(name))
            flight_recorder.mark(choice.label(name, "a call"))
            report = new_report(kind, kernel=flight_recorder.kernel(confirmed=True), summary="It failed.")
            verdict = recovery.judge(Evidence(report, [], None, "here", None), False)
            assert not verdict.give_up
            quarantines += verdict.quarantined
    assert list(dict.fromkeys(tried["attention"])) == ["own", "spare", "torch"]
    assert list(dict.fromkeys(tried["rope"])) == ["own", "torch"]
    assert choice.description.endswith(f"; the reference for {', '.join(KERNELS)}")
    assert ["the reference, which is slower" in notice for notice in choice.notices] == [True] * len(KERNELS)


def test_a_quarantine_that_never_takes_hold_ends_the_tries(flight_recorder):
    recovery = Recovery()
    flight_recorder.mark(choose(flight_recorder, []).label("rope", "a call"))
    report = new_report("kernel_check", kernel=flight_recorder.kernel(confirmed=True))
    assert any(recovery.judge(Evidence(report, [], None, "here", None), False).give_up for _ in range(20))


def test_a_library_that_is_barred_leaves_plain_torch(flight_recorder):
    choice = choose(flight_recorder, [Quarantine(WHOLE_LIBRARY, "here", "It would not load.", "1")])
    assert (choice.family, choice.description, len(choice.notices)) == ("torch", "plain torch kernels", 1)


@pytest.mark.parametrize("injected", [False, True])
def test_cuda_faults_that_keep_striking_decode_steps_turn_graphs_off(injected):
    recovery, turned_off = Recovery(), []
    for _ in range(2):
        recovery.started()
        recovery.judge(
            Evidence(new_report("cuda_illegal_address", phase="decode", injected=injected), [], None, "here", None),
            True,
        )
        turned_off.append(recovery.without_graphs)
    assert turned_off == [False, not injected]
