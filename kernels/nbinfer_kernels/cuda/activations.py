"""The gated activations. They share one kernel, which is compiled with each one's function of the gate."""

from __future__ import annotations

import triton
import triton.language as tl
from torch import Tensor

from nbinfer_kernels.cuda.checks import require

_COLUMNS = 1024


@triton.jit
def _silu(gate):
    return gate / (1 + tl.exp(-gate))


GATE_FUNCTIONS = {"silu_mul": _silu}


@triton.jit
def _activation_kernel(gate_up, out, WIDTH: tl.constexpr, COLUMNS: tl.constexpr, FUNCTION: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    inside = column < WIDTH
    at = gate_up + row * (2 * WIDTH) + column
    gate = tl.load(at, inside, 0.0).to(tl.float32)
    up = tl.load(at + WIDTH, inside, 0.0).to(tl.float32)
    tl.store(out + row * WIDTH + column, FUNCTION(gate) * up, inside)


def activate(name: str, gate_up: Tensor) -> Tensor:
    rows, width = len(gate_up), gate_up.shape[-1] // 2
    require("gate_up", gate_up, (rows, 2 * width), gate_up.dtype)
    out = gate_up.new_empty(rows, width)
    grid = rows, triton.cdiv(width, _COLUMNS)
    _activation_kernel[grid](gate_up, out, width, _COLUMNS, GATE_FUNCTIONS[name], enable_fp_fusion=True)
    return out
