"""What to do after a crash: whom to suspect, what to route around, and when to stop. No processes here."""

from __future__ import annotations

import random
import time
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

from msgspec.structs import replace

from nbinfer.crash.diagnosis import OUT_OF_MEMORY_KINDS
from nbinfer.crash_report import CrashReport
from nbinfer.protocol.messages import RECORDING
from nbinfer.protocol.quarantine import FALLBACKS, WHOLE_LIBRARY, Quarantine
from nbinfer.supervisor.journal import Entry

_FAILED_STARTS = 3
_FRUITLESS_CRASHES = 10  # in a row, with no output between them
_STABLE_SECONDS = 60.0
# Crashes at one place that convict a request. Faults that strike at random must hardly ever add up to that; its own
# function needs less confirmation, and lack of memory gets room for the batch to shrink.
_STRIKES, _STRIKES_IN_OWN_FUNCTION, _STRIKES_KILLED_IN_OWN_FUNCTION, _STRIKES_OUT_OF_MEMORY = 5, 2, 3, 6
# For a request that keeps crashing the engine at different tokens.
_CRASHES_UNTIL_ALONE_FOR_GOOD, _CRASHES_UNTIL_FAILED = 3, 12
_MOST_HALVINGS = 12
_FAULTS_UNTIL_EAGER = 2
# A resumed request gets its first token from a prefill, so only the second shows that it can decode, too.
_TOKENS_TO_CLEAR = 2
_CERTAIN_KINDS = ("kernel_check", "illegal_instruction", "disk_error")  # of a kernel that cannot start
_NOT_A_KERNELS_FAULT = ("killed", "bus_error", "cuda_device_lost", *OUT_OF_MEMORY_KINDS)


@dataclass
class Verdict:
    action: str
    failed: list[Entry] = field(default_factory=list)
    quarantined: list[Quarantine] = field(default_factory=list)
    give_up: bool = False


@dataclass
class Trial:
    """A request that crashed alone inside our kernels, and now runs with those on their fallbacks."""

    entry: Entry
    platform: str
    reports: dict[str, CrashReport] = field(default_factory=dict)  # by kernel


