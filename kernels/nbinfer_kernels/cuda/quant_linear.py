"""Matmul with 4-bit and 8-bit weights, which are widened in registers.

The inputs are cut into *slabs* of 32, so that a slab lies within one group. A 16-bit word holds one code from each of
4 slabs (2 at 8 bits), which together make a *step* of the kernel's loop; unpacking thus moves nothing between threads.
Words are stored `[steps, outputs, 32]`, so a tile's share of a step is contiguous. Outputs and inputs are padded.
"""

from __future__ import annotations

import math

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from nbinfer_kernels.cuda.card import Card
from nbinfer_kernels.cuda.checks import require
from nbinfer_kernels.cuda.codes import as_float16
from nbinfer_kernels.cuda.split_k import Tile, multiply, store_tile
from nbinfer_kernels.weights import GROUP_MULTIPLE, QuantWeight

_SLAB = tl.constexpr(GROUP_MULTIPLE)
_TILE_OUTPUTS = 64
_WIDENED_AT_ONCE = 1 << 25  # weights; bounds the float copy that cuBLAS reads

_ONE_ROW = Tile(1, _TILE_OUTPUTS, warps=4, stages=1)
_PLAIN_CORES = Tile(16, _TILE_OUTPUTS, warps=4, stages=1)
_FEW_ROWS = Tile(16, _TILE_OUTPUTS, warps=4, stages=4)
_ANY_ROWS = Tile(32, _TILE_OUTPUTS, warps=4, stages=3)
_MANY_ROWS = Tile(64, _TILE_OUTPUTS, warps=4, stages=3)


