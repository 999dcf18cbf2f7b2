"""A step's chunks as the integers that the model reads, packed so that they reach the device in one copy."""

from __future__ import annotations

from array import array
from typing import NamedTuple

import torch
from torch import Tensor

from nbinfer_engine.scheduling.scheduler import Chunk
from nbinfer_kernels.paging import PAGE, Batch, CacheLayout, Span

_SPAN_FIELDS = len(Span._fields)


class Shape(NamedTuple):
    rows: int
    spans: int
    decodes: int

    def offsets(self) -> tuple[int, int, int]:
        """Where the positions, spans and blocks start. Each part is 16-byte aligned, as Triton likes it."""
        rows, spans = (-(-count // 4) * 4 for count in (self.rows, self.spans * _SPAN_FIELDS))
        return rows, 2 * rows, 2 * rows + spans


class Inputs(NamedTuple):
    tokens: Tensor
    positions: Tensor  # for the rotations
    batch: Batch


def pack(chunks: list[Chunk], layout: CacheLayout, padded_rows: int = 0) -> tuple[Tensor, Shape]:
    """Rows follow the order of `chunks`, in which those of one token come first.

    Only a decode step can be padded, and each of its rows then has a span of its own.
    """
    tokens, positions, spans, blocks = array("i"), array("i"), array("i"), array("i")
    for sequence, start, count, draft in chunks:
        table = sequence.table
        history, raw = len(blocks), len(blocks) + len(table.history)
        blocks.extend(table.history)
        blocks.extend(table.raw)
        sinks = table.pages[0].blocks[-1] if table.pages else 0
        position, end = start, start + count
        while position < end:
            rows = 1 if padded_rows else min(end - position, PAGE - position % PAGE)
            own = raw + (position // PAGE - table.raw_page) * (PAGE // layout.raw_tokens)
            spans.extend(Span(len(tokens) + position - start, rows, position, history, own, sinks))
            position += rows
        tokens.extend(sequence.tokens[start:end] or [0])  # a step that runs ahead has its token only on the device
        tokens.extend(draft)
        # The patch brings the rotations of the prompt's own rows.
        shift = sequence.patch.shift if sequence.patch else 0
        positions.extend([max(0, at + shift) for at in range(start, end)] if shift else range(start, end))
    if padded_rows:
        shape = Shape(padded_rows, padded_rows, padded_rows)
    else:
        shape = Shape(len(tokens), len(spans) // _SPAN_FIELDS, sum(chunk.tokens == 1 for chunk in chunks))
    packed = tokens
    for offset, part in zip(shape.offsets(), (positions, spans, blocks), strict=True):
        packed.extend([0] * (offset - len(packed)))
        packed.extend(part)
    return torch.frombuffer(packed, dtype=torch.int32).clone(), shape


def unpack(packed: Tensor, shape: Shape, on_host: Tensor | None = None) -> Inputs:
    positions, spans, blocks = shape.offsets()
    where = slice(spans, spans + shape.spans * _SPAN_FIELDS)
    host_spans = None if on_host is None else on_host[where].view(-1, _SPAN_FIELDS)
    batch = Batch(packed[where].view(-1, _SPAN_FIELDS), packed[blocks:], shape.decodes, host_spans)
    return Inputs(packed[: shape.rows], packed[positions : positions + shape.rows], batch)
