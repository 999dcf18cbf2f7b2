"""The layers that carry a state from token to token. A program takes some columns through one segment's tokens.

Products are fused only where written so. Otherwise a loop's first turn could round differently from its later ones, and
a result would depend on where its segment starts.
"""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

from nbinfer_kernels.cuda.checks import require, require_recurrent, require_rows
from nbinfer_kernels.interface import UNIT_EPS, DeltaParams
from nbinfer_kernels.paging import Segment

_SEGMENT_FIELDS = tl.constexpr(len(Segment._fields))
_UNIT_EPS = tl.constexpr(UNIT_EPS)
_CONV_TOKENS, _CONV_COLUMNS = 8, 128
_STRIP_FLOATS = 1024  # of a state, in one warp's registers, so that no sum has to cross warps


@triton.jit
def _own_segment(segments):
    at = segments + tl.program_id(0) * _SEGMENT_FIELDS
    return tl.load(at).to(tl.int64), tl.load(at + 1), tl.load(at + 2).to(tl.int64), tl.load(at + 3).to(tl.int64)


@triton.jit
def _sigmoid(x):
    decay = tl.exp(-tl.abs(x))
    return tl.where(x < 0, decay, 1.0) / (1 + decay)


def causal_conv(x: Tensor, weight: Tensor, bias: Tensor | None, states: Tensor, segments: Tensor, silu: bool) -> Tensor:
    (rows, width), taps = x.shape, len(weight)
    require_rows("x", x, (rows, width), x.dtype)
    require("weight", weight, (taps, width), torch.float32)
    require("bias", bias, (width,), torch.float32)
    require_recurrent(states, (taps - 1) * width, segments)
    out = x.new_empty(rows, width)
    _conv_kernel[len(segments), triton.cdiv(width, _CONV_COLUMNS)](
        x,
        weight,
        bias,
        states,
        segments,
        out,
        x.stride(0),
        states.stride(0),
        WIDTH=width,
        KEPT=taps - 1,
        SILU=silu,
        TOKENS=max(_CONV_TOKENS, triton.next_power_of_2(taps - 1)),
        COLUMNS=_CONV_COLUMNS,
        enable_fp_fusion=False,
    )
    return out


