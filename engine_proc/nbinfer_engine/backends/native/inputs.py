"""A step's chunks as the integers that the model reads, packed so that they reach the device in one copy."""

from __future__ import annotations

from array import array
from collections.abc import Iterator
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from nbinfer_engine.scheduling.scheduler import Chunk
from nbinfer_kernels.paging import PAGE, Batch, CacheLayout, Segment, Span

_SPAN_FIELDS, _SEGMENT_FIELDS = len(Span._fields), len(Segment._fields)


class Shape(NamedTuple):
    rows: int
    spans: int  # in each cache group
    decodes: int
    groups: int
    segments: int
    image_spans: int = 0  # in each cache group

    @classmethod
    def padded(cls, rows: int, groups: int, has_states: bool) -> Shape:
        return cls(rows, rows, rows, groups, rows if has_states else 0)

    def sizes(self) -> list[int]:
        """Of the tokens, positions, segments, lookaheads, each group's spans and each group's image spans."""
        spans = [self.spans * _SPAN_FIELDS] * self.groups + [self.image_spans * _SPAN_FIELDS] * self.groups
        return [self.rows, self.rows, self.segments * _SEGMENT_FIELDS, self.image_spans, *spans]

    def offsets(self) -> list[int]:
        """Where each of those starts, and then the blocks. All are 16-byte aligned, as Triton likes it."""
        return [0, *accumulate(-(-size // 4) * 4 for size in self.sizes())]


class Inputs(NamedTuple):
    tokens: Tensor
    positions: Tensor  # for the rotations
    batches: list[Batch]  # for each cache group
    image_batches: list[Batch]  # likewise, or none
    segments: Tensor | None


Piece = tuple[int, int, int]
"""A span of a chunk: the position of its first row, its rows, and its lookahead."""


def pack(chunks: list[Chunk], layout: CacheLayout, padded_rows: int = 0) -> tuple[Tensor, Shape]:
    """Rows follow the order of `chunks`, in which those of one token come first.

    Only a decode step can be padded, and each of its rows then has a span of its own.
    """
    tokens, positions, segments = _pack_rows(chunks)
    blocks = array("i")
    pieces = [_pieces(chunk.start, chunk.start + chunk.tokens, 1 if padded_rows else PAGE) for chunk in chunks]
    has_images = any(_image_runs(chunk) for chunk in chunks if chunk.sequence.bidirectional)
    image_pieces = [list(_image_pieces(chunk)) for chunk in chunks] if has_images else []
    groups = range(len(chunks[0].sequence.table.groups))
    places = [_pack_tables(chunks, group, layout, blocks) for group in groups]
    spans = [_pack_spans(each, place, layout) for each in (pieces, image_pieces) for place in places]
    lookahead = array("i", [ahead for each in image_pieces for _, _, ahead in each])
    if padded_rows:
        shape = Shape.padded(padded_rows, len(groups), bool(segments))
    else:
        counts = sum(map(len, pieces)), sum(chunk.tokens == 1 for chunk in chunks), len(groups)
        shape = Shape(len(tokens), *counts, len(chunks) if segments else 0, len(lookahead))
    packed = array("i")
    for offset, part in zip(shape.offsets(), (tokens, positions, segments, lookahead, *spans, blocks), strict=True):
        packed.extend([0] * (offset - len(packed)))
        packed.extend(part)
    return torch.frombuffer(packed, dtype=torch.int32).clone(), shape


def unpack(packed: Tensor, shape: Shape, on_host: Tensor | None = None) -> Inputs:
    *starts, end = shape.offsets()
    parts = [slice(start, start + size) for start, size in zip(starts, shape.sizes(), strict=True)]
    tokens, positions, segments, lookahead, *spans = parts

    def batch(part: slice, lookahead: Tensor | None = None) -> Batch:
        host_spans = None if on_host is None else on_host[part].view(-1, _SPAN_FIELDS)
        return Batch(packed[part].view(-1, _SPAN_FIELDS), packed[end:], shape.decodes, host_spans, lookahead)

    return Inputs(
        packed[tokens],
        packed[positions],
        [batch(part) for part in spans[: shape.groups]],
        [batch(part, packed[lookahead]) for part in spans[shape.groups :] if shape.image_spans],
        packed[segments].view(-1, _SEGMENT_FIELDS) if shape.segments else None,
    )


def _pack_rows(chunks: list[Chunk]) -> tuple[array[int], array[int], array[int]]:
    tokens, positions, segments = array("i"), array("i"), array("i")
    for sequence, start, count, draft in chunks:
        if (state := sequence.table.state) and state.target:
            source = state.source.blocks[0] if state.source else -1
            segments.extend(Segment(len(tokens), count, source, state.target.blocks[0]))
        # A step that runs ahead has its token only on the device.
        tokens.extend(sequence.tokens[start : start + count] or [0])
        tokens.extend(draft)
        positions.extend(sequence.positions(start, start + count))
    return tokens, positions, segments


def _pack_tables(
    chunks: list[Chunk], group: int, layout: CacheLayout, blocks: array[int]
) -> list[tuple[int, int, int]]:
    """Adds to `blocks`. For each chunk: where its history is, where page 0's raw blocks would be, and its sinks."""
    places, per_page = [], PAGE // layout.raw_tokens
    for chunk in chunks:
        table = chunk.sequence.table.groups[group]
        places.append((len(blocks), len(blocks) + len(table.history) - table.raw_page * per_page, table.sinks))
        blocks.extend(table.history)
        blocks.extend(table.raw)
    return places


def _pack_spans(pieces: list[list[Piece]], places: list[tuple[int, int, int]], layout: CacheLayout) -> array[int]:
    spans, row, per_page = array("i"), 0, PAGE // layout.raw_tokens
    for own, (history, raw, sinks) in zip(pieces, places, strict=False):
        for first, rows, lookahead in own:
            position = first + lookahead
            spans.extend(Span(row, rows, position, history, raw + position // PAGE * per_page, sinks))
            row += rows
    return spans


def _pieces(start: int, end: int, most: int) -> list[Piece]:
    """Cut at each multiple of `most`."""
    pieces = []
    while start < end:
        pieces.append((start, rows := min(end - start, most - start % most), 0))
        start += rows
    return pieces


def _image_runs(chunk: Chunk) -> list[range]:
    """Those of its rows that see later ones, each run with its last."""
    end = chunk.start + chunk.tokens
    runs = (range(max(run.start, chunk.start), min(run.stop, end)) for run in chunk.sequence.bidirectional)
    return [run for run in runs if len(run) > 1]


def _image_pieces(chunk: Chunk) -> Iterator[Piece]:
    position = chunk.start
    for run in _image_runs(chunk):
        yield from _pieces(position, run.start, PAGE)
        yield from ((each, 1, run[-1] - each) for each in run)
        position = run.stop
    yield from _pieces(position, chunk.start + chunk.tokens, PAGE)
