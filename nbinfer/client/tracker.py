"""A connection's calls and crash reports. Only its thread changes them."""

from __future__ import annotations

from nbinfer.client.call import Call
from nbinfer.crash_report import CrashReport
from nbinfer.protocol.messages import Delta, Failure
from nbinfer.supervisor.kept_jobs import with_job


class CallTracker:
    def __init__(self) -> None:
        self.crashes: dict[str, CrashReport] = {}
        self.jobs: list[Call] = []  # the submitted ones
        self.last: Call | None = None
        self._calls: dict[int, Call] = {}  # by the id of each unfinished request

    def __len__(self) -> int:
        return len(self._calls)

    def unfinished(self) -> list[Call]:
        return list(dict.fromkeys(self._calls.values()))

    def add(self, call: Call) -> None:
        if call.is_job:
            self.jobs = with_job(self.jobs, call, lambda old: not old.unfinished)
        if call.is_last_job:
            self.last = call
        self._calls.update(dict.fromkeys(call.open_ids(), call))
        if not call.unfinished:
            call.done.set()

    def add_crash(self, report: CrashReport) -> None:
        self.crashes = self.crashes | {report.id: report}

    def apply(self, delta: Delta) -> None:
        """Hand a delta to its call, and wake the caller if that was the last."""
        if call := self._calls.get(delta.id):
            call.apply(delta, self.crashes.get(delta.failure.report_id) if delta.failure else None)
            if delta.finish_reason:
                del self._calls[delta.id]
                if not call.unfinished:
                    call.done.set()

    def end(self, call: Call, failure: Failure | None) -> None:
        """End a call's unfinished rows: by `failure`, or else as aborted."""
        if failure and call.unfinished:
            call.ended_by = failure, self.crashes.get(failure.report_id)
        for number in call.open_ids():
            self.apply(Delta(number, finish_reason="error" if failure else "abort", failure=failure))

    def renumber(self) -> None:
        """Before resubmitting to a new supervisor, where another client of its name may resubmit the same job."""
        calls = self.unfinished()
        for call in calls:
            call.renumber()
        self._calls = {number: call for call in calls for number in call.open_ids()}
