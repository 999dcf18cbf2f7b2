"""What follows from a crash: which requests fail, which kernels are replaced, and when to stop trying."""

from __future__ import annotations

import random
import time
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from msgspec.structs import replace

from nbinfer.crash.diagnosis import OUT_OF_MEMORY_KINDS
from nbinfer.crash_report import CrashReport
from nbinfer.protocol.quarantine import FALLBACKS, WHOLE_LIBRARY, Quarantine
from nbinfer.supervisor.journal import JournalEntry
from nbinfer.supervisor.recovery.blame import Blame, Evidence, assign_blame, is_external

_FAILED_STARTS = 3
_FRUITLESS_CRASHES = 10  # in a row, with no output between them
_STABLE_SECONDS = 60.0
# How many crashes at one place fail a request. Faults that strike at random must hardly ever add up to that. Its own
# function needs less confirmation, and lack of memory gets more tries, so that the batch can shrink.
_STRIKES, _STRIKES_IN_OWN_FUNCTION, _STRIKES_KILLED_IN_OWN_FUNCTION, _STRIKES_OUT_OF_MEMORY = 5, 2, 3, 6
_MOST_HALVINGS = 12
_FAULTS_UNTIL_EAGER = 2
_CERTAIN_KINDS = ("kernel_check", "illegal_instruction", "disk_error")  # one such crash at start-up convicts a kernel


@dataclass
class Verdict:
    action: str  # for the report
    failed: list[JournalEntry] = field(default_factory=list)
    quarantined: list[Quarantine] = field(default_factory=list)
    give_up: bool = False  # the replica gets no new engine


@dataclass
class KernelTrial:
    """A request crashed alone inside our kernels, and now runs on their fallbacks. If that works, they are guilty."""

    entry: JournalEntry
    accused: dict[str, tuple[Quarantine, CrashReport]] = field(default_factory=dict)  # by kernel
    passed: bool = False


