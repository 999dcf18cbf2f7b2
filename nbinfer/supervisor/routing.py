"""Which replica gets a request: the least loaded, unless another has probably cached much of its prompt."""

from __future__ import annotations

from collections import OrderedDict, defaultdict
from collections.abc import Sequence

from nbinfer.config.engine import EngineConfig
from nbinfer.protocol.messages import Task
from nbinfer.supervisor.journal import JournalEntry
from nbinfer.supervisor.replica import Replica

_SHORTEST_PREFIX = 32  # tokens: one page of the cache
_TOKENS_PER_REQUEST = 64  # a prefix this long is worth queueing behind one more request
_PREFIXES_KEPT = 8192  # for each replica


class Router:
    def __init__(self, config: EngineConfig) -> None:
        self._config = config
        self._prefixes: defaultdict[Replica, OrderedDict[int, None]] = defaultdict(OrderedDict)

    def forget(self, replica: Replica) -> None:
        self._prefixes.pop(replica, None)

    def place(self, entry: JournalEntry, replicas: Sequence[Replica]) -> None:
        shares = self._config.dp > 1 and (self._config.enable_prefix_caching or entry.task.shares_prefix)
        prefixes = _prefixes(entry.task) if shares else {}

        def cost(replica: Replica) -> tuple[float, bool]:
            known = self._prefixes[replica]
            shared = max((length for key, length in prefixes.items() if key in known), default=0)
            # The lead is bounded, so that no prefix leaves the others without a batch to run.
            lead = min(shared / _TOKENS_PER_REQUEST, replica.batch_size / 2)
            return len(replica.entries) - lead, replica.recovery.is_unproven

        chosen = min(replicas, key=cost) if len(replicas) > 1 else replicas[0]
        chosen.take(entry)
        known = self._prefixes[chosen]
        for key in prefixes:
            known[key] = None
            known.move_to_end(key)
        while len(known) > _PREFIXES_KEPT:
            known.popitem(last=False)


def _prefixes(task: Task) -> dict[int, int]:
    """Lengths by hash, for prefixes that double in length."""
    found, key, start, end = {}, hash((task.cache_salt, task.adapter, *task.images)), 0, _SHORTEST_PREFIX
    while end <= len(task.prompt):
        key = hash((key, *task.prompt[start:end]))
        found[key], start, end = end, end, 2 * end
    return found
