"""Matmul with float weights: cuBLAS, unless sums must keep their order or the weights are narrower than the rows."""

from __future__ import annotations

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from nbinfer_kernels.cuda.card import Card
from nbinfer_kernels.cuda.checks import require
from nbinfer_kernels.cuda.split_k import Tile, multiply, store_tile
from nbinfer_kernels.weights import FloatWeight


class FloatLinear:
    def __init__(self, weight: FloatWeight, card: Card, dtype: torch.dtype, deterministic: bool) -> None:
        self._values = weight.values
        require("weight", weight.values, weight.shape, weight.values.dtype if dtype == torch.float32 else dtype)
        self._card, self._dtype, self._deterministic = card, dtype, deterministic
        self._use_cublas = not deterministic and weight.values.dtype == dtype
        self._cublas_bias = None if weight.bias is None else weight.bias.to(dtype)
        self._bias = torch.zeros(weight.shape[0], device=weight.values.device) if weight.bias is None else weight.bias
        require("bias", self._bias, (weight.shape[0],), torch.float32)
        if card.has_tensor_cores_for(dtype):
            self._tile, self._step = Tile(32, 64, warps=4, stages=4), 64
        else:
            self._tile, self._step = Tile(16, 64, warps=4, stages=1), 32

    def __call__(self, x: Tensor) -> Tensor:
        outputs, inputs = self._values.shape
        require("x", x, (len(x), inputs), self._dtype)
        if self._use_cublas:
            return F.linear(x, self._values, self._cublas_bias)
        steps = triton.cdiv(inputs, self._step)
        return multiply(x, outputs, steps, self._tile, self._card, self._deterministic, self._launch)

    def _launch(self, grid: tuple[int, int, int], x: Tensor, out: Tensor, split_steps: int) -> None:
        outputs, inputs = self._values.shape
        _float_matmul_kernel[grid](
            x,
            self._values,
            self._bias,
            out,
            len(x),
            inputs,
            outputs,
            split_steps,
            STEP=self._step,
            TILE_OUTPUTS=self._tile.outputs,
            TILE_ROWS=self._tile.rows,
            num_warps=self._tile.warps,
            num_stages=self._tile.stages,
            enable_fp_fusion=True,
        )


@triton.jit(do_not_specialize=["rows", "split_steps"])
def _float_matmul_kernel(
    x,
    weight,
    bias,
    out,
    rows,
    inputs,
    outputs,
    split_steps,
    STEP: tl.constexpr,
    TILE_OUTPUTS: tl.constexpr,
    TILE_ROWS: tl.constexpr,
):
    row = tl.program_id(0) * TILE_ROWS + tl.arange(0, TILE_ROWS)
    output = tl.program_id(1) * TILE_OUTPUTS + tl.arange(0, TILE_OUTPUTS)
    x_rows = x + row.to(tl.int64)[None, :] * inputs
    weight_rows = weight + output.to(tl.int64)[:, None] * inputs
    total = tl.full((TILE_OUTPUTS, TILE_ROWS), 0.0, tl.float32)

    first = tl.program_id(2) * split_steps
    for step in range(first, tl.minimum(first + split_steps, (inputs + STEP - 1) // STEP)):
        column = step * STEP + tl.arange(0, STEP)
        weights = tl.load(weight_rows + column[None, :], (output < outputs)[:, None] & (column < inputs)[None, :], 0.0)
        values = tl.load(x_rows + column[:, None], (column < inputs)[:, None] & (row < rows)[None, :], 0.0)
        total = tl.dot(weights.to(values.dtype), values, total, input_precision="ieee")
    store_tile(out, bias, total, row, output, rows, outputs)
