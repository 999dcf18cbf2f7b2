"""Stores a step's keys and values, and quantizes the pages that they fill."""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

from nbinfer_kernels.cuda.blocks import (
    HISTORY,
    PAGE,
    POSITION,
    RAW,
    ROW,
    ROWS,
    SPAN_FIELDS,
    block_constants,
    quantized_planes,
    store_plane,
)
from nbinfer_kernels.cuda.checks import require_paged
from nbinfer_kernels.cuda.codes import FLOAT16_MAX, nan_beyond
from nbinfer_kernels.paging import Batch, CacheLayout


def cache_write(qkv: Tensor, cache: Tensor, layout: CacheLayout, batch: Batch) -> None:
    require_paged(qkv, cache, layout, batch)
    _cache_write_kernel[len(batch.spans), layout.kv_heads](
        qkv,
        cache.view(layout.dtype),
        batch.spans,
        batch.blocks,
        HEADS=layout.heads,
        LIMIT=torch.finfo(layout.dtype).max,
        **block_constants(layout),
        num_warps=4 if layout.head_size <= 64 else 8,
        enable_fp_fusion=False,
    )


@triton.jit
def _cache_write_kernel(
    qkv,
    cache,
    spans,
    blocks,
    HEADS: tl.constexpr,
    LIMIT: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD: tl.constexpr,
    PADDED_HEAD: tl.constexpr,
    BITS: tl.constexpr,
    RAW_TOKENS: tl.constexpr,
    BLOCK_ITEMS: tl.constexpr,
):
    span = spans + tl.program_id(0) * SPAN_FIELDS
    rows = tl.load(span + ROWS)
    if rows == 0:
        return
    kv_head = tl.program_id(1)
    position = tl.load(span + POSITION)
    start = position % PAGE
    token = tl.arange(0, PAGE)[:, None]
    channel = tl.arange(0, PADDED_HEAD)[None, :]
    fresh = (token >= start) & (token < start + rows) & (channel < HEAD)

    row = (tl.load(span + ROW) + token - start).to(tl.int64)
    source = qkv + row * ((HEADS + 2 * KV_HEADS) * HEAD) + (HEADS + kv_head) * HEAD + channel
    keys = nan_beyond(tl.load(source, fresh, 0.0), LIMIT).to(cache.dtype.element_ty)
    values = nan_beyond(tl.load(source + KV_HEADS * HEAD, fresh, 0.0), LIMIT).to(cache.dtype.element_ty)

    holder = tl.load(blocks + tl.load(span + RAW) + token // RAW_TOKENS, token < start + rows, 0).to(tl.int64)
    raw = cache + (holder * KV_HEADS + kv_head) * BLOCK_ITEMS + token % RAW_TOKENS * HEAD + channel
    tl.store(raw, keys, fresh)
    tl.store(raw + RAW_TOKENS * HEAD, values, fresh)

    if BITS != 0:  # noqa: SIM102 (decided when compiling, unlike the next)
        if start + rows == PAGE:
            # Only earlier launches' tokens are read back, so no thread depends on another's store.
            earlier = (token < start) & (channel < HEAD)
            page_keys = tl.where(earlier, tl.load(raw, earlier, 0.0), keys)
            page_values = tl.where(earlier, tl.load(raw + RAW_TOKENS * HEAD, earlier, 0.0), values)
            target = tl.load(blocks + tl.load(span + HISTORY) + position // PAGE).to(tl.int64)
            key_plane, value_plane = quantized_planes(cache + (target * KV_HEADS + kv_head) * BLOCK_ITEMS, HEAD, BITS)
            _quantize_plane(key_plane, page_keys, tl.where(position < PAGE, RAW_TOKENS, 0), PAGE, HEAD, BITS)
            _quantize_plane(value_plane, tl.trans(page_values), 0, HEAD, PAGE, BITS)


@triton.jit
def _quantize_plane(plane, x, first_line, LINES: tl.constexpr, COLUMNS: tl.constexpr, BITS: tl.constexpr):
    """Quantize each column of `x` over the range that it has from `first_line` on."""
    TOP: tl.constexpr = 2.0**BITS - 1
    x = nan_beyond(x, FLOAT16_MAX)
    line = tl.arange(0, x.shape[0])[:, None]
    counted = (line >= first_line) & (line < LINES)
    low = tl.min(tl.where(counted, x, FLOAT16_MAX), 0).to(tl.float16)
    # tl.max skips NaN, so it travels as infinity, which nothing else can be by now.
    high = tl.max(tl.where(counted, tl.where(x == x, x, float("inf")), -FLOAT16_MAX), 0)
    high = tl.where(high > FLOAT16_MAX, float("nan"), high)
    # `/` is approximate on a GPU, and would move some codes by one.
    step = tl.div_rn(high - low.to(tl.float32), TOP).to(tl.float16)
    divisor = tl.where(step == 0, float("inf"), step.to(tl.float32))
    ratio = tl.div_rn(x - low.to(tl.float32)[None, :], divisor[None, :])
    ratio = tl.where(ratio > 0, tl.minimum(ratio, TOP), 0.0)
    codes = (ratio + 2.0**23).to(tl.int32, bitcast=True) & 255  # the addition rounds half to even
    store_plane(plane, codes, step, low, LINES, COLUMNS, BITS)
