"""The supervisor's handle on one engine, which has a process for each rank. They live and die together."""

from __future__ import annotations

from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from nbinfer.protocol.messages import ArmFaults, Load, Loading
from nbinfer.supervisor.process.engine_process import EngineProcess, Evidence


class EngineHandle:
    def __init__(self, ranks: list[EngineProcess], rendezvous: Path) -> None:
        self.ranks, self.leader = ranks, ranks[0]
        self._rendezvous = rendezvous

    @property
    def ready(self) -> bool:
        return all(rank.ready for rank in self.ranks)

    def load(self, load: Load) -> None:
        for number, rank in enumerate(self.ranks):
            scratch = f"{load.scratch}-{load.replica}-{number}"
            rank.channel.send(replace(load, scratch=scratch, rank=number, rendezvous=str(self._rendezvous)))

    def arm(self, armed: ArmFaults) -> None:
        for number, rank in enumerate(self.ranks):
            rank.channel.send(replace(armed, rank=number))

    def withhold_output(self) -> None:
        """For the rest of its life: a library's warning or an exception may quote a prompt, even a finished one."""
        for rank in self.ranks:
            rank.withheld = True

    def has_exited(self) -> bool:
        return any(rank.has_exited() for rank in self.ranks)

    def is_hung(self, has_work: bool) -> bool:
        """Only if all ranks have stalled: one that waits for a slow rank makes no progress either."""
        starting = not self.ready
        busy = has_work or starting or self.leader.activity().phase != "idle"
        stalled = [rank.is_stalled(busy, starting) for rank in self.ranks]  # each keeps its own clock
        return all(stalled)

    def loading(self) -> Loading:
        stage = "importing" if any(rank.activity().phase == "import" for rank in self.ranks) else "loading"
        done, total = zip(*(rank.loaded_bytes() for rank in self.ranks), strict=True)
        return Loading(stage, sum(done), sum(total))

    def examine(self) -> Evidence:
        """What the rank that failed first left behind."""
        first = max(self.ranks, key=lambda rank: rank.failed_first())
        # Between two steps, a follower knows nothing of the work under way.
        activity = own if (own := first.activity()).phase != "idle" else self.leader.activity()
        evidence = first.examine(activity)
        evidence.report.rank = self.ranks.index(first) if len(self.ranks) > 1 else None
        return evidence

    def kill(self) -> None:
        for rank in self.ranks:
            rank.kill()

    def close(self) -> None:
        self.kill()  # all at once, since each takes a while to go
        for rank in self.ranks:
            rank.close()
        for path in self._rendezvous.parent.glob(f"{self._rendezvous.name}-*"):
            with suppress(OSError):
                path.unlink()
