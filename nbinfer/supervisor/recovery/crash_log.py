"""Files a pipeline's crash reports and quarantines, and tells the client. If the disk refuses, they live in memory."""

from __future__ import annotations

from collections.abc import Callable

import msgspec

from nbinfer.config.engine import EngineConfig
from nbinfer.crash_report import CrashReport
from nbinfer.protocol.faults import Fault
from nbinfer.protocol.messages import Crashed, Message, Notice, Open, Submit
from nbinfer.protocol.quarantine import Quarantine
from nbinfer.state import crash_store, quarantine
from nbinfer.supervisor.journal import Entry
from nbinfer.supervisor.log import log
from nbinfer.system.folders import unwritable_home_notice

_REQUEST_BYTES = 32 << 20  # of prompts, images and pickles in one replay, which leaves out the requests beyond that


class Records:
    def __init__(self, opening: Open, send: Callable[[Message], None]) -> None:
        self._opening, self._send = opening, send
        self._unsaved: list[Quarantine] = []

    def quarantines(self) -> list[Quarantine]:
        """Read afresh for each engine: another pipeline may have added one, or the user cleared it."""
        if self._opening.debugging:
            return []
        records, problems = quarantine.load_all()
        for problem in problems:
            self._send(Notice(problem))
        return records + self._unsaved

    def forget_unsaved(self) -> None:
        self._unsaved = []

    def file_report(
        self, report: CrashReport, entries: list[Entry] | None = None, faults: list[Fault] | None = None
    ) -> None:
        """Without `entries`, this updates a report and leaves its replay file alone."""
        log.info("crash %s: %s %s", report.id, report.summary, report.action)
        replay = None
        policy = EngineConfig(**self._opening.config).store_prompts
        if entries is not None and policy != "none":
            opening = msgspec.structs.replace(self._opening, faults=faults or [])
            replay = crash_store.Replay(
                opening, _first_that_fit([e for e in entries if e.request.may_be_stored(policy)])
            )
        try:
            if not self._opening.debugging:
                crash_store.save(report, replay)
        except OSError as error:
            self._send(Notice(unwritable_home_notice(error)))
        self._send(Crashed(report))

    def file_quarantine(self, record: Quarantine, report: CrashReport) -> None:
        """It is remembered unless the kernel itself is sound."""
        try:
            if not report.injected and report.kind != "disk_error":
                return quarantine.save(record)
        except OSError as error:
            self._send(Notice(unwritable_home_notice(error)))
        self._unsaved.append(record)


def _first_that_fit(entries: list[Entry]) -> list[Submit]:
    submits: list[Submit] = []
    size = 0
    for submit in map(Entry.on_its_own, entries):
        size += len(msgspec.msgpack.encode(submit))
        if submits and size > _REQUEST_BYTES:
            break
        submits.append(submit)
    return submits