class QuantLinear:
    def __init__(self, weight: QuantWeight, card: Card, dtype: torch.dtype, deterministic: bool) -> None:
        self._outputs, self._inputs = weight.shape
        if weight.bits not in (4, 8) or self._inputs % GROUP_MULTIPLE or weight.group_size % GROUP_MULTIPLE:
            raise ValueError(
                f"weights must have 4 or 8 bits, and inputs and groups in multiples of {GROUP_MULTIPLE}, "
                f"not {weight.bits} bits and {self._inputs} inputs in groups of {weight.group_size}"
            )
        self._card, self._dtype, self._deterministic = card, dtype, deterministic
        self._words, self._groups = _pack(weight)
        self._bias = torch.zeros(self._outputs, device=weight.codes.device) if weight.bias is None else weight.bias
        require("bias", self._bias, (self._outputs,), torch.float32)
        self._cublas_bias = None if weight.bias is None else weight.bias.to(dtype)
        self._format = {
            "BITS": weight.bits,
            "GROUP_SLABS": weight.group_size // GROUP_MULTIPLE,
            "SHARING_SLABS": math.gcd(weight.group_size // GROUP_MULTIPLE, 16 // weight.bits),
            "TILE_OUTPUTS": _TILE_OUTPUTS,
        }

    def __call__(self, x: Tensor) -> Tensor:
        require("x", x, (len(x), self._inputs), self._dtype)
        tile = self._choose_tile(len(x))
        return self._widen_for_cublas(x) if tile is None else self._multiply_packed(x, tile)

    def _choose_tile(self, rows: int) -> Tile | None:
        """None where the rows repay writing the weights out as floats."""
        tensor_cores = self._card.has_tensor_cores_for(self._dtype)
        if self._deterministic:  # one tile, since the compiler may order another's sums differently
            return _ANY_ROWS if tensor_cores else _PLAIN_CORES
        if not tensor_cores:
            return _ONE_ROW if rows <= 4 else _PLAIN_CORES if rows <= 32 else None
        return _FEW_ROWS if rows <= 16 else _MANY_ROWS if rows <= 256 else None

    def _multiply_packed(self, x: Tensor, tile: Tile) -> Tensor:
        steps, padded_outputs, _ = self._words.shape

        def launch(grid: tuple[int, int, int], x: Tensor, out: Tensor, split_steps: int) -> None:
            _quant_matmul_kernel[grid](
                x,
                self._words,
                self._groups,
                self._bias,
                out,
                len(x),
                self._inputs,
                self._outputs,
                padded_outputs,
                steps,
                split_steps,
                **self._format,
                TILE_ROWS=tile.rows,
                num_warps=tile.warps,
                num_stages=tile.stages,
                enable_fp_fusion=True,
            )

        return multiply(x, self._outputs, steps, tile, self._card, self._deterministic, launch)

    def _widen_for_cublas(self, x: Tensor) -> Tensor:
        steps, padded_outputs, _ = self._words.shape
        at_once = min(max(_WIDENED_AT_ONCE // self._inputs // _TILE_OUTPUTS, 1) * _TILE_OUTPUTS, padded_outputs)
        widened = x.new_empty(at_once, self._inputs)
        out = x.new_empty(len(x), self._outputs)
        for first in range(0, self._outputs, at_once):
            count = min(at_once, self._outputs - first)
            _widen_kernel[steps, triton.cdiv(count, _TILE_OUTPUTS)](
                self._words,
                self._groups,
                widened,
                first,
                self._inputs,
                padded_outputs,
                **self._format,
                enable_fp_fusion=True,
            )
            part = slice(first, first + count)
            if self._cublas_bias is None:
                torch.mm(x, widened[:count].T, out=out[:, part])
            else:
                torch.addmm(self._cublas_bias[part], x, widened[:count].T, out=out[:, part])
        return out


def _pack(weight: QuantWeight) -> tuple[Tensor, Tensor]:
    """The words, and `[groups, outputs]` int32 that each hold a scale and a zero, so that one load fetches both."""
    outputs, inputs = weight.shape
    slabs = 16 // weight.bits
    steps = triton.cdiv(inputs, slabs * GROUP_MULTIPLE)
    padded_inputs, extra_outputs = steps * slabs * GROUP_MULTIPLE, -outputs % _TILE_OUTPUTS

    codes = F.pad(weight.codes, (0, padded_inputs - inputs, 0, extra_outputs))
    codes = codes.reshape(-1, steps, slabs, GROUP_MULTIPLE).permute(1, 0, 3, 2)
    packed = codes if weight.bits == 8 else codes[..., 0::2] | (codes[..., 1::2] << 4)
    words = packed.contiguous().view(torch.int16).squeeze(-1)

    pairs = torch.stack([weight.scales.T, weight.zeros.T], dim=-1).contiguous()
    require("scales and zeros", pairs, (triton.cdiv(inputs, weight.group_size), outputs, 2), torch.float16)
    extra_groups = triton.cdiv(padded_inputs, weight.group_size) - len(pairs)
    return words, F.pad(pairs.view(torch.int32).squeeze(-1), (0, extra_outputs, 0, extra_groups))


@triton.jit
def _load_words(words, step, output, padded_outputs):
    line = words + tl.cast(step, tl.int64) * padded_outputs * _SLAB
    return tl.load(line + output[:, None] * _SLAB + tl.arange(0, _SLAB)[None, :])


@triton.jit
def _widen(packed, pair, SLAB_INDEX: tl.constexpr, BITS: tl.constexpr, DTYPE: tl.constexpr):
    """One slab of weights, `[outputs, 32]`."""
    codes = as_float16(packed, SLAB_INDEX * BITS, BITS)
    scale = pair.to(tl.int16).to(tl.float16, bitcast=True)
    zero = (pair >> 16).to(tl.int16).to(tl.float16, bitcast=True)
    if DTYPE.is_fp32():
        codes = codes.to(tl.float32)
    return ((codes - zero[:, None]) * scale[:, None]).to(DTYPE)


@triton.jit(do_not_specialize=["rows", "steps", "split_steps"])
def _quant_matmul_kernel(
    x,
    words,
    groups,
    bias,
    out,
    rows,
    inputs,
    outputs,
    padded_outputs,
    steps,
    split_steps,
    BITS: tl.constexpr,
    GROUP_SLABS: tl.constexpr,
    SHARING_SLABS: tl.constexpr,  # so many neighbours in a step are always in one group
    TILE_OUTPUTS: tl.constexpr,
    TILE_ROWS: tl.constexpr,
):
    """Computes the transposed result: as the left operand, a weight is widened by one warp and stays in registers."""
    SLABS: tl.constexpr = 16 // BITS
    row = tl.program_id(0) * TILE_ROWS + tl.arange(0, TILE_ROWS)
    output = tl.program_id(1) * TILE_OUTPUTS + tl.arange(0, TILE_OUTPUTS)
    x_rows = x + row.to(tl.int64) * inputs
    # A lone row skips tl.dot: each lane of a slab keeps its own sum until the end.
    total = tl.full((TILE_OUTPUTS, _SLAB if TILE_ROWS == 1 else TILE_ROWS), 0.0, tl.float32)

    first = tl.program_id(2) * split_steps
    for step in range(first, tl.minimum(first + split_steps, steps)):
        packed = _load_words(words, step, output, padded_outputs)
        for index in tl.static_range(SLABS):
            slab = step * SLABS + index
            if index % SHARING_SLABS == 0:
                pair = tl.load(groups + slab // GROUP_SLABS * padded_outputs + output)
            weights = _widen(packed, pair, index, BITS, x.dtype.element_ty)
            column = slab * _SLAB + tl.arange(0, _SLAB)
            if TILE_ROWS == 1:
                values = tl.load(x_rows[:, None] + column[None, :], (column < inputs)[None, :], 0.0)
                total += weights.to(tl.float32) * values.to(tl.float32)
            else:
                inside = (column < inputs)[:, None] & (row < rows)[None, :]
                values = tl.load(x_rows[None, :] + column[:, None], inside, 0.0)
                total = tl.dot(weights, values, total, input_precision="ieee")
    if TILE_ROWS == 1:
        total = tl.sum(total, 1)[:, None]
    store_tile(out, bias, total, row, output, rows, outputs)


@triton.jit
def _widen_kernel(
    words,
    groups,
    widened,
    first_output,
    inputs,
    padded_outputs,
    BITS: tl.constexpr,
    GROUP_SLABS: tl.constexpr,
    SHARING_SLABS: tl.constexpr,
    TILE_OUTPUTS: tl.constexpr,
):
    SLABS: tl.constexpr = 16 // BITS
    step = tl.program_id(0)
    line = tl.program_id(1) * TILE_OUTPUTS + tl.arange(0, TILE_OUTPUTS)
    packed = _load_words(words, step, first_output + line, padded_outputs)
    for index in tl.static_range(SLABS):
        slab = step * SLABS + index
        if index % SHARING_SLABS == 0:
            pair = tl.load(groups + slab // GROUP_SLABS * padded_outputs + first_output + line)
        column = slab * _SLAB + tl.arange(0, _SLAB)[None, :]
        weights = _widen(packed, pair, index, BITS, widened.dtype.element_ty)
        tl.store(widened + line[:, None] * inputs + column, weights, column < inputs)
