"""Stores a pipeline's crash reports and quarantines, and tells the client. If the disk refuses, they live in memory."""

from __future__ import annotations

from collections.abc import Callable, Iterable

import msgspec

from nbinfer.config.checked import changed_fields
from nbinfer.config.engine import EngineConfig
from nbinfer.crash_report import CrashReport
from nbinfer.protocol.faults import Fault
from nbinfer.protocol.messages import Crashed, Message, Notice, Open, Submit
from nbinfer.protocol.quarantine import Quarantine
from nbinfer.state import crash_store, quarantine
from nbinfer.supervisor.journal import JournalEntry
from nbinfer.supervisor.log import log
from nbinfer.system.folders import unwritable_home_notice

_REQUEST_BYTES = 32 << 20  # of prompts, images and pickles in one replay, which leaves out the requests beyond that


class CrashLog:
    def __init__(self, opening: Open, send: Callable[[Message], None]) -> None:
        self._opening, self._send, self._config = opening, send, EngineConfig(**opening.config)
        self.quarantines: list[Quarantine] = []  # those that the running engines keep to
        self.unsaved_quarantines: list[Quarantine] = []

    def reload_quarantines(self) -> None:
        """Another pipeline may have added one, or the user may have cleared it. A replay ignores them all."""
        if not self._opening.debugging:
            saved, problems = quarantine.load_all()
            for problem in problems:
                self._send(Notice(problem))
            self.quarantines = saved + self.unsaved_quarantines

    def add_crash(self, report: CrashReport, entries: list[JournalEntry], faults: list[Fault]) -> None:
        """Store a report, with the requests and the armed faults that a replay needs."""
        report.model, report.settings = self._opening.model, changed_fields(self._config)
        policy, opening = self._config.store_prompts, msgspec.structs.replace(self._opening, faults=faults)
        submits = _first_that_fit(entry for entry in entries if entry.request.may_be_stored(policy))
        self.publish(report, None if policy == "none" else crash_store.Replay(opening, submits))

    def publish(self, report: CrashReport, replay: crash_store.Replay | None = None) -> None:
        """Without `replay`, this updates a report and leaves its replay file alone."""
        log.info("crash %s: %s %s", report.id, report.summary, report.action)
        try:
            if not self._opening.debugging:
                crash_store.save(report, replay)
        except OSError as error:
            self._send(Notice(unwritable_home_notice(error)))
        self._send(Crashed(report))

    def add_quarantine(self, record: Quarantine, report: CrashReport) -> None:
        """After an injected fault or a full disk the kernel itself is sound, so its quarantine is not saved."""
        self.quarantines.append(record)
        try:
            if not report.injected and report.kind != "disk_error":
                return quarantine.save(record)
        except OSError as error:
            self._send(Notice(unwritable_home_notice(error)))
        self.unsaved_quarantines.append(record)


def _first_that_fit(entries: Iterable[JournalEntry]) -> list[Submit]:
    submits: list[Submit] = []
    size = 0
    for submit in map(JournalEntry.for_replay, entries):
        size += len(msgspec.msgpack.encode(submit))
        if submits and size > _REQUEST_BYTES:
            break
        submits.append(submit)
    return submits