@triton.jit(do_not_specialize=["segments"])
def _conv_kernel(
    x,
    weight,
    bias,
    states,
    segments,
    out,
    x_stride,
    slot_stride,
    WIDTH: tl.constexpr,
    KEPT: tl.constexpr,  # a state is so many of the latest rows
    SILU: tl.constexpr,
    TOKENS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    row, rows, source, target = _own_segment(segments)
    if rows == 0:
        return
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    inside, offset = column < WIDTH, tl.arange(0, TOKENS)[:, None]
    fresh, earlier = x + row * x_stride + column, states + source * slot_stride + KEPT * WIDTH + column
    for first in range(0, rows, TOKENS):
        token = first + offset
        real = inside & (token < rows)
        total = tl.full((TOKENS, COLUMNS), 0.0, tl.float32)
        for tap in tl.static_range(KEPT + 1):
            inputs = _conv_inputs(fresh, earlier, token + (tap - KEPT), real, source, x_stride, WIDTH)
            total = tl.fma(
                inputs, tl.broadcast_to(tl.load(weight + tap * WIDTH + column, inside, 0.0), total.shape), total
            )
        if bias is not None:
            total += tl.load(bias + column, inside, 0.0)
        if SILU:
            total *= _sigmoid(total)
        tl.store(out + (row + token) * WIDTH + column, total, real)
    kept = inside & (offset < KEPT)
    latest = _conv_inputs(fresh, earlier, rows - KEPT + offset, kept, source, x_stride, WIDTH)
    tl.debug_barrier()  # the target may be the source, which all threads must have read by then
    tl.store(states + target * slot_stride + offset * WIDTH + column, latest, kept)


@triton.jit
def _conv_inputs(fresh, earlier, token, wanted, source, x_stride, WIDTH: tl.constexpr):
    """Tokens below 0 come from the state."""
    from_step = tl.load(fresh + token.to(tl.int64) * x_stride, wanted & (token >= 0), 0.0).to(tl.float32)
    from_state = tl.load(earlier + token * WIDTH, wanted & (token < tl.where(source < 0, -(2**30), 0)), 0.0)
    return tl.where(token < 0, from_state, from_step)


def gated_delta_rule(qkv: Tensor, gates: Tensor, params: DeltaParams, states: Tensor, segments: Tensor) -> Tensor:
    rows, shape = len(qkv), params.shape
    shape.require_supported()
    require("qkv", qkv, (rows, shape.qkv_width), qkv.dtype)
    require_rows("gates", gates, (rows, shape.gates_width), qkv.dtype)
    require("a_log", params.a_log, (shape.value_heads,), torch.float32)
    require("dt_bias", params.dt_bias, (shape.value_heads,), torch.float32)
    require("norm", params.norm, (shape.value_size,), torch.float32)
    require_recurrent(states, shape.state_size, segments)
    padded_key, padded_value = triton.next_power_of_2(shape.key_size), triton.next_power_of_2(shape.value_size)
    columns = min(padded_value, max(1, _STRIP_FLOATS // padded_key))
    read, out = qkv.new_zeros(rows, shape.value_width, dtype=torch.float32), qkv.new_empty(rows, shape.value_width)
    _delta_kernel[len(segments), shape.value_heads, triton.cdiv(shape.value_size, columns)](
        qkv,
        gates,
        params.a_log,
        params.dt_bias,
        states,
        segments,
        read,
        gates.stride(0),
        states.stride(0),
        *shape,
        padded_key,
        columns,
        num_warps=1,
        enable_fp_fusion=False,
    )
    _gated_norm_kernel[rows, shape.value_heads](
        read, gates, params.norm, out, gates.stride(0), float(params.eps), shape.value_size, padded_value, num_warps=1
    )
    return out


@triton.jit(do_not_specialize=["segments"])
def _delta_kernel(
    qkv,
    gates,
    a_log,
    dt_bias,
    states,
    segments,
    read,
    gates_stride,
    slot_stride,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    KEY: tl.constexpr,
    VALUE: tl.constexpr,
    PADDED_KEY: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """A head's state is `[value channel, key channel]`."""
    KEY_WIDTH: tl.constexpr = KEY_HEADS * KEY
    WIDTH: tl.constexpr = 2 * KEY_WIDTH + HEADS * VALUE
    first, rows, source, target = _own_segment(segments)
    if rows == 0:
        return
    head, channel = tl.program_id(1), tl.arange(0, PADDED_KEY)
    column = tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS)
    in_key, in_value = channel < KEY, column < VALUE
    at, inside = (
        states + ((head * VALUE + column) * KEY)[:, None] + channel[None, :],
        in_value[:, None] & in_key[None, :],
    )
    state = tl.load(at + source * slot_stride, inside & (channel[None, :] < tl.where(source < 0, 0, KEY)), 0.0)
    rate, shift = -tl.exp(tl.load(a_log + head)), tl.load(dt_bias + head)
    queries, values = qkv + head // (HEADS // KEY_HEADS) * KEY + channel, qkv + 2 * KEY_WIDTH + head * VALUE + column
    for token in range(rows):
        row = first + token
        query = _unit(tl.load(queries + row * WIDTH, in_key, 0.0)) * KEY**-0.5
        key = _unit(tl.load(queries + row * WIDTH + KEY_WIDTH, in_key, 0.0))
        value = tl.load(values + row * WIDTH, in_value, 0.0).to(tl.float32)
        b = gates + row * gates_stride + HEADS * VALUE + head
        state *= tl.exp(rate * _softplus(tl.load(b + HEADS).to(tl.float32) + shift))
        change = (value - tl.sum(state * key, 1)) * _sigmoid(tl.load(b).to(tl.float32))
        state += change[:, None] * key
        tl.store(read + (row * HEADS + head) * VALUE + column, tl.sum(state * query, 1), in_value)
    tl.debug_barrier()  # as in the convolution
    tl.store(at + target * slot_stride, state, inside)


@triton.jit
def _unit(x):
    x = x.to(tl.float32)
    return (x * tl.rsqrt(tl.sum(x * x) + _UNIT_EPS))[None, :]


@triton.jit
def _softplus(x):
    """A slow head's rate is this for a very negative `x`, where `log(1 + small)` would lose its digits."""
    small = tl.exp(-tl.abs(x))
    return tl.where(x > 0, x, 0.0) + tl.where(small < 2**-7, small * (1 - small * (0.5 - small / 3)), tl.log(1 + small))


@triton.jit
def _gated_norm_kernel(read, gates, weight, out, gates_stride, eps, VALUE: tl.constexpr, PADDED: tl.constexpr):
    row, head, channel = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.arange(0, PADDED)
    inside, at = channel < VALUE, (row * tl.num_programs(1) + head) * VALUE + channel
    x = tl.load(read + at, inside, 0.0)
    gate = tl.load(gates + row * gates_stride + head * VALUE + channel, inside, 0.0).to(tl.float32)
    normed = x * tl.rsqrt(tl.sum(x * x) / VALUE + eps) * tl.load(weight + channel, inside, 0.0)
    tl.store(out + at, normed * gate * _sigmoid(gate), inside)
