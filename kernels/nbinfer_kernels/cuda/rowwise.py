"""The fused operations between the matmuls. Each program works within one row, so batch mates cannot matter."""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

from nbinfer_kernels.cuda.checks import require
from nbinfer_kernels.paging import CacheLayout

_ROPE_HEADS = 16


@triton.jit
def _rms_norm(x, weight, eps, WIDTH: tl.constexpr):
    column = tl.arange(0, x.shape[0])
    return x * tl.rsqrt(tl.sum(x * x) / WIDTH + eps) * tl.load(weight + column, column < WIDTH, 0.0)


@triton.jit
def _add_norm_kernel(x, residual, weight, post_weight, out, eps, scale, WIDTH: tl.constexpr, PADDED: tl.constexpr):
    column = tl.arange(0, PADDED)
    inside = column < WIDTH
    at = tl.program_id(0).to(tl.int64) * WIDTH + column
    added = tl.load(x + at, inside, 0.0).to(tl.float32)
    if post_weight is not None:
        added = _rms_norm(added, post_weight, eps, WIDTH)
    total = (tl.load(residual + at, inside, 0.0) + added) * scale
    normed = total
    if weight is not None:
        normed = _rms_norm(total, weight, eps, WIDTH)
    tl.debug_barrier()  # several threads may load one element, and all must have done so before it is overwritten
    tl.store(residual + at, total, inside)
    tl.store(out + at, normed, inside)


def add_norm(
    x: Tensor,
    residual: Tensor,
    weight: Tensor | None,
    eps: float,
    post_weight: Tensor | None = None,
    scale: float = 1.0,
    *,
    dtype: torch.dtype,
) -> Tensor:
    rows, width = x.shape
    require("x", x, (rows, width), x.dtype)
    require("residual", residual, (rows, width), torch.float32)
    require("weight", weight, (width,), torch.float32)
    require("post_weight", post_weight, (width,), torch.float32)
    out = torch.empty_like(x, dtype=dtype)
    padded = triton.next_power_of_2(width)
    warps = min(max(padded // 256, 1), 16)
    _add_norm_kernel[(rows,)](
        x,
        residual,
        weight,
        post_weight,
        out,
        float(eps),
        float(scale),
        width,
        padded,
        num_warps=warps,
        enable_fp_fusion=True,
    )
    return out


@triton.jit
def _rope_kernel(
    qkv,
    rotation,
    norm,
    eps,
    WIDTH: tl.constexpr,
    HEADS: tl.constexpr,  # those that are rotated, and the values if they are normed
    ROTATED_HEADS: tl.constexpr,
    HALF: tl.constexpr,
    PADDED_HALF: tl.constexpr,
    TILE_HEADS: tl.constexpr,
):
    row = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1) * TILE_HEADS + tl.arange(0, TILE_HEADS)[:, None]
    pair = tl.arange(0, PADDED_HALF)[None, :]
    inside = (head < HEADS) & (pair < HALF)
    column = head * (2 * HALF) + pair
    at = qkv + row * WIDTH + column
    first = tl.load(at, inside, 0.0).to(tl.float32)
    second = tl.load(at + HALF, inside, 0.0).to(tl.float32)
    if norm is not None:
        scale = tl.rsqrt(tl.sum(first * first + second * second, 1) / (2 * HALF) + eps)[:, None]
        first = first * scale * tl.load(norm + column, inside, 0.0)
        second = second * scale * tl.load(norm + column + HALF, inside, 0.0)
    angle = rotation + row * (2 * HALF) + pair
    cos = tl.load(angle, pair < HALF, 0.0)
    sin = tl.load(angle + HALF, pair < HALF, 0.0)
    if HEADS > ROTATED_HEADS:
        cos, sin = tl.where(head < ROTATED_HEADS, cos, 1.0), tl.where(head < ROTATED_HEADS, sin, 0.0)
    tl.debug_barrier()  # as in add_norm
    tl.store(at, first * cos - second * sin, inside)
    tl.store(at + HALF, second * cos + first * sin, inside)


def rope(qkv: Tensor, rotation: Tensor, layout: CacheLayout, norm: Tensor | None, eps: float) -> None:
    rows, rotated, half = len(qkv), layout.heads + layout.kv_heads, layout.head_size // 2
    heads = max(rotated, layout.normed_heads(norm))
    require("qkv", qkv, (rows, layout.qkv_width), qkv.dtype)
    require("rotation", rotation, (rows, 2 * half), torch.float32)
    require("norm", norm, (heads, 2 * half), torch.float32)
    _rope_kernel[rows, triton.cdiv(heads, _ROPE_HEADS)](
        qkv,
        rotation,
        norm,
        float(eps),
        layout.qkv_width,
        heads,
        rotated,
        half,
        triton.next_power_of_2(half),
        _ROPE_HEADS,
        enable_fp_fusion=True,
    )
