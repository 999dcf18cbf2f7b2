"""One copy of the model: its engine, its share of the requests, and its history of crashes."""

from __future__ import annotations

from msgspec.structs import replace

from nbinfer.protocol.messages import Cancel, Load, Ready, ReplicaStatus
from nbinfer.protocol.quarantine import Quarantine
from nbinfer.supervisor.journal import JournalEntry
from nbinfer.supervisor.process.engine_handle import EngineHandle
from nbinfer.supervisor.recovery.policy import Recovery


class Replica:
    def __init__(self, number: int, is_replay: bool) -> None:
        self.number, self._is_replay = number, is_replay
        self.state = "starting"
        self.engine: EngineHandle | None = None
        self.ready: Ready | None = None  # from the latest of its engines that finished loading
        self.entries: dict[int, JournalEntry] = {}
        self.restarts = self.tokens_generated = self.batch_size = 0
        self._unsent: dict[int, JournalEntry] = {}
        self.start_over()

    @property
    def takes_work(self) -> bool:
        """A replay's requests crashed one engine together, so they all go to the first replica."""
        return self.state == "ready" and not self.recovery.trial and not (self._is_replay and self.number)

    def start_over(self) -> None:
        self.recovery = Recovery(self.entries, self._is_replay)
        self._checked_for = ""  # the platform on which one of its engines passed the start-up check
        self._quarantines: list[Quarantine] = []  # those of its latest engine

    def begin(self, engine: EngineHandle, restart: bool) -> None:
        self.engine, self.state = engine, "restarting" if restart else "starting"
        self.restarts += restart
        self.recovery.starting()

    def load(self, load: Load) -> None:
        """Add to `load` what this replica's crashes have taught, and send it."""
        assert self.engine
        load.quarantines = load.quarantines + self.recovery.trial_quarantines()
        if load.quarantines != self._quarantines:  # other kernels need a start-up check of their own
            self._quarantines, self._checked_for = load.quarantines, ""
        load.replica, load.checked_for, load.synchronous = self.number, self._checked_for, self._is_replay
        load.memory_pressure, load.without_graphs = self.recovery.memory_pressure, self.recovery.without_graphs
        self.engine.load(load)

    def put_in_service(self) -> None:
        assert self.engine and self.engine.leader.ready
        ranks = [rank.ready for rank in self.engine.ranks if rank.ready]
        token_bytes, cache_bytes = (
            sum(rank.kv_bytes_per_token for rank in ranks),
            sum(rank.cache_bytes for rank in ranks),
        )
        self.state = "ready"
        self.ready = replace(self.engine.leader.ready, kv_bytes_per_token=token_bytes, cache_bytes=cache_bytes)
        self._checked_for, self.batch_size = self.ready.platform, self.ready.config["max_batch_size"]
        self.recovery.started()

    def stop(self) -> None:
        engine, self.engine, self._unsent = self.engine, None, dict(self.entries)
        if engine:
            engine.close()

    def retire(self, state: str) -> None:
        """Stop, with no new engine to follow."""
        self.stop()
        self.state, self.recovery.trial = state, None

    def is_hung(self) -> bool:
        return self.engine is not None and self.engine.is_hung(has_work=len(self.entries) > len(self._unsent))

    def take(self, entry: JournalEntry) -> None:
        self.entries[entry.task.id] = self._unsent[entry.task.id] = entry

    def send_tasks(self, store_prompts: str) -> None:
        """Send the engine those requests that it does not have yet. After a restart, that resumes them."""
        if not (self._unsent and self.engine and self.state == "ready"):
            return
        if due := [each for each in self.recovery.order(self._unsent.values()) if self._unsent.pop(each.task.id, None)]:
            if not all(entry.request.may_be_stored(store_prompts) for entry in due):
                self.engine.withhold_output()
            self.engine.leader.run([entry.task for entry in due], (entry.task for entry in self.entries.values()))

    def forget(self, number: int) -> JournalEntry:
        self._unsent.pop(number, None)
        return self.entries.pop(number)

    def abort(self, ids: list[int]) -> None:
        if ids and self.engine and self.state == "ready":
            self.engine.leader.channel.send(Cancel(ids))

    def release(self) -> list[JournalEntry]:
        """Give up requests once the engine is gone. If another engine will follow, the suspects stay for it."""
        retired = self.state in ("failed", "unloaded")
        free = [number for number, entry in self.entries.items() if retired or not self.recovery.detains(entry)]
        return [self.forget(number) for number in free]

    def describe(self) -> ReplicaStatus:
        ranks = [rank.describe() for rank in self.engine.ranks] if self.engine else []
        return ReplicaStatus(self.state, self.restarts, len(self.entries), self.tokens_generated, ranks)
