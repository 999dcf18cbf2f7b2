"""What to do after a crash: whom to suspect, what to route around, and when to stop. No processes here."""

from __future__ import annotations

import time
from dataclasses import dataclass, field

from nbinfer.crash.diagnosis import OUT_OF_MEMORY_KINDS
from nbinfer.crash.quarantine import WHOLE_LIBRARY, Quarantine
from nbinfer.crash.report import CrashReport
from nbinfer.supervisor.journal import Entry

_FAILED_STARTS = 3
_FRUITLESS_CRASHES = 10  # in a row, with no output between them
_STABLE_SECONDS = 60.0
# Crashes since its last token that convict a request. Its own function needs only one confirmation, and lack of
# memory gets room for the batch to shrink.
_STRIKES, _STRIKES_IN_OWN_FUNCTION, _STRIKES_OUT_OF_MEMORY = 3, 2, 5
# For a request that keeps crashing the engine at different tokens.
_CRASHES_UNTIL_ALONE_FOR_GOOD, _CRASHES_UNTIL_FAILED = 3, 8
_MOST_HALVINGS = 12


@dataclass
class Verdict:
    action: str
    failed: list[Entry] = field(default_factory=list)
    quarantined: list[Quarantine] = field(default_factory=list)
    give_up: bool = False


@dataclass
class Trial:
    """A request that crashed alone inside our kernels, and now runs with those on the reference."""

    entry: Entry
    platform: str
    reports: dict[str, CrashReport] = field(default_factory=dict)  # by kernel


class Recovery:
    def __init__(self) -> None:
        self.memory_pressure = 0
        self.trial: Trial | None = None
        self._failed_starts = 0
        self._fruitless = 0
        self._ready_since: float | None = None

    def started(self) -> None:
        self._failed_starts = 0
        self._ready_since = time.monotonic()

    def progressed(self, entry: Entry) -> list[tuple[Quarantine, CrashReport]]:
        """Note an output. If it ends a trial, the kernels that the request did without are guilty."""
        entry.strikes = self._fruitless = 0
        if self.trial is None or self.trial.entry is not entry:
            return []
        trial, self.trial = self.trial, None
        return [(_quarantine(kernel, trial.platform, report), report) for kernel, report in trial.reports.items()]

    def on_trial(self) -> list[Quarantine]:
        trial = self.trial
        return [Quarantine(kernel, trial.platform, "", "") for kernel in trial.reports] if trial else []

    def judge(
        self, report: CrashReport, platform: str, step: list[Entry], culprit: Entry | None, busy: bool
    ) -> Verdict:
        """`step` holds the fatal step's requests, `culprit` the one whose function ran; `busy` if any is unfinished."""
        ready_since, self._ready_since = self._ready_since, None
        out_of_memory = report.kind in OUT_OF_MEMORY_KINDS
        blameless = report.from_outside or report.kind == "killed"
        in_own_kernel = bool(report.kernel and report.kernel.own and report.kernel.confirmed)
        kernel_at_fault = in_own_kernel and not (blameless or out_of_memory)
        if ready_since is not None and not busy and (blameless or time.monotonic() - ready_since > _STABLE_SECONDS):
            self._fruitless = 0
        self._fruitless += 1
        if out_of_memory:
            self.memory_pressure = min(self.memory_pressure + 1, _MOST_HALVINGS)
        smaller = " with half the batch and a smaller cache" * out_of_memory
        verdict = Verdict(f"nbinfer restarted the engine{smaller}." + " Unfinished requests went on." * busy)
        if ready_since is None and kernel_at_fault:
            kernel = _guilty_kernel(report)
            verdict.action = "nbinfer quarantined it, and restarted the engine with the reference code in its place."
            verdict.quarantined.append(_quarantine(kernel, platform, report))
        elif ready_since is None:
            self._failed_starts += not blameless
        elif kernel_at_fault and len(step) == 1 and step[0].strikes:
            self.trial = self.trial or Trial(step[0], platform)
            self.trial.reports[_guilty_kernel(report)] = report
            step[0].strikes = _STRIKES_OUT_OF_MEMORY  # any other crash now convicts it
            verdict.action = "The request crashed it alone too, so nbinfer tried it with the reference kernel."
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

    def _blame(
        self, report: CrashReport, step: list[Entry], culprit: Entry | None, blameless: bool, verdict: Verdict
    ) -> None:
        out_of_memory = report.kind in OUT_OF_MEMORY_KINDS
        allowed = _STRIKES_OUT_OF_MEMORY if out_of_memory else _STRIKES
        if culprit and not blameless:
            allowed = _STRIKES_IN_OWN_FUNCTION
        for entry in step:
            if culprit in (None, entry):
                entry.strikes += 1
                entry.crashes += not (blameless or out_of_memory)
            # Even a culprit's batch mates run alone once, so that several bad rows cannot keep them from their turn.
            task = entry.prepared.task
            for_good = entry.crashes >= _CRASHES_UNTIL_ALONE_FOR_GOOD
            task.alone_until = task.max_length if for_good else len(task.output) + 1
            if entry.strikes >= allowed or entry.crashes >= _CRASHES_UNTIL_FAILED:
                verdict.failed.append(entry)
        if verdict.failed:
            verdict.action = "The request crashed it alone too, so it failed. The others went on in a new engine."
            if self.trial and self.trial.entry in verdict.failed:
                self.trial = None
        elif step:
            verdict.action += " Those in the fatal step each ran alone first."


def _guilty_kernel(report: CrashReport) -> str:
    """An illegal instruction means that the whole library is damaged, or built for another processor."""
    assert report.kernel
    return WHOLE_LIBRARY if report.kind == "illegal_instruction" else report.kernel.name


def _quarantine(kernel: str, platform: str, report: CrashReport) -> Quarantine:
    return Quarantine(kernel, platform, report.summary, report.id)
