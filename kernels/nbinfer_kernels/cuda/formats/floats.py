"""Float weights, which are read in place."""

from __future__ import annotations

import torch
import triton
import triton.language as tl

from nbinfer_kernels.cuda.checks import require
from nbinfer_kernels.cuda.formats.packed import Packed
from nbinfer_kernels.weights import FloatWeight


def pack(weight: FloatWeight, dtype: torch.dtype, tensor_cores: bool) -> Packed:
    outputs, inputs = weight.shape
    require("weight", weight.values, weight.shape, weight.values.dtype if dtype == torch.float32 else dtype)
    step = 64 if tensor_cores else 32  # without them, more would spill registers
    return Packed(_read, (weight.values,), (step,), outputs, inputs, lanes=outputs, step=step, slab=step)


@triton.jit
def _read(step, first, end, inputs, LANES: tl.constexpr, DTYPE: tl.constexpr, FORM: tl.constexpr, values):
    STEP: tl.constexpr = FORM[0]
    lane = first + tl.arange(0, LANES)[:, None]
    column = step * STEP + tl.arange(0, STEP)[None, :]
    return (tl.load(values + lane.to(tl.int64) * inputs + column, (lane < end) & (column < inputs), 0.0),)
