"""A model whose cache stores token prefixes in place of keys, values and states, and an engine's loop around it."""

from itertools import accumulate
from typing import NamedTuple

import torch

from nbinfer_engine.backends.native.inputs import pack, unpack
from nbinfer_engine.scheduling.blocks import BlockPool
from nbinfer_kernels.paging import PAGE, CacheLayout

NAN = object()


class Images(NamedTuple):
    bidirectional: list[range]
    key: bytes
    shift: int = 0


def layout_of(bits):
    return CacheLayout(2, 1, 64, torch.float16, bits)


def next_token(length):
    return length % 3


class FakeModel:
    """Follows the spans and segments as the kernels do, and checks that each row sees exactly its own sequence."""

    def __init__(self, bits=0, blocks=100, reusable=100, windows=None, states=None):
        self.layout = layout_of(bits)
        self.pool = BlockPool(blocks, self.layout, reusable, windows, states)
        sizes = ({0: (blocks, reusable)} if blocks else {}) | (windows or {})
        self.sizes = {window: size for window, (size, _) in sorted(sizes.items())}
        self.caches = {window: {} for window in sizes}
        self.states = [NAN] * (states[0] if states else 0)
        self.computed, self.spoiling, self.spoiled = 0, set(), set()

    def forward(self, chunks, ahead=False):
        chunks = sorted(chunks, key=lambda chunk: chunk.tokens > 1)
        padded = all(chunk.decodes for chunk in chunks) and sum(chunk.tokens for chunk in chunks) + 2
        inputs = unpack(*pack(chunks, self.layout, padded))
        rows = []  # for each: its sequence, its position, and what the cache should hold at every position
        for sequence, start, count, draft in chunks:
            tokens = [*sequence.tokens, *draft, *[next_token(start)] * ahead]
            length = len(sequence.task.prompt) if sequence.scoring else max(len(sequence.tokens), start + count)
            offset = sequence.rope_switch if length > sequence.rope_switch else 0
            assert not offset or len(sequence.tokens) > offset or sequence.scoring
            seed = hash((offset, sequence.patch and sequence.patch.key))
            _, *prefixes = accumulate(tokens, lambda *pair: hash(pair), initial=seed)
            own = slice(len(rows), len(rows) + count)
            assert inputs.positions[own].tolist() == list(range(offset + start, offset + start + count))
            assert ahead or inputs.tokens[own].tolist() == tokens[start : start + count]
            rows += [(sequence, position, prefixes) for position in range(start, start + count)]
        self.computed += len(rows)
        for window, batch, seen in zip(self.sizes, inputs.batches, inputs.image_batches or inputs.batches, strict=True):
            self._write(window, batch, rows)
            self._attend(window, seen, rows)
        assert (inputs.segments is not None) == bool(self.states)
        if self.states:
            self._recur([segment for segment in inputs.segments.tolist() if segment[1]], rows)

    def _write(self, window, batch, rows):
        cache, table = self.caches[window], batch.blocks.tolist()
        for span in batch.listed():
            for index, (sequence, position, prefixes) in enumerate(rows[span.row : span.row + span.rows]):
                assert position == span.position + index
                assert self._raw_slot(table, span, position)[0] < self.sizes[window]
                cache[self._raw_slot(table, span, position)] = self._value(sequence, prefixes[position])
            if self.layout.bits and (span.position + span.rows) % PAGE == 0:
                page = [cache[self._raw_slot(table, span, slot)] for slot in range(PAGE)]
                cache |= {(table[span.history + span.position // PAGE], slot): page[slot] for slot in range(PAGE)}

    def _attend(self, window, batch, rows):
        cache, table, covered = self.caches[window], batch.blocks.tolist(), []
        for span, widened in batch.windows(window):
            sequence, first, prefixes = rows[span.row]
            runs = [run for run in sequence.bidirectional if first in run]
            assert (
                (span.position, span.rows) == (runs[0][-1], 1)
                if runs and runs[0][-1] > first
                else span.position == first
            )
            assert widened == (window and window + span.position - first)
            covered += range(span.row, span.row + span.rows)
            for position in range(span.first_page(widened) * PAGE, span.position + span.rows):
                if position // PAGE == span.position // PAGE:
                    slot = self._raw_slot(table, span, position)
                elif self.layout.bits and position < self.layout.raw_tokens:
                    slot = span.sinks, position
                else:
                    slot = table[span.history + position // PAGE], position % PAGE
                self._check(sequence, cache[slot], prefixes[position])
        assert covered == list(range(len(rows)))

    def _recur(self, segments, rows):
        assert [row for first, count, *_ in segments for row in range(first, first + count)] == list(range(len(rows)))
        for index, (first, count, source, target) in enumerate(segments):
            assert not any(target in other[2:] for other in segments[:index] + segments[index + 1 :])
            sequence, start, prefixes = rows[first]
            assert (source == -1) == (start == 0)
            if start:
                self._check(sequence, self.states[source], prefixes[start - 1])
            self.states[target] = self._value(sequence, prefixes[start + count - 1])

    def _value(self, sequence, prefix):
        if sequence in self.spoiling:
            self.spoiled.add(sequence)
        return NAN if sequence in self.spoiled else prefix

    def _check(self, sequence, found, prefix):
        if found is NAN and self.spoiling:
            self.spoiled.add(sequence)
        else:
            assert found == prefix

    def _raw_slot(self, table, span, position):
        index, slot = divmod(position % PAGE, self.layout.raw_tokens)
        return table[span.raw + index], slot


class FakeEngine:
    def __init__(self, model, scheduler, overlaps=False):
        self.model, self.scheduler, self.overlaps, self.ahead = model, scheduler, overlaps, []

    def step(self):
        if not (chunks := self.ahead):
            self.model.forward(chunks := self.scheduler.schedule())
        due = [chunk for chunk in chunks if chunk.sequence.pending <= 0 and chunk.sequence in self.scheduler.running]
        drawing = [chunk.sequence for chunk in due if not chunk.sequence.scoring]
        self.ahead = self.scheduler.schedule_ahead(drawing) if self.overlaps and drawing else []
        if self.ahead:
            self.model.forward(self.ahead, ahead=True)
        spoiled = {chunk.sequence.task.id for chunk in due if chunk.sequence in self.model.spoiled}
        finished = {chunk.sequence.task.id for chunk in due if chunk.sequence.scoring or _draws_its_last(chunk)}
        self.scheduler.complete(chunks, finished | spoiled, spoiled)
        if not self.scheduler:
            self.ahead = []
        return chunks

    def run(self, sequences):
        """The chunks of each step."""
        for sequence in sequences:
            self.scheduler.add(sequence)
        return [self.step() for _ in iter(lambda: bool(self.scheduler), False)]


def _draws_its_last(chunk):
    for guess in (*chunk.draft, None):
        token = next_token(len(chunk.sequence.tokens))
        if chunk.sequence.append(token):
            return True
        if token != guess:
            return False
