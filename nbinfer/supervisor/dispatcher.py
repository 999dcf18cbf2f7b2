"""Moves requests from the journal to the replicas, and their engines' outputs to the clients."""

from __future__ import annotations

from collections.abc import Callable
from itertools import islice

from nbinfer.config.engine import EngineConfig
from nbinfer.protocol.messages import Delta, Failure, Message, Progress, TaskOutput
from nbinfer.supervisor.journal import Journal, JournalEntry, Prepare
from nbinfer.supervisor.replica import Replica
from nbinfer.supervisor.routing import Router

_SMALLEST_WINDOW = 64  # requests that the engines hold, so that they never wait for us


class Dispatcher:
    def __init__(self, config: EngineConfig, replicas: list[Replica], send: Callable[[Message], None]) -> None:
        self.journal = Journal()
        self._config, self._replicas, self._send, self._router = config, replicas, send, Router(config)
        self._displaced: dict[int, JournalEntry] = {}  # they have lost their replica, and go before any new request

    def has_waiting(self) -> bool:
        """Whether there are requests that no replica holds."""
        return bool(self._displaced) or self.journal.has_queued()

    def can_dispatch(self) -> bool:
        return self.has_waiting() and self._free_slots() > 0

    def dispatch(self, prepare: Prepare) -> None:
        """Give waiting requests to the replicas that have room, and send each engine its new tasks."""
        if self.can_dispatch():
            replicas = [replica for replica in self._replicas if replica.takes_work]
            for number in list(islice(self._displaced, self._free_slots())):
                self._router.place(self._displaced.pop(number), replicas)
            entries, ended = self.journal.admit(self._free_slots(), prepare)
            for entry in entries:
                self._router.place(entry, replicas)
            if ended:
                self.deliver(ended)
        for replica in self._replicas:
            replica.send_tasks(self._config.store_prompts)

    def record(self, replica: Replica, outputs: list[TaskOutput]) -> list[Delta]:
        """Enter an engine's outputs in the journal. Returns what the clients may now see."""
        deltas, stopped = [], []
        for output in outputs:
            entry = replica.entries.get(output.id)
            if entry is None:  # cancelled, or ended by a stop string, while this step ran
                continue
            deltas.append(delta := self.journal.record(output))
            replica.recovery.progressed(entry, finished=bool(delta.finish_reason))
            replica.tokens_generated += output.token is not None
            if output.finish_reason:
                replica.forget(output.id)
            elif delta.finish_reason:  # by a stop string, which the engine cannot see
                replica.forget(output.id)
                stopped.append(output.id)
        replica.abort(stopped)
        return deltas

    def record_failure(self, replica: Replica, entries: list[JournalEntry], failure: Failure) -> list[Delta]:
        for entry in entries:
            replica.forget(entry.task.id)
        return [
            self.journal.record(TaskOutput(each.task.id, finish_reason="error", failure=failure)) for each in entries
        ]

    def deliver(self, deltas: list[Delta]) -> None:
        self._send(Progress(deltas, sum(replica.tokens_generated for replica in self._replicas)))

    def cancel(self, ids: list[int]) -> None:
        admitted = self.journal.cancel(ids)
        for number in admitted:
            self._displaced.pop(number, None)
        for replica in self._replicas:
            replica.abort([replica.forget(number).task.id for number in admitted if number in replica.entries])

    def take_back(self, replica: Replica) -> None:
        """From a replica whose engine has ended, and with it its cache."""
        self._router.forget(replica)
        self._displaced = {entry.task.id: entry for entry in replica.release()} | self._displaced

    def clear(self) -> None:
        self.journal.clear()
        self._displaced.clear()

    def _free_slots(self) -> int:
        smallest = _SMALLEST_WINDOW // self._config.dp
        return sum(max(smallest, 2 * each.batch_size) - len(each.entries) for each in self._replicas if each.takes_work)
