"""Experts. The GPU sorts results by expert, and grids depend only on the number of rows, so graphs can hold it."""

from __future__ import annotations

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from nbinfer_kernels.cuda import tiles
from nbinfer_kernels.cuda.checks import require
from nbinfer_kernels.cuda.device import DeviceProperties
from nbinfer_kernels.cuda.matmul import Matmul, Routes
from nbinfer_kernels.weights import BlockWeight, Weight

_AT_ONCE = tl.constexpr(1024)  # choices, tiles or columns


class TritonGrouped:
    def __init__(
        self,
        weights: Sequence[Weight],
        columns: Tensor | None,
        gpu: DeviceProperties,
        dtype: torch.dtype,
        deterministic: bool,
        spare: bool = False,
    ) -> None:
        self._matmul = Matmul(weights, gpu, dtype)
        self._experts, self._dtype = len(weights), dtype
        weight = self._matmul.weight
        self._columns = None if columns is None else columns.contiguous()
        if self._columns is not None:
            require("columns", self._columns, (self._experts, weight.inputs), torch.int32)
        tensor_cores = self._matmul.tensor_cores
        usual = tiles.for_any_rows(tiles.tile_table(tensor_cores, deterministic), tensor_cores)
        self._tiles = tiles.spare(tensor_cores) if spare else usual
        if isinstance(weights[0], BlockWeight):
            self._tiles = tiles.for_blocks(self._tiles)
        if deterministic:
            self._matmul.fix_segments(self._tiles)

    def __call__(self, x: Tensor, choice: Tensor) -> Tensor:
        weight, results = self._matmul.weight, choice.numel()
        require("choice", choice, (len(choice), choice.shape[-1]), torch.int32)
        rows = len(choice) if len(x) == len(choice) else results
        require("x", x, (rows, weight.inputs if self._columns is None else x.shape[-1]), self._dtype)
        if not results:
            return x.new_empty(0, weight.outputs)
        if self._columns is not None:
            gathered = x.new_empty(results, weight.inputs)
            _gather_kernel[results, triton.cdiv(weight.inputs, _AT_ONCE.value)](
                x,
                self._columns,
                choice,
                gathered,
                results // rows,
                self._experts,
                x.shape[1],
                weight.inputs,
                enable_fp_fusion=True,
            )
            x = gathered
        # An expert with more rows than a tile is read again, so there is room for half as many again as the mean.
        expected = min(triton.cdiv(3 * results, 2 * self._experts), len(choice))
        tile = tiles.choose(self._tiles, expected)
        assert tile
        return self.multiply(x, choice, tile)

    def multiply(self, x: Tensor, choice: Tensor, tile: tiles.Tile) -> Tensor:
        results = choice.numel()
        most_tiles = (results + min(results, self._experts) * (tile.rows - 1)) // tile.rows
        routes = Routes(choice.new_empty(most_tiles, 3), choice.new_empty(results))
        bins = max(triton.next_power_of_2(self._experts), 32)
        _route_kernel[(self._experts,)](choice, *routes, results, most_tiles, tile.rows, bins, enable_fp_fusion=True)
        out = x.new_empty(results, self._matmul.weight.outputs)
        self._matmul.multiply(x, out, tile, self._matmul.splits(tile, most_tiles), routes)
        return out


@triton.jit(do_not_specialize=["results", "most_tiles", "tile_rows"], do_not_specialize_on_alignment=["choice"])
def _route_kernel(choice, tiles, order, results, most_tiles, tile_rows, BINS: tl.constexpr):
    """Each program lists the results and the tiles of one expert. A choice that names no expert is left out."""
    expert, experts = tl.program_id(0), tl.num_programs(0)
    counts = tl.full((BINS,), 0, tl.int32)
    for first in range(0, results, _AT_ONCE):
        result = first + tl.arange(0, _AT_ONCE)
        chosen = tl.load(choice + result, result < results, -1)
        counts += tl.histogram(chosen, BINS, mask=(chosen >= 0) & (chosen < experts))
    each = tl.arange(0, BINS)
    count = tl.sum(tl.where(each == expert, counts, 0))
    start = tl.sum(tl.where(each < expert, counts, 0))
    first_tile = tl.sum(tl.where(each < expert, (counts + tile_rows - 1) // tile_rows, 0))

    # The last expert also takes the unused tiles, whose counts come out as zero or less.
    own_tiles = tl.where(expert == experts - 1, most_tiles - first_tile, (count + tile_rows - 1) // tile_rows)
    for first in range(0, own_tiles, _AT_ONCE):
        tile = first + tl.arange(0, _AT_ONCE)
        entry = tiles + 3 * (first_tile + tile)
        tl.store(entry, expert, tile < own_tiles)
        tl.store(entry + 1, start + tile * tile_rows, tile < own_tiles)
        tl.store(entry + 2, count - tile * tile_rows, tile < own_tiles)

    for first in range(0, tl.where(count > 0, results, 0), _AT_ONCE):
        result = first + tl.arange(0, _AT_ONCE)
        own = (tl.load(choice + result, result < results, -1) == expert).to(tl.int32)
        tl.store(order + start + tl.cumsum(own, 0) - 1, result, own != 0)
        start += tl.sum(own)


@triton.jit(do_not_specialize=["repeats", "experts"], do_not_specialize_on_alignment=["choice"])
def _gather_kernel(x, columns, choice, out, repeats, experts, width, inputs):
    result = tl.program_id(0).to(tl.int64)
    expert = tl.load(choice + result)
    at = tl.program_id(1) * _AT_ONCE + tl.arange(0, _AT_ONCE)
    column = tl.load(columns + expert * inputs + at, at < tl.where((expert >= 0) & (expert < experts), inputs, 0), -1)
    values = tl.load(x + result // repeats * width + column, (column >= 0) & (column < width), 0.0)
    tl.store(out + result * inputs + at, values, at < inputs)
