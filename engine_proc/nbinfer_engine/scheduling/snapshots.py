"""Where a prompt's recurrent state is saved. A state cannot be rewound, so a prefix hit can start only from there."""

from __future__ import annotations

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from nbinfer_engine.scheduling.sequence import Sequence
from nbinfer_kernels.paging import PAGE


class Border(NamedTuple):
    position: int
    popular: bool  # other prompts are known to begin with the tokens before it


def shared_borders(sequence: Sequence, start: int, waiting: Iterable[Sequence]) -> set[int]:
    """Where it parts from a waiting or a cached prompt, after `start`."""
    if not (key := sequence.prefix_key(page := start // PAGE)):
        return set()
    common = (_common_pages(sequence, other) * PAGE for other in waiting if other.prefix_key(page) == key)
    return {position for position in (sequence.table.matched, *common) if position > start}


def next_border(sequence: Sequence, waiting: Iterable[Sequence]) -> Border | None:
    """The next of its shared borders, or else its last page border, for a chat's next turn."""
    table, task = sequence.table, sequence.task
    shared = shared_borders(sequence, table.length, waiting)
    has_no_next_turn = sequence.scoring or (task.shares_prefix and sequence.cached_tokens)
    last = 0 if has_no_next_turn else (len(task.prompt) - 1) // PAGE * PAGE
    position = min((position for position in (*shared, last) if position > table.length), default=0)
    return Border(position, position in shared) if position else None


class PendingSnapshots:
    """The prefixes that running sequences are computing. A prompt that begins with one waits for its snapshot."""

    def __init__(self, running: Iterable[Sequence]) -> None:
        self._keys: dict[int, set[bytes]] = defaultdict(set)  # by page
        for sequence in running:
            self.add(sequence)

    def add(self, sequence: Sequence) -> None:
        page = sequence.table.settled // PAGE
        if key := sequence.prefix_key(page):
            self._keys[page].add(key)

    def would_serve(self, sequence: Sequence) -> bool:
        return any(sequence.prefix_key(page) in keys for page, keys in self._keys.items())


def _common_pages(one: Sequence, other: Sequence) -> int:
    return bisect_left(range(one.prefix_pages), True, key=lambda page: one.prefix_key(page) != other.prefix_key(page))
