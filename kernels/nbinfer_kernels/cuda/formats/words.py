"""4-bit, 8-bit and FP8 weights, in 16-bit words.

A slab has 32 inputs, and so lies within one group. A word holds one code from each slab of its step (4 slabs, or 2 at
8 bits), so unpacking moves nothing between threads. Words are stored `[panels, steps, 64 lanes, 32]`: a program reads
one run of memory. Each group has an int32 in `[panels, groups, 64 lanes]`, which one load fetches.
"""

from __future__ import annotations

import math

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from nbinfer_kernels.cuda.checks import require
from nbinfer_kernels.cuda.codes import centred, fp8_as_float16
from nbinfer_kernels.cuda.formats.packed import MOST_LANES, Packed
from nbinfer_kernels.weights import GROUP_MULTIPLE, Fp8Weight, QuantWeight, group_shape

_SLAB = tl.constexpr(GROUP_MULTIPLE)
_PANEL = tl.constexpr(64)


def pack_integers(weight: QuantWeight, dtype: torch.dtype) -> Packed:
    """A weight is `(code - middle) * scale + offset`. In float32, the kernel works the offset out from the zero."""
    scales, second = weight.scales, weight.zeros
    require("scales", scales.contiguous(), group_shape(weight), torch.float16)
    require("zeros", second.contiguous(), scales.shape, torch.float16)
    if dtype != torch.float32:
        arithmetic = dtype if weight.bits == 4 else torch.float16
        second = ((2 ** (weight.bits - 1) - second.float()) * scales.float()).to(arithmetic)
        scales = scales.to(arithmetic)
    pairs = torch.stack([scales, second], dim=-1).contiguous().view(torch.int32).squeeze(-1)
    return _pack(weight.codes, pairs, weight.bits, weight.group_size, fp8=False)


def pack_fp8(weight: Fp8Weight) -> Packed:
    require("values", weight.values, weight.shape, torch.float8_e4m3fn)
    require("scales", weight.scales.contiguous(), group_shape(weight), torch.float32)
    codes = weight.values.view(torch.uint8)
    # The kernel would read the code for NaN as 480, so the scales carry it.
    scales = (weight.scales * 256).masked_fill_((codes & 0x7F).amax(dim=1, keepdim=True) == 0x7F, torch.nan)
    return _pack(codes, scales.view(torch.int32), 8, weight.group_size, fp8=True)


def _pack(codes: Tensor, groups: Tensor, bits: int, group_size: int, fp8: bool) -> Packed:
    outputs, inputs = codes.shape
    slabs, extra_lanes = 16 // bits, -outputs % MOST_LANES
    step = slabs * GROUP_MULTIPLE
    steps = triton.cdiv(inputs, step)

    codes = F.pad(codes, (0, steps * step - inputs, 0, extra_lanes))
    codes = codes.reshape(-1, _PANEL.value, steps, slabs, GROUP_MULTIPLE).permute(0, 2, 1, 4, 3)
    packed = codes if bits == 8 else codes[..., 0::2] | (codes[..., 1::2] << 4)
    words = packed.contiguous().view(torch.int16).squeeze(-1)

    # One scale for a whole output is the same program whatever the inputs.
    group_slabs = 0 if group_size >= inputs else group_size // GROUP_MULTIPLE
    extra_groups = triton.cdiv(steps * step, group_size) - groups.shape[1] if group_slabs else 0
    groups = F.pad(groups, (0, extra_groups, 0, extra_lanes)).unflatten(0, (-1, _PANEL.value)).transpose(1, 2)
    form = (bits, int(fp8), group_slabs, math.gcd(group_slabs, slabs))
    return Packed(
        _read, (words, groups.contiguous()), form, outputs, inputs, outputs + extra_lanes, step, GROUP_MULTIPLE
    )


@triton.jit
def _read(step, first, end, inputs, LANES: tl.constexpr, DTYPE: tl.constexpr, FORM: tl.constexpr, words, groups):
    BITS: tl.constexpr = FORM[0]
    FP8: tl.constexpr = FORM[1]
    GROUP_SLABS: tl.constexpr = FORM[2]  # 0 if there is only one group
    SHARING_SLABS: tl.constexpr = FORM[3]  # so many neighbours in a step are always in one group
    SLABS: tl.constexpr = 16 // BITS
    steps = (inputs + SLABS * _SLAB - 1) // (SLABS * _SLAB)
    lane = first + tl.arange(0, LANES)
    panel = (lane // _PANEL).to(tl.int64)
    lines = words + (panel * steps * _PANEL + lane % _PANEL) * _SLAB
    packed = tl.load(lines[:, None] + tl.arange(0, _SLAB)[None, :] + step * (_PANEL * _SLAB))
    slabs = ()
    for index in tl.static_range(SLABS):
        if index % SHARING_SLABS == 0:
            if GROUP_SLABS == 0:
                group = tl.load(groups + lane)
            else:
                own = groups + panel * ((steps * SLABS + GROUP_SLABS - 1) // GROUP_SLABS) * _PANEL + lane % _PANEL
                group = tl.load(own + (step * SLABS + index) // GROUP_SLABS * _PANEL)
        if FP8:
            slab = _dequantize_fp8(packed, group[:, None], index, DTYPE)
        else:
            slab = _dequantize_integers(packed, group[:, None], index, BITS, DTYPE)
        slabs += (slab,)  # type: ignore[assignment]
    return slabs


@triton.jit
def _dequantize_integers(packed, pair, INDEX: tl.constexpr, BITS: tl.constexpr, DTYPE: tl.constexpr):
    # bfloat16 has too few digits for 8-bit codes.
    ARITHMETIC: tl.constexpr = tl.bfloat16 if DTYPE.is_bf16() and BITS == 4 else tl.float16
    codes = centred(packed, INDEX * BITS, BITS, ARITHMETIC)
    scale = pair.to(tl.int16).to(ARITHMETIC, bitcast=True)
    second = (pair >> 16).to(tl.int16).to(ARITHMETIC, bitcast=True)
    if DTYPE.is_fp32():
        return (codes.to(tl.float32) + (2 ** (BITS - 1) - second.to(tl.float32))) * scale
    else:
        return codes * scale + second


@triton.jit
def _dequantize_fp8(packed, scale, INDEX: tl.constexpr, DTYPE: tl.constexpr):
    ARITHMETIC: tl.constexpr = tl.float16 if DTYPE.is_fp16() else tl.float32
    return fp8_as_float16(packed, INDEX).to(ARITHMETIC) * scale.to(tl.float32, bitcast=True).to(ARITHMETIC)
