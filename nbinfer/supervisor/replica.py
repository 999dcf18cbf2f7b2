"""One copy of the model: its engine, its share of the requests, and what its crashes have taught."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import NamedTuple

from msgspec.structs import replace

from nbinfer.crash.diagnosis import explain
from nbinfer.crash_report import CrashReport
from nbinfer.protocol.messages import Cancel, Ready, ReplicaStatus, Request
from nbinfer.protocol.quarantine import Quarantine
from nbinfer.supervisor.journal import Entry
from nbinfer.supervisor.process.engine_handle import Engine
from nbinfer.supervisor.recovery.policy import Recovery, Verdict


class Crash(NamedTuple):
    report: CrashReport
    verdict: Verdict
    entries: list[Entry]  # all that the replica held, those of the fatal step first
    fault: int | None  # which armed fault fired


class Replica:
    def __init__(self, number: int, is_one_of_several: bool) -> None:
        self.number, self._is_one_of_several = number, is_one_of_several
        self.state = "starting"
        self.engine: Engine | None = None
        self.ready: Ready | None = None  # of its latest engine that got so far
        self.entries: dict[int, Entry] = {}
        self.restarts = self.tokens_generated = 0
        self._unsent: dict[int, Entry] = {}
        self.start_over()

    @property
    def takes_work(self) -> bool:
        return self.state == "ready" and not self.recovery.trial

    def start_over(self) -> None:
        self.recovery = Recovery()
        self.checked_for = ""  # the platform on which one of its engines passed the start-up check
        self.quarantines: list[Quarantine] = []  # those of its latest engine

    def begin(self, engine: Engine, restart: bool) -> None:
        self.engine, self.state = engine, "restarting" if restart else "starting"
        self.restarts += restart
        self.recovery.starting()

    def keep_to(self, quarantines: list[Quarantine]) -> None:
        """For its next engine. Other quarantines mean other kernels, which need a check of their own."""
        if quarantines != self.quarantines:
            self.quarantines, self.checked_for = quarantines, ""

    def put_in_service(self) -> None:
        assert self.engine and self.engine.leader.ready
        token_bytes = sum(rank.ready.kv_bytes_per_token for rank in self.engine.ranks if rank.ready)
        self.state, self.ready = "ready", replace(self.engine.leader.ready, kv_bytes_per_token=token_bytes)
        self.checked_for = self.ready.platform
        self.recovery.started()

    def take(self, entry: Entry) -> None:
        self.entries[entry.request.id] = self._unsent[entry.request.id] = entry

    def send_work(self, is_private: Callable[[Request], bool]) -> None:
        if self._unsent and self.engine and self.state == "ready":
            due = [
                entry for entry in self.recovery.order(self._unsent.values()) if self._unsent.pop(entry.request.id, 0)
            ]
            if any(is_private(entry.request) for entry in due):
                self.engine.withhold_output()
            if due:
                active = (entry.prepared.task for entry in self.entries.values())
                self.engine.leader.run([entry.prepared.task for entry in due], active)

    def forget(self, number: int) -> None:
        del self.entries[number]
        self._unsent.pop(number, None)

    def cancel(self, ids: Iterable[int]) -> None:
        if held := [number for number in ids if number in self.entries]:
            for number in held:
                self.forget(number)
            self.withdraw(held)

    def withdraw(self, ids: list[int]) -> None:
        if self.engine and self.state == "ready":
            self.engine.leader.channel.send(Cancel(ids))

    def release(self, suspects_too: bool = False) -> list[Entry]:
        """Give up requests, once the engine is gone. Suspects stay, or they would crash one replica after another."""
        released = [entry for entry in self.entries.values() if suspects_too or not self.recovery.detains(entry)]
        for entry in released:
            self.forget(entry.request.id)
        return released

    def stop(self) -> None:
        engine, self.engine, self._unsent = self.engine, None, dict(self.entries)
        if engine:
            engine.close()

    def is_hung(self) -> bool:
        return self.engine is not None and self.engine.is_hung(has_work=len(self.entries) > len(self._unsent))

    def judge_crash(self, busy: bool) -> Crash:
        """End an engine that has exited or hung. `busy` if the pipeline has unfinished requests."""
        assert self.engine
        report, step_ids, culprit_id, platform, fault = self.engine.examine()
        self.stop()
        report.replica = self.number if self._is_one_of_several else None
        explain(report)
        step = [self.entries[number] for number in step_ids if number in self.entries]
        culprit = None if culprit_id is None else self.entries.get(culprit_id)
        # A function that crashed after its request was cancelled leaves nobody to suspect.
        suspects = [] if culprit_id is not None and culprit is None else step
        verdict = self.recovery.judge(report, platform, suspects, culprit, busy)
        return Crash(report, verdict, list(dict.fromkeys([*step, *self.entries.values()])), fault)

    def describe(self) -> ReplicaStatus:
        ranks = self.engine.describe() if self.engine else []
        return ReplicaStatus(self.state, self.restarts, len(self.entries), self.tokens_generated, ranks)