class Recovery:
    def __init__(self) -> None:
        self.memory_pressure = 0
        self.without_graphs = False
        self._faults_in_decoding = 0
        self.trial: Trial | None = None
        self.is_unproven = False  # there has been no output since a crash
        self._failed_starts = 0
        self._fruitless = 0
        self._ready_since: float | None = None
        self._crashed_at_start: Counter[tuple[str, str]] = Counter()  # by kernel and fallback

    def starting(self) -> None:
        self._ready_since = None

    def started(self) -> None:
        self._failed_starts = 0
        self._ready_since = time.monotonic()

    def progressed(self, entry: Entry, finished: bool) -> list[tuple[Quarantine, CrashReport]]:
        """Note an output. If it ends a trial, the kernels that the request did without are guilty."""
        self._fruitless, self.is_unproven = 0, False
        if not finished and len(entry.prepared.task.output) < entry.cleared_at:
            return []
        entry.strikes = 0
        if self.trial is None or self.trial.entry is not entry:
            return []
        trial, self.trial = self.trial, None
        return [(_quarantine(kernel, report, trial.platform), report) for kernel, report in trial.reports.items()]

    def on_trial(self) -> list[Quarantine]:
        trial = self.trial
        if not trial:
            return []
        return [replace(_quarantine(*each, trial.platform), reason="") for each in trial.reports.items()]

    def detains(self, entry: Entry) -> bool:
        """Whether a request must stay with the replica that crashed."""
        on_trial = self.trial is not None and self.trial.entry is entry
        return on_trial or entry.strikes > 0 or entry.crashes >= _CRASHES_UNTIL_ALONE_FOR_GOOD

    def order(self, entries: Iterable[Entry]) -> list[Entry]:
        """What a new engine gets. Suspects are shuffled, so that a run of bad rows cannot use up all the tries."""
        if self.trial:  # the others wait, so that none of their tokens comes from a kernel that is then given up
            return [self.trial.entry]
        dice = random.Random(self._fruitless)
        return sorted(entries, key=lambda entry: (entry.strikes, dice.random() if _is_suspect(entry) else 0))

    def judge(
        self, report: CrashReport, platform: str, step: list[Entry], culprit: Entry | None, busy: bool
    ) -> Verdict:
        """`step` holds the fatal step's requests, `culprit` the one whose function ran; `busy` if any is unfinished."""
        ready_since, self._ready_since = self._ready_since, None
        self.is_unproven = True
        blameless = report.from_outside or report.kind == "killed"
        if ready_since is not None and not busy and (blameless or time.monotonic() - ready_since > _STABLE_SECONDS):
            self._fruitless = 0
        # A function that works for other rows is bounded by its own rows' strikes.
        self._fruitless += blameless or not (culprit and culprit.group.has_success)
        verdict = Verdict("nbinfer restarted the engine.")
        if report.kind in OUT_OF_MEMORY_KINDS and report.phase != "idle":
            self.memory_pressure = min(self.memory_pressure + 1, _MOST_HALVINGS)
            verdict.action = "nbinfer restarted the engine with half the batch and a smaller cache."
        verdict.action += " Unfinished requests went on." * busy
        # Suspects run eagerly, so a fault that only a graph has would clear them every time, and then strike again.
        if report.kind.startswith("cuda_") and report.phase == "decode" and not (report.injected or culprit):
            self._faults_in_decoding += 1
            self.without_graphs |= self._faults_in_decoding >= _FAULTS_UNTIL_EAGER
        kernel = _suspected_kernel(report)
        if report.phase == RECORDING and not (blameless or report.kind in OUT_OF_MEMORY_KINDS):
            self.without_graphs, verdict.action = True, "nbinfer restarted the engine without CUDA graphs."
        elif ready_since is None:
            self._judge_start(report, platform, kernel, blameless, verdict)
        elif kernel and len(step) == 1 and (step[0].strikes or (step[0].crashes > 1 and step[0].last_kernel == kernel)):
            self._put_on_trial(step[0], report, platform, kernel)
            verdict.action = "The request crashed it alone too, so nbinfer tried it with the kernel's fallback."
        # Nobody knows who sent a SIGKILL or a SIGSTOP, so a function that is running each time falls under suspicion.
        elif not blameless or (culprit and report.kind in ("killed", "hang")):
            self._blame(report, step, culprit, blameless, verdict)
        if self._failed_starts >= _FAILED_STARTS or self._fruitless >= _FRUITLESS_CRASHES:
            tries = self._fruitless
            verdict.action = f"nbinfer stopped after {tries} crashes without progress. pipe.restart() starts over."
            verdict.give_up = True
        return verdict

    def work_ended(self) -> None:
        """Each call has its own tries."""
        self._fruitless = 0

    def _judge_start(
        self, report: CrashReport, platform: str, kernel: str | None, blameless: bool, verdict: Verdict
    ) -> None:
        if kernel is None:
            self._failed_starts += not blameless
            return
        record = _quarantine(kernel, report, platform)
        self._crashed_at_start[kernel, record.fallback] += 1
        crashes = self._crashed_at_start[kernel, record.fallback]
        # On a card that Triton does not suit, every kernel has to fall. That is progress, and the ladder has an end.
        self._fruitless -= crashes <= 2
        if report.kind in _CERTAIN_KINDS or crashes > 1:
            verdict.action = f"nbinfer quarantined it, and restarted the engine with {FALLBACKS[record.fallback]}."
            verdict.quarantined.append(record)

    def _put_on_trial(self, entry: Entry, report: CrashReport, platform: str, kernel: str) -> None:
        self.trial = self.trial or Trial(entry, platform)
        self.trial.reports[kernel] = report
        task = entry.prepared.task
        # A kernel that fails only now and then is guilty only if the whole request does better without it.
        entry.cleared_at = (
            max(entry.cleared_at, len(task.output) + _TOKENS_TO_CLEAR) if entry.strikes else task.max_length
        )
        task.alone_until = max(task.alone_until, entry.cleared_at)
        entry.strikes = _STRIKES_OUT_OF_MEMORY  # any other crash now convicts it

    def _blame(
        self, report: CrashReport, step: list[Entry], culprit: Entry | None, blameless: bool, verdict: Verdict
    ) -> None:
        out_of_memory = report.kind in OUT_OF_MEMORY_KINDS
        allowed = _STRIKES_OUT_OF_MEMORY if out_of_memory else _STRIKES
        if culprit:
            allowed = _STRIKES_KILLED_IN_OWN_FUNCTION if blameless else _STRIKES_IN_OWN_FUNCTION
        for entry in step:
            if culprit in (None, entry):
                entry.strikes += 1
                entry.crashes += not (blameless or out_of_memory)
                entry.last_kernel = _suspected_kernel(report)
            # Even a culprit's batch mates run alone, so that several bad rows cannot keep them from their turn.
            task = entry.prepared.task
            entry.cleared_at = len(task.output) + _TOKENS_TO_CLEAR
            task.alone_until = task.max_length if entry.crashes >= _CRASHES_UNTIL_ALONE_FOR_GOOD else entry.cleared_at
            if entry.strikes >= allowed or entry.crashes >= _CRASHES_UNTIL_FAILED:
                verdict.failed.append(entry)
        if verdict.failed:
            verdict.action = (
                "The request crashed it alone too, so it failed. nbinfer restarted the engine for other work."
            )
            if self.trial and self.trial.entry in verdict.failed:
                self.trial = None
        elif len(step) > 1:
            verdict.action += " Those in the fatal step each ran alone first."


def _is_suspect(entry: Entry) -> bool:
    return len(entry.prepared.task.output) < entry.prepared.task.alone_until


def _suspected_kernel(report: CrashReport) -> str | None:
    """An illegal instruction means that the whole library is damaged, or built for another processor."""
    kernel = report.kernel
    if report.from_outside or report.kind in _NOT_A_KERNELS_FAULT:
        return None
    if not (kernel and kernel.fallback and kernel.confirmed):
        return None
    return WHOLE_LIBRARY if report.kind == "illegal_instruction" and kernel.own else kernel.name


def _quarantine(kernel: str, report: CrashReport, platform: str) -> Quarantine:
    assert report.kernel
    fallback = "torch" if kernel == WHOLE_LIBRARY else report.kernel.fallback
    return Quarantine(kernel, platform, report.summary, report.id, fallback=fallback)
