"""Which tokens of which sequences go into the next step. No tensors here."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Collection
from typing import NamedTuple

from nbinfer_engine.scheduling.blocks import BlockPool
from nbinfer_engine.scheduling.sequence import Sequence
from nbinfer_kernels.paging import PAGE

MOST_DRAFT_TOKENS = 32  # in a step; a larger batch gains little from more rows


class Chunk(NamedTuple):
    sequence: Sequence
    start: int
    tokens: int  # with the draft
    draft: tuple[int, ...] = ()  # speculative tokens that follow the sequence's own tokens

    @property
    def decodes(self) -> bool:
        return self.tokens == 1 + len(self.draft)

    @property
    def wanted(self) -> int:
        """So many of its last rows need their logits."""
        sequence, end = self.sequence, self.start + self.tokens
        first = sequence.task.scored_from if sequence.scoring else len(sequence.tokens)
        return max(0, min(self.tokens, end - first + 1))


class Scheduler:
    """First come, first served. When the cache is full the youngest sequence waits, and is later computed again.

    The caller keeps each sequence within `pool.longest_sequence`, so the oldest one can always go on.
    """

    def __init__(
        self, pool: BlockPool, max_sequences: int, max_prefill_tokens: int, speculative_tokens: int = 0
    ) -> None:
        self.pool, self._speculative_tokens = pool, speculative_tokens
        self._max_sequences, self._max_prefill_tokens = max_sequences, max_prefill_tokens
        self._waiting: deque[Sequence] = deque()
        self._running: list[Sequence] = []  # oldest first
        self._suspects_turn = False
        self._is_full = False  # a waiting sequence was turned away, and none has left since

    def __bool__(self) -> bool:
        return bool(self._waiting or self._running)

    @property
    def running(self) -> set[Sequence]:
        return set(self._running)

    def add(self, sequence: Sequence) -> None:
        self._waiting.append(sequence)

    def remove(self, ids: set[int], spoiled: Collection[int] = ()) -> None:
        """The pages of those that are `spoiled` may hold NaN, and are not kept for later prompts."""
        for sequence in self._running:
            if sequence.task.id in ids:
                self.pool.release(sequence.table, keep=sequence.task.id not in spoiled)
        self._is_full = False
        self._running = [sequence for sequence in self._running if sequence.task.id not in ids]
        self._waiting = deque(sequence for sequence in self._waiting if sequence.task.id not in ids)

    def schedule(self) -> list[Chunk]:
        """The next step. Sequences that must run alone take turns with all the others."""
        suspect = next((sequence for sequence in (*self._running, *self._waiting) if sequence.alone), None)
        turns: list[Callable[[Sequence], bool]] = [lambda other: not other.alone, lambda other: other is suspect]
        while self:  # a turn comes up empty only by preempting, or if the other turn has work
            for eligible in reversed(turns) if self._suspects_turn else turns:
                if chunks := self._plan(eligible):
                    if any(chunk.sequence.pending <= 0 for chunk in chunks):
                        self._suspects_turn = eligible is turns[0]
                    return chunks
            suspect = next((sequence for sequence in (*self._running, *self._waiting) if sequence.alone), None)
        return []

    def schedule_ahead(self, drawing: list[Sequence]) -> list[Chunk]:
        """The next step, while this one still draws the tokens of `drawing`; empty unless it only decodes those.

        A sequence that turns out to have ended leaves an unused row.
        """
        if self._speculative_tokens or len(drawing) < len(self._running) or (self._waiting and not self._is_full):
            return []
        if any(sequence.alone for sequence in (*self._running, *self._waiting)):
            return []
        going_on = [sequence for sequence in drawing if len(sequence.tokens) + 1 < sequence.task.max_length]
        for sequence in drawing:
            self.pool.settle(sequence.table)
        if sum(self.pool.needed(sequence.table, 1) for sequence in going_on) > self.pool.available:
            return []
        chunks = [Chunk(sequence, sequence.table.length, 1) for sequence in going_on]
        for sequence in going_on:
            self.pool.grow(sequence.table, sequence.tokens, 1)
        return chunks

    def complete(self, chunks: list[Chunk], finished: set[int], spoiled: Collection[int] = ()) -> None:
        for sequence, start, _, draft in chunks:
            if draft:
                length = min(sequence.table.length, max(start + 1, len(sequence.tokens) - 1))
                sequence.proposer.learn(len(draft), length - start - 1)
                self.pool.shorten(sequence.table, length)
            self.pool.settle(sequence.table)
            self.pool.share(sequence.table, sequence.tokens)
        if finished:
            self.remove(finished, spoiled)

    def _plan(self, eligible: Callable[[Sequence], bool]) -> list[Chunk]:
        chunks = []
        budget = self._max_prefill_tokens
        index = 0
        while index < len(self._running) or (budget > 0 and self._admit(eligible)):
            sequence = self._running[index]
            index += 1
            decoding = sequence.pending == 1
            if not eligible(sequence) or not (decoding or budget > 0):
                continue
            tokens = self._make_room(sequence, 1 if decoding else min(sequence.pending, budget))
            if not tokens:
                break
            chunks.append(Chunk(sequence, sequence.table.length, tokens))
            self.pool.grow(sequence.table, sequence.tokens, tokens)
            budget -= 0 if decoding else tokens
        most = min(self._speculative_tokens, MOST_DRAFT_TOKENS // max(1, len(chunks)))
        return [self._with_draft(chunk, most) for chunk in chunks] if most else chunks

    def _with_draft(self, chunk: Chunk, most: int) -> Chunk:
        sequence, table = chunk.sequence, chunk.sequence.table
        if chunk.tokens > 1 or sequence.pending or sequence.scoring or sequence.alone:
            return chunk
        # A full page is quantized and shared, and cannot be changed. A rejected draft token must be removable.
        room = min(PAGE - 1 - table.length % PAGE, sequence.task.max_length - table.length - 1)
        draft = sequence.proposer.propose(sequence.tokens, min(most, room))
        if self.pool.needed(table, len(draft)) > self.pool.available:
            return chunk
        self.pool.grow(table, sequence.tokens, len(draft))
        return Chunk(sequence, chunk.start, 1 + len(draft), tuple(draft))

    def _admit(self, eligible: Callable[[Sequence], bool]) -> bool:
        self._is_full = len(self._running) >= self._max_sequences
        if self._is_full:
            return False
        sequence = next(filter(eligible, self._waiting), None)
        if sequence is None:
            return False
        known = sequence.tokens[: sequence.task.scored_from] if sequence.scoring else sequence.tokens
        self.pool.reuse_prefix(sequence.table, known)
        # Admitting a prompt that cannot be finished would only get it preempted.
        wanted = -(-sequence.pending // PAGE) + self.pool.open_page_blocks + len(self._running)
        if self._running and wanted > self.pool.available:
            self.pool.release(sequence.table)
            self._is_full = True
            return False
        if sequence.cached_tokens is None:
            sequence.cached_tokens = min(sequence.table.length, len(sequence.task.prompt))
        self._waiting.remove(sequence)
        self._running.append(sequence)
        return True

    def _make_room(self, sequence: Sequence, tokens: int) -> int:
        """How many of `tokens` fit, after preempting younger sequences if none does; 0 if this one was preempted."""
        while self.pool.needed(sequence.table, tokens) > self.pool.available:
            if tokens > 1:
                tokens //= 2
                continue
            victim = self._running.pop()
            self.pool.release(victim.table)
            self._waiting.appendleft(victim)
            if victim is sequence:
                return 0
        return tokens