class Recovery:
    """One replica's history of crashes. `held` is a live view of its unfinished requests, by id."""

    def __init__(self, held: Mapping[int, JournalEntry] | None = None, is_replay: bool = False) -> None:
        self._held, self._is_replay = {} if held is None else held, is_replay
        self.memory_pressure = 0  # how many times the next engine halves its batch
        self.without_graphs = False
        self.trial: KernelTrial | None = None
        self.is_unproven = False  # there has been no output since a crash
        self._failed_starts = self._fruitless = self._faults_in_decoding = 0
        self._ready_since: float | None = None
        self._crashed_at_start: Counter[tuple[str, str]] = Counter()  # by kernel and fallback

    # After a crash.

    def judge(self, evidence: Evidence, busy: bool, has_others: bool = False) -> Verdict:
        """`busy` if there is work for this replica, and `has_others` if the pipeline can go on without it."""
        if self._is_replay:
            return Verdict("This was a replay, so nbinfer stopped.", give_up=True)
        report, was_ready = evidence.report, self._ready_since is not None
        blame = assign_blame(evidence, self._held, was_ready)
        self._count_crash(report, blame, busy)
        verdict = Verdict(self._lighten_next_engine(report, blame) + " Unfinished requests went on." * busy)
        match blame.target:
            case "graphs":
                self.without_graphs, verdict.action = True, "nbinfer restarted the engine without CUDA graphs."
            case "start-up":
                self._failed_starts += 1
            case "kernel" if was_ready:
                self._begin_trial(blame.step[0], _quarantine(blame, report, evidence.platform), report)
                verdict.action = "The request crashed it alone too, so nbinfer tried it with the kernel's fallback."
            case "kernel":
                self._strike_kernel(_quarantine(blame, report, evidence.platform), report, verdict)
            case "function" | "requests":
                self._strike_requests(blame, report, verdict)
        if self._failed_starts < _FAILED_STARTS and self._fruitless < _FRUITLESS_CRASHES:
            return verdict
        if has_others:
            action = "It kept crashing, so nbinfer went on with the other replicas. pipe.restart() tries it again."
            return Verdict(action, verdict.failed, verdict.quarantined, give_up=True)
        action = f"nbinfer stopped after {self._fruitless} crashes without progress. pipe.restart() starts over."
        return Verdict(action, give_up=True)

    def _count_crash(self, report: CrashReport, blame: Blame, busy: bool) -> None:
        ready_since, external = self._ready_since, is_external(report)
        self._ready_since, self.is_unproven = None, True
        if ready_since is not None and not busy and (external or time.monotonic() - ready_since > _STABLE_SECONDS):
            self._fruitless = 0
        # A function that works for other rows does not count: the strikes of its bad rows bound its crashes.
        self._fruitless += external or not (blame.culprit and blame.culprit.call.has_success)

    def _lighten_next_engine(self, report: CrashReport, blame: Blame) -> str:
        """Whoever is to blame, some crashes call for a smaller batch or for no CUDA graphs. Returns the action."""
        # Suspects run eagerly, so a fault that only a graph has would clear them every time, and then strike again.
        if report.kind.startswith("cuda_") and report.phase == "decode" and not (report.injected or blame.culprit):
            self._faults_in_decoding += 1
            self.without_graphs |= self._faults_in_decoding >= _FAULTS_UNTIL_EAGER
        if report.kind in OUT_OF_MEMORY_KINDS and report.phase != "idle":
            self.memory_pressure = min(self.memory_pressure + 1, _MOST_HALVINGS)
            return "nbinfer restarted the engine with half the batch and a smaller cache."
        return "nbinfer restarted the engine."

    def _begin_trial(self, entry: JournalEntry, record: Quarantine, report: CrashReport) -> None:
        self.trial = self.trial or KernelTrial(entry)
        self.trial.accused[record.kernel] = record, report
        entry.strikes.isolate_for_trial(count=_STRIKES_OUT_OF_MEMORY)  # so that any other crash fails the request

    def _strike_kernel(self, record: Quarantine, report: CrashReport, verdict: Verdict) -> None:
        """At start-up no request is involved, so a kernel needs no trial."""
        self._crashed_at_start[record.kernel, record.fallback] += 1
        crashes = self._crashed_at_start[record.kernel, record.fallback]
        # On a card that Triton does not suit, every kernel needs its fallback. That is progress, and it has an end.
        self._fruitless -= crashes <= 2
        if report.kind in _CERTAIN_KINDS or crashes > 1:
            verdict.action = f"nbinfer quarantined it, and restarted the engine with {FALLBACKS[record.fallback]}."
            verdict.quarantined.append(record)

    def _strike_requests(self, blame: Blame, report: CrashReport, verdict: Verdict) -> None:
        external, out_of_memory = is_external(report), report.kind in OUT_OF_MEMORY_KINDS
        allowed = _STRIKES_OUT_OF_MEMORY if out_of_memory else _STRIKES
        if blame.culprit:
            allowed = _STRIKES_KILLED_IN_OWN_FUNCTION if external else _STRIKES_IN_OWN_FUNCTION
        for entry in blame.step:
            if blame.culprit in (None, entry):
                entry.strikes.add(blame.kernel, in_total=not (external or out_of_memory))
            # Even a culprit's batch mates run alone, so that several bad rows cannot keep them from their turn.
            entry.strikes.isolate()
            if entry.strikes.are_out(allowed):
                verdict.failed.append(entry)
        if verdict.failed:
            verdict.action = (
                "The request crashed it alone too, so it failed. nbinfer restarted the engine for other work."
            )
            self.drop_trial_of([entry.task.id for entry in verdict.failed])
        elif len(blame.step) > 1:
            verdict.action += " Those in the fatal step each ran alone first."

    # For the next engine.

    def trial_quarantines(self) -> list[Quarantine]:
        """They have no reason yet, so the engine does not announce them."""
        return [replace(record, reason="") for record, _ in self.trial.accused.values()] if self.trial else []

    def detains(self, entry: JournalEntry) -> bool:
        """A suspect stays with the replica that crashed, or it would crash one replica after another."""
        return entry.strikes.is_suspect or (self.trial is not None and self.trial.entry is entry)

    def order(self, entries: Iterable[JournalEntry]) -> list[JournalEntry]:
        """What to send to the engine. Suspects are shuffled, so that a run of bad rows cannot use up all the tries."""
        if self.trial:  # the others wait, so that none of their tokens comes from a fallback that is then given up
            return [self.trial.entry]
        dice = random.Random(self._fruitless)
        return sorted(entries, key=lambda each: (each.strikes.count, dice.random() if each.strikes.runs_alone else 0))

    # Between crashes.

    def starting(self) -> None:
        self._ready_since = None

    def started(self) -> None:
        self._failed_starts, self._ready_since = 0, time.monotonic()

    def progressed(self, entry: JournalEntry, finished: bool) -> None:
        """Note an output. A request that gets past the place of its crash is cleared."""
        self._fruitless, self.is_unproven = 0, False
        if finished or len(entry.task.output) >= entry.strikes.cleared_at:
            entry.strikes.count = 0
            if self.trial and self.trial.entry is entry:
                self.trial.passed = True

    def convict_kernels(self) -> list[tuple[Quarantine, CrashReport]]:
        """End a trial whose request has run well, and return its kernels, each with the crash that it caused."""
        if not (self.trial and self.trial.passed):
            return []
        guilty, self.trial = list(self.trial.accused.values()), None
        for record, report in guilty:
            report.action = f"The request ran with {FALLBACKS[record.fallback]}, so nbinfer quarantined the kernel."
        return guilty

    def drop_trial_of(self, ids: list[int]) -> bool:
        """If one of these requests is on trial, end the trial with no kernel convicted."""
        if dropped := self.trial is not None and self.trial.entry.task.id in ids:
            self.trial = None
        return dropped

    def work_ended(self) -> None:
        """Each call has its own tries."""
        self._fruitless = 0


def _quarantine(blame: Blame, report: CrashReport, platform: str) -> Quarantine:
    assert blame.kernel and report.kernel
    fallback = "torch" if blame.kernel == WHOLE_LIBRARY else report.kernel.fallback
    return Quarantine(blame.kernel, platform, report.summary, report.id, fallback=fallback)
