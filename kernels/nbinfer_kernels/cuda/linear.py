"""A linear layer: our kernel for few rows, and cuBLAS where that is quicker and the order of sums may vary."""

from __future__ import annotations

from functools import partial

import torch
import torch.nn.functional as F
import triton
from torch import Tensor

from nbinfer_kernels.cuda import tiles
from nbinfer_kernels.cuda.card import Card
from nbinfer_kernels.cuda.checks import require
from nbinfer_kernels.cuda.matmul import BAND, Matmul
from nbinfer_kernels.interface import Linear
from nbinfer_kernels.weights import CodebookWeight, FloatWeight, Weight

_WIDENED_AT_ONCE = 1 << 25  # weights; bounds the float copy that cuBLAS reads


def linear(weight: Weight, card: Card, dtype: torch.dtype, deterministic: bool) -> Linear:
    if deterministic or not isinstance(weight, FloatWeight) or weight.values.dtype != dtype:
        return TritonLinear(weight, card, dtype, deterministic)
    return partial(F.linear, weight=weight.values, bias=None if weight.bias is None else weight.bias.to(dtype))


class TritonLinear:
    def __init__(self, weight: Weight, card: Card, dtype: torch.dtype, deterministic: bool) -> None:
        self._matmul = Matmul([weight], card, dtype)
        self._outputs, self._inputs = weight.shape
        self._dtype, self._deterministic = dtype, deterministic
        self._ladder = tiles.ladder(self._matmul.tensor_cores, deterministic, isinstance(weight, CodebookWeight))
        self._cublas_bias = None if weight.bias is None else weight.bias.to(dtype)

    def __call__(self, x: Tensor) -> Tensor:
        require("x", x, (len(x), self._inputs), self._dtype)
        return self.multiply(x, tiles.choose(self._ladder, len(x)))

    def multiply(self, x: Tensor, tile: tiles.Tile | None) -> Tensor:
        """Without a tile, the weights are written out as floats for cuBLAS, which many rows repay."""
        out = x.new_empty(len(x), self._outputs)
        if not len(x):
            return out
        if tile is None:
            self._widen_for_cublas(x, out)
            return out
        splits = self._matmul.splits(tile, 1 if self._deterministic else triton.cdiv(len(x), tile.rows))
        at_once = BAND * tile.rows  # bounds the memory of partial sums
        if splits == 1 or len(x) <= at_once:
            self._matmul.multiply(x, out, tile, splits)
        else:
            for rows, results in zip(x.split(at_once), out.split(at_once), strict=True):
                self._matmul.multiply(rows, results, tile, splits)
        return out

    def _widen_for_cublas(self, x: Tensor, out: Tensor) -> None:
        buffer = x.new_empty(self._matmul.widened_together(_WIDENED_AT_ONCE), self._inputs)
        for first in range(0, self._outputs, len(buffer)):
            widened, part = buffer[: self._outputs - first], slice(first, first + len(buffer))
            self._matmul.widen(first, widened)
            if self._cublas_bias is None:
                torch.mm(x, widened.T, out=out[:, part])
            else:
                torch.addmm(self._cublas_bias[part], x, widened.T, out=out[:, part])
