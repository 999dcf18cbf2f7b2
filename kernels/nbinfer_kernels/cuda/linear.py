"""A linear layer: our kernel for few rows, and cuBLAS where that is quicker."""

from __future__ import annotations

from collections.abc import Iterator

import torch
import triton
from torch import Tensor

from nbinfer_kernels.cuda import tiles
from nbinfer_kernels.cuda.checks import require
from nbinfer_kernels.cuda.device import DeviceProperties
from nbinfer_kernels.cuda.matmul import BAND, Matmul
from nbinfer_kernels.interface import Linear
from nbinfer_kernels.plain import block_rows
from nbinfer_kernels.plain import linear as plain_linear
from nbinfer_kernels.weights import BlockWeight, CodebookWeight, FloatWeight, Weight

_MOST_ROWS_WITHOUT_TENSOR_CORES = 8  # on a GPU whose tensor cores only cuBLAS can use


def linear(
    weight: Weight, gpu: DeviceProperties, dtype: torch.dtype, deterministic: bool, spare: bool = False
) -> Linear:
    if spare or not isinstance(weight, FloatWeight) or weight.values.dtype != dtype:
        return TritonLinear(weight, gpu, dtype, deterministic, spare)
    return plain_linear.linear(weight, dtype, block_rows(dtype) if deterministic else 0)


def tile_table(
    gpu: DeviceProperties, dtype: torch.dtype, deterministic: bool, look_ups: bool = False
) -> tiles.TileTable:
    tensor_cores = gpu.has_tensor_cores_for(dtype)
    usual = tiles.tile_table(tensor_cores, deterministic, look_ups)
    if tensor_cores or dtype == torch.float32:
        return usual
    # Batches need cuBLAS here, so a row that must come out as it would in a batch needs it too.
    return {most: tile for most, tile in usual.items() if most <= _MOST_ROWS_WITHOUT_TENSOR_CORES and not deterministic}


class TritonLinear:
    def __init__(
        self, weight: Weight, gpu: DeviceProperties, dtype: torch.dtype, deterministic: bool, spare: bool = False
    ) -> None:
        self._matmul = Matmul([weight], gpu, dtype)
        self._outputs, self._inputs = weight.shape
        self._dtype, self._bias, self._block = dtype, weight.bias, block_rows(dtype) if deterministic else 0
        look_ups = isinstance(weight, CodebookWeight)
        self._tiles = (
            tiles.spare(self._matmul.tensor_cores) if spare else tile_table(gpu, dtype, deterministic, look_ups)
        )
        if isinstance(weight, BlockWeight):
            self._tiles = tiles.for_blocks(self._tiles)
        if deterministic and self._tiles:
            self._matmul.fix_segments(self._tiles)

    def __call__(self, x: Tensor) -> Tensor:
        require("x", x, (len(x), self._inputs), self._dtype)
        return self.multiply(x, tiles.choose(self._tiles, len(x)))

    def multiply(self, x: Tensor, tile: tiles.Tile | None) -> Tensor:
        """Without a tile, the weights are written out as floats for cuBLAS, which many rows repay."""
        if len(x) and tile is None:
            return plain_linear.multiply(x, self._dequantized(x), self._outputs, self._bias, self._block)
        out = x.new_empty(len(x), self._outputs)
        if not (len(x) and tile):
            return out
        splits = self._matmul.splits(tile, triton.cdiv(len(x), tile.rows))
        at_once = BAND * tile.rows  # bounds the memory of partial sums
        if splits == 1 or len(x) <= at_once:
            self._matmul.multiply(x, out, tile, splits)
        else:
            for rows, results in zip(x.split(at_once), out.split(at_once), strict=True):
                self._matmul.multiply(rows, results, tile, splits)
        return out

    def _dequantized(self, x: Tensor) -> Iterator[Tensor]:
        buffer = x.new_empty(self._matmul.dequantized_together(plain_linear.GPU_SLICE), self._inputs)
        for first in range(0, self._outputs, len(buffer)):
            self._matmul.dequantize(first, dequantized := buffer[: self._outputs - first])
            yield dequantized
