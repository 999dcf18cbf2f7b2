"""From the evidence of one crash to what it points at."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Literal, NamedTuple

from nbinfer.crash.diagnosis import OUT_OF_MEMORY_KINDS
from nbinfer.crash_report import CrashReport
from nbinfer.protocol.messages import RECORDING
from nbinfer.protocol.quarantine import WHOLE_LIBRARY
from nbinfer.supervisor.journal import JournalEntry

_NOT_A_KERNELS_FAULT = ("killed", "bus_error", "cuda_device_lost", *OUT_OF_MEMORY_KINDS)


class Evidence(NamedTuple):
    report: CrashReport
    step: list[int]  # the requests of the fatal step
    in_function: int | None  # the request whose logits processor was running
    platform: str  # what a quarantine would apply to
    fault: int | None  # which armed fault fired


class Blame(NamedTuple):
    target: Literal["nothing", "start-up", "graphs", "kernel", "function", "requests"]
    step: list[JournalEntry]  # the unfinished requests of the fatal step
    culprit: JournalEntry | None  # the request whose logits processor was running
    kernel: str | None  # the one in flight, if it can be at fault and has a fallback


def assign_blame(evidence: Evidence, held: Mapping[int, JournalEntry], was_ready: bool) -> Blame:
    """`held` has the replica's unfinished requests."""
    report, in_function = evidence.report, evidence.in_function
    step = [held[number] for number in evidence.step if number in held]
    culprit = None if in_function is None else held.get(in_function)
    if in_function is not None and culprit is None:
        step = []  # the function's request was cancelled, and the others are innocent
    kernel, external = _suspected_kernel(report), is_external(report)
    blame = Blame("nothing", step, culprit, kernel)
    if report.phase == RECORDING and not (external or report.kind in OUT_OF_MEMORY_KINDS):
        return blame._replace(target="graphs")
    if not was_ready:
        return blame._replace(target="kernel" if kernel else "nothing" if external else "start-up")
    if kernel and len(step) == 1 and step[0].strikes.crashed_before(kernel):
        return blame._replace(target="kernel")
    # Nobody knows who sent a SIGKILL or a SIGSTOP, so a function that is running each time falls under suspicion.
    if culprit and (not external or report.kind in ("killed", "hang")):
        return blame._replace(target="function")
    return blame._replace(target="requests") if step and not external else blame


def is_external(report: CrashReport) -> bool:
    """Whether another process ended or stopped the engine."""
    return report.from_outside or report.kind == "killed"


def _suspected_kernel(report: CrashReport) -> str | None:
    kernel = report.kernel
    if report.from_outside or report.kind in _NOT_A_KERNELS_FAULT:
        return None
    if not (kernel and kernel.fallback and kernel.confirmed):
        return None
    # An illegal instruction means that the whole library is damaged, or built for another processor.
    return WHOLE_LIBRARY if report.kind == "illegal_instruction" and kernel.own else kernel.name
