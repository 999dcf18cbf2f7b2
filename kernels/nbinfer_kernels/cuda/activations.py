"""The gated activations. They share one kernel, which is compiled with each one's function."""

from __future__ import annotations

import triton
import triton.language as tl
from torch import Tensor

from nbinfer_kernels.cuda.checks import require
from nbinfer_kernels.cuda.codes import clamp

_COLUMNS = 1024


@triton.jit
def _silu(gate, up):
    return gate / (1 + tl.exp(-gate)) * up


@triton.jit
def _gelu_tanh(gate, up):
    """(1 + tanh(z)) / 2 is sigmoid(2 z), and 2 z is 2 sqrt(2 / pi) (gate + 0.044715 gate^3)."""
    return gate / (1 + tl.exp(-gate * (1.59576912 + 0.0713548163 * gate * gate))) * up


@triton.jit
def _sigmoid(gate, up):
    return up / (1 + tl.exp(-gate))


@triton.jit
def _clamped_swiglu(gate, up):
    gate = tl.where(gate > 7, 7.0, gate)  # unlike tl.minimum, this keeps NaN
    return gate / (1 + tl.exp(-1.702 * gate)) * (clamp(up, 7.0) + 1)


GATE_FUNCTIONS = {
    "silu_mul": _silu,
    "gelu_tanh_mul": _gelu_tanh,
    "sigmoid_mul": _sigmoid,
    "clamped_swiglu": _clamped_swiglu,
}


@triton.jit
def _activation_kernel(gate_up, out, WIDTH: tl.constexpr, COLUMNS: tl.constexpr, FUNCTION: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    inside = column < WIDTH
    at = gate_up + row * (2 * WIDTH) + column
    gate = tl.load(at, inside, 0.0).to(tl.float32)
    up = tl.load(at + WIDTH, inside, 0.0).to(tl.float32)
    tl.store(out + row * WIDTH + column, FUNCTION(gate, up), inside)


def activate(name: str, gate_up: Tensor) -> Tensor:
    rows, width = len(gate_up), gate_up.shape[-1] // 2
    require("gate_up", gate_up, (rows, 2 * width), gate_up.dtype)
    out = gate_up.new_empty(rows, width)
    grid = rows, triton.cdiv(width, _COLUMNS)
    _activation_kernel[grid](gate_up, out, width, _COLUMNS, GATE_FUNCTIONS[name], enable_fp_fusion=True)
    return out
