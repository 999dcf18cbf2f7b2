"""One copy of the model: its engine, its share of the requests, and its history of crashes."""

from __future__ import annotations

from collections import OrderedDict

from msgspec.structs import replace

from nbinfer.protocol.messages import Cancel, Load, Loading, Ready, ReplicaStatus
from nbinfer.protocol.quarantine import Quarantine
from nbinfer.supervisor.journal import JournalEntry
from nbinfer.supervisor.process.engine_process import EngineProcess
from nbinfer.supervisor.recovery.blame import Evidence
from nbinfer.supervisor.recovery.policy import Recovery


class Replica:
    def __init__(self, number: int, is_replay: bool) -> None:
        self.number, self._is_replay = number, is_replay
        self.state = "starting"
        self.ranks: list[EngineProcess] = []  # its engine's processes, which live and die together; the first leads
        self.ready: Ready | None = None  # from the latest of its engines that finished loading
        self.entries: dict[int, JournalEntry] = {}
        self.prefixes: OrderedDict[int, None] = OrderedDict()  # hashes of what its engine has probably cached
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

    # Its engine.

    def begin(self, ranks: list[EngineProcess], restart: bool) -> None:
        self.ranks, self.state = ranks, "restarting" if restart else "starting"
        self.restarts += restart
        self.recovery.starting()

    def load(self, load: Load) -> None:
        """Add to `load` what this replica's crashes have taught, and send it."""
        load.quarantines = load.quarantines + self.recovery.trial_quarantines()
        if load.quarantines != self._quarantines:  # other kernels need a start-up check of their own
            self._quarantines, self._checked_for = load.quarantines, ""
        load.replica, load.checked_for, load.synchronous = self.number, self._checked_for, self._is_replay
        load.memory_pressure, load.without_graphs = self.recovery.memory_pressure, self.recovery.without_graphs
        load.rendezvous = str(self.ranks[0].address)
        for number, rank in enumerate(self.ranks):
            rank.channel.send(replace(load, scratch=f"{load.scratch}-{self.number}-{number}", rank=number))

    def loading(self) -> Loading | None:
        """How far its engine has come, unless it is ready."""
        if all(rank.ready for rank in self.ranks):
            return None
        stage = "importing" if any(rank.activity().phase == "import" for rank in self.ranks) else "loading"
        done, total = zip(*(rank.loaded_bytes() for rank in self.ranks), strict=True)
        return Loading(stage, sum(done), sum(total))

    def put_in_service(self) -> None:
        loaded = [rank.ready for rank in self.ranks if rank.ready]
        token_bytes = sum(ready.kv_bytes_per_token for ready in loaded)
        cache_bytes = sum(ready.cache_bytes for ready in loaded)
        self.state, self.ready = "ready", replace(loaded[0], kv_bytes_per_token=token_bytes, cache_bytes=cache_bytes)
        self._checked_for, self.batch_size = self.ready.platform, self.ready.config["max_batch_size"]
        self.recovery.started()

    def stop(self) -> None:
        ranks, self.ranks, self._unsent = self.ranks, [], dict(self.entries)
        self.prefixes.clear()
        for rank in ranks:
            rank.kill()  # all at once, since each takes a while to go
        for rank in ranks:
            rank.close()

    def retire(self, state: str) -> None:
        """Stop, with no new engine to follow."""
        self.stop()
        self.state, self.recovery.trial = state, None

    def is_hung(self) -> bool:
        """Only if all ranks have stalled: one that waits for a slow rank makes no progress either."""
        starting = not all(rank.ready for rank in self.ranks)
        busy = starting or len(self.entries) > len(self._unsent) or self.ranks[0].activity().phase != "idle"
        stalled = [rank.is_stalled(busy, starting) for rank in self.ranks]  # each keeps its own clock
        return all(stalled)

    def examine(self) -> Evidence:
        """What the rank that failed first left behind."""
        first = max(self.ranks, key=lambda rank: rank.failed_first())
        # Between two steps, a follower knows nothing of the work under way.
        activity = own if (own := first.activity()).phase != "idle" else self.ranks[0].activity()
        evidence = first.examine(activity)
        evidence.report.rank = self.ranks.index(first) if len(self.ranks) > 1 else None
        return evidence

    # Its requests.

    def take(self, entry: JournalEntry) -> None:
        self.entries[entry.task.id] = self._unsent[entry.task.id] = entry

    def send_tasks(self, store_prompts: str) -> None:
        """Send the engine those requests that it does not have yet. After a restart, that resumes them."""
        if not (self._unsent and self.ranks and self.state == "ready"):
            return
        if due := [each for each in self.recovery.order(self._unsent.values()) if self._unsent.pop(each.task.id, None)]:
            if not all(entry.request.may_be_stored(store_prompts) for entry in due):
                for rank in self.ranks:  # for good: a warning or an exception may quote a prompt, even a finished one
                    rank.withheld = True
            self.ranks[0].run([entry.task for entry in due], (entry.task for entry in self.entries.values()))

    def forget(self, number: int) -> JournalEntry:
        self._unsent.pop(number, None)
        return self.entries.pop(number)

    def abort(self, ids: list[int]) -> None:
        if ids and self.ranks and self.state == "ready":
            self.ranks[0].channel.send(Cancel(ids))

    def release(self) -> list[JournalEntry]:
        """Give up requests once the engine is gone. If another engine will follow, the suspects stay for it."""
        retired = self.state in ("failed", "unloaded")
        free = [number for number, entry in self.entries.items() if retired or not self.recovery.detains(entry)]
        return [self.forget(number) for number in free]

    def describe(self) -> ReplicaStatus:
        ranks = [rank.describe() for rank in self.ranks]
        return ReplicaStatus(self.state, self.restarts, len(self.entries), self.tokens_generated, ranks)
