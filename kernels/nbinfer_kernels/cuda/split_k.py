"""What the matmul kernels share: tiles of the result, and sums cut along the inputs (split-K).

A few rows make too few tiles to fill a card, so the inputs are split among programs. Their float32 partial sums are
added by a second kernel, in order: atomic additions would change the result from run to run.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from nbinfer_kernels.cuda.card import Card

_MOST_SPLITS = 16
_FEWEST_STEPS = 2  # in a split
_ROWS_SPLIT_AT_ONCE = 256  # bounds the memory of partial sums
_SUMMED_COLUMNS = 512

Launch = Callable[[tuple[int, int, int], Tensor, Tensor, int], None]
"""Runs a kernel, given its grid (row tiles, output tiles, splits), `x`, the result, and the steps in each split."""


@dataclass(frozen=True)
class Tile:
    """One program's share of the result, and how it is compiled."""

    rows: int
    outputs: int
    warps: int
    stages: int


def multiply(
    x: Tensor, outputs: int, steps: int, tile: Tile, card: Card, deterministic: bool, launch: Launch
) -> Tensor:
    """Run a matmul kernel whose loop over the inputs has so many `steps`."""
    out = x.new_empty(len(x), outputs)
    if not len(x):
        return out
    row_tiles, output_tiles = triton.cdiv(len(x), tile.rows), triton.cdiv(outputs, tile.outputs)
    wanted = card.splits_to_fill(output_tiles if deterministic else output_tiles * row_tiles)
    split_steps = max(triton.cdiv(steps, min(wanted, _MOST_SPLITS)), _FEWEST_STEPS)
    splits = triton.cdiv(steps, split_steps)
    if splits == 1:
        launch((row_tiles, output_tiles, 1), x, out, steps)
        return out
    for first in range(0, len(x), _ROWS_SPLIT_AT_ONCE):
        rows = min(len(x) - first, _ROWS_SPLIT_AT_ONCE)
        partial = x.new_empty(splits, rows, outputs, dtype=torch.float32)
        launch((triton.cdiv(rows, tile.rows), output_tiles, splits), x[first : first + rows], partial, split_steps)
        size = rows * outputs
        _sum_splits_kernel[(triton.cdiv(size, _SUMMED_COLUMNS),)](
            partial, out[first:], size, splits, _SUMMED_COLUMNS, enable_fp_fusion=True
        )
    return out


@triton.jit
def store_tile(out, bias, total, row, output, rows, outputs):
    """Store `total`, `[output, row]`, in this program's split of `out`, `[splits, rows, outputs]`."""
    split = tl.program_id(2)
    total += tl.load(bias + output, output < tl.where(split == 0, outputs, 0), 0.0)[:, None]
    at = (split * rows + row).to(tl.int64)[None, :] * outputs + output[:, None]
    tl.store(out + at, total, (row < rows)[None, :] & (output < outputs)[:, None])


@triton.jit(do_not_specialize=["size", "splits"])
def _sum_splits_kernel(partial, out, size, splits, COLUMNS: tl.constexpr):
    at = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    total = tl.load(partial + at, at < size, 0.0)
    for split in range(1, splits):
        total += tl.load(partial + split * size + at, at < size, 0.0)
    tl.store(out + at, total, at < size)
