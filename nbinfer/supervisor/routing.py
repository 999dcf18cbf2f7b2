"""Which replica gets a request: the least loaded, unless another has probably cached much of its prompt."""

from __future__ import annotations

from collections import OrderedDict, defaultdict
from collections.abc import Iterable, Sequence
from itertools import islice

from nbinfer.config.engine import EngineConfig
from nbinfer.protocol.messages import Task
from nbinfer.supervisor.journal import Entry
from nbinfer.supervisor.replica import Replica

_SMALLEST_WINDOW = 64  # requests that the engines hold, so that they never wait for us
_SHORTEST_PREFIX = 32  # tokens: one page of the cache
_TOKENS_PER_REQUEST = 64  # a prefix this long is worth queueing behind one more request
_PREFIXES_KEPT = 8192  # for each replica


class Router:
    def __init__(self, config: EngineConfig) -> None:
        self._config = config
        self._waiting: dict[int, Entry] = {}  # they have lost their replica, and go before any new request
        self._prefixes: defaultdict[Replica, OrderedDict[int, None]] = defaultdict(OrderedDict)

    def __len__(self) -> int:
        return len(self._waiting)

    def room(self, replicas: Sequence[Replica]) -> int:
        smallest = _SMALLEST_WINDOW // self._config.dp
        return sum(max(smallest, 2 * _batch_size(replica)) - len(replica.entries) for replica in replicas)

    def take_back(self, replica: Replica, entries: Iterable[Entry]) -> None:
        """From a replica whose engine has ended, and with it its cache."""
        self._prefixes.pop(replica, None)
        self._waiting = {entry.request.id: entry for entry in entries} | self._waiting

    def cancel(self, ids: Iterable[int]) -> None:
        for number in ids:
            self._waiting.pop(number, None)

    def place_waiting(self, replicas: Sequence[Replica]) -> None:
        for number in list(islice(self._waiting, max(0, self.room(replicas)))):
            self.place(self._waiting.pop(number), replicas)

    def place(self, entry: Entry, replicas: Sequence[Replica]) -> None:
        task = entry.prepared.task
        shares = self._config.dp > 1 and (self._config.enable_prefix_caching or task.shares_prefix)
        prefixes = _prefixes(task) if shares else {}

        def cost(replica: Replica) -> tuple[float, bool]:
            known = self._prefixes[replica]
            shared = max((length for key, length in prefixes.items() if key in known), default=0)
            # The lead is bounded, so that no prefix leaves the others without a batch to run.
            lead = min(shared / _TOKENS_PER_REQUEST, _batch_size(replica) / 2)
            return len(replica.entries) - lead, replica.recovery.is_unproven

        chosen = min(replicas, key=cost) if len(replicas) > 1 else replicas[0]
        chosen.take(entry)
        known = self._prefixes[chosen]
        for key in prefixes:
            known[key] = None
            known.move_to_end(key)
        while len(known) > _PREFIXES_KEPT:
            known.popitem(last=False)


def _batch_size(replica: Replica) -> int:
    assert replica.ready
    return int(replica.ready.config["max_batch_size"])


def _prefixes(task: Task) -> dict[int, int]:
    """Lengths by hash, for prefixes that double in length."""
    found, key, start, end = {}, hash((task.cache_salt, task.adapter, *task.images)), 0, _SHORTEST_PREFIX
    while end <= len(task.prompt):
        key = hash((key, *task.prompt[start:end]))
        found[key], start, end = end, end, 2 * end
    return found
