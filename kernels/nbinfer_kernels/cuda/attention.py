"""Paged attention, straight from the plain or quantized cache. One kernel serves prefill and decode.

A program takes a tile of one span's *queries* (its rows times the heads that share a key head) through the pages in a
running softmax: the history in order, then the sinks, then the span's own page.

The pages are cut into *segments* at places that depend only on the own page's number. Each has a softmax of its own,
and they are merged in order. A few decodes give each segment a program, so as to fill the GPU; otherwise one program
takes them in turn. The bits are the same either way, and for any tile, so a result depends only on its position.

Without tensor cores a page is multiplied in float32, and that of a very large head would not fit shared memory. Each
program then gives one *slice* of the result's channels, and sums its scores a slice at a time.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import torch
import triton
import triton.language as tl
from torch import Tensor

from nbinfer_kernels import paging
from nbinfer_kernels.cuda.blocks import (
    HISTORY,
    PAGE,
    POSITION,
    RAW,
    ROW,
    ROWS,
    SHRINK,
    SINKS,
    SPAN_FIELDS,
    block_constants,
    load_plane,
    quantized_planes,
)
from nbinfer_kernels.cuda.checks import require, require_paged
from nbinfer_kernels.cuda.codes import FLOAT16_MAX, clamp, nan_beyond
from nbinfer_kernels.cuda.device import DeviceProperties
from nbinfer_kernels.paging import AttentionParams, Batch, CacheLayout

_MOST_SEGMENTS = tl.constexpr(32)
_FEWEST_PAGES = tl.constexpr(4)  # in a segment
_WEIGHT_UNITS = tl.constexpr(2.0**26)  # in a weight of 1; a page of them just fits 32 bits
_LARGEST_FLOAT32_SLICE = 256
_NO_WINDOW = 2**30
_LOG2_E = tl.constexpr(math.log2(math.e))
_NO_SCORE = tl.constexpr(-1e30)  # the peak before any token is seen; infinity would give inf - inf


@dataclass(frozen=True)
class Tile:
    queries: int
    warps: int
    stages: int  # a page is found through a table, so it takes 5 to load one while another is in use
    fill: int = 3  # decodes are split while they make fewer programs than this for each multiprocessor


def choose_tile(layout: CacheLayout, tensor_cores: bool, rows: int) -> Tile:
    """The tile for spans of up to so many rows."""
    queries = triton.next_power_of_2(rows * layout.heads // layout.kv_heads)
    if not tensor_cores:
        most = 16 if layout.head_size <= (128 if layout.bits else 64) else 8  # more would spill registers
        most = 4 if layout.head_size > (256 if layout.bits else 128) else most
        return Tile(min(queries, most), warps=4 if layout.head_size <= 64 else 8, stages=1)
    if layout.head_size > 128:
        return Tile(16, warps=4 if layout.head_size <= 256 else 8, stages=2)
    if queries > 16:  # more would spill registers, of which the merged sums take as many as the running ones
        return Tile(min(queries, 64 if layout.head_size <= 64 else 32), warps=4, stages=5)
    if layout.bits:  # every warp repeats the softmax and the loop's overhead, for which a small page leaves no time
        return Tile(16, warps=1 if layout.head_size <= 64 else 2, stages=5)
    return Tile(16, warps=4, stages=3)  # less shared memory, so that more programs wait for their loads together


def attention(
    qkv: Tensor,
    cache: Tensor,
    layout: CacheLayout,
    batch: Batch,
    params: AttentionParams,
    sinks: Tensor | None = None,
    *,
    gpu: DeviceProperties,
    spare: bool = False,
    decode_tile: Tile | None = None,
) -> Tensor:
    require_paged(qkv, cache, layout, batch)
    require("sinks", sinks, (layout.heads,), torch.float32)
    out = qkv.new_empty(len(qkv), layout.heads * layout.head_size)
    group, window = layout.heads // layout.kv_heads, min(params.window or _NO_WINDOW, _NO_WINDOW)
    # A flag and any pointer rather than None, so that the first image compiles nothing.
    looking = int(batch.lookahead is not None)
    lookahead = batch.spans if batch.lookahead is None else batch.lookahead
    tensor_cores = gpu.has_tensor_cores_for(qkv.dtype)
    decode_tile = decode_tile or choose_tile(layout, tensor_cores, rows=1)
    prefill_tile = choose_tile(layout, tensor_cores, rows=paging.PAGE)
    if spare:
        decode_tile = prefill_tile = replace(choose_tile(layout, tensor_cores, rows=1), stages=1, fill=0)
    padded_head = triton.next_power_of_2(layout.head_size)
    channels = padded_head if tensor_cores else min(padded_head, _LARGEST_FLOAT32_SLICE)

    def launch(spans: range, rows: int, tile: Tile, out: Tensor, softmaxes: Tensor | None = None) -> None:
        tiles = triton.cdiv(rows * group, tile.queries)
        segments = 1 if softmaxes is None else _MOST_SEGMENTS.value
        _attention_kernel[len(spans) * tiles, layout.kv_heads * padded_head // channels, segments](
            qkv,
            cache.view(layout.dtype),
            batch.spans,
            batch.blocks,
            out,
            softmaxes,
            spans.start,
            tiles,
            window,
            lookahead,
            looking,
            sinks,
            GROUP=group,
            SCALE=params.scale_for(layout.head_size) * _LOG2_E.value,
            CAP=params.softcap * _LOG2_E.value,
            QUERIES=tile.queries,
            CHANNELS=channels,
            TENSOR_CORES=tensor_cores,
            **block_constants(layout),
            num_warps=tile.warps,
            num_stages=tile.stages,
            enable_fp_fusion=True,
        )

    if batch.decodes < len(batch.spans):
        launch(range(batch.decodes, len(batch.spans)), paging.PAGE, prefill_tile, out)
    if batch.decodes and batch.decodes * layout.kv_heads >= decode_tile.fill * gpu.multiprocessors:
        launch(range(batch.decodes), 1, decode_tile, out)
    elif batch.decodes:
        # Flash decoding. A graph's grid cannot follow the context's length, so a short one leaves programs idle.
        softmaxes = qkv.new_empty(batch.decodes, layout.heads, _MOST_SEGMENTS.value, 2, dtype=torch.float32)
        totals = softmaxes.new_empty(*softmaxes.shape[:-1], layout.head_size)
        launch(range(batch.decodes), 1, decode_tile, totals, softmaxes)
        _merge_kernel[batch.decodes, layout.heads](
            totals,
            softmaxes,
            batch.spans,
            out,
            window,
            lookahead,
            looking,
            sinks,
            layout.head_size,
            padded_head,
            num_warps=1,
            enable_fp_fusion=True,
        )
    return out


@triton.jit(do_not_specialize=["first_span", "tiles", "window", "lookahead", "looking"])
def _attention_kernel(
    qkv,
    cache,
    spans,
    blocks,
    out,
    softmaxes,  # None, or [spans, heads, segments, 2] for peaks and masses; `out` then takes each segment's total
    first_span,
    tiles,
    window,
    lookahead,
    looking,
    sink_logits,
    GROUP: tl.constexpr,
    SCALE: tl.constexpr,
    CAP: tl.constexpr,
    QUERIES: tl.constexpr,
    CHANNELS: tl.constexpr,
    TENSOR_CORES: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD: tl.constexpr,
    PADDED_HEAD: tl.constexpr,
    BITS: tl.constexpr,
    RAW_TOKENS: tl.constexpr,
    BLOCK_ITEMS: tl.constexpr,
):
    HEADS: tl.constexpr = GROUP * KV_HEADS
    SLICES: tl.constexpr = PADDED_HEAD // CHANNELS
    HISTORY_UNIT: tl.constexpr = SHRINK if BITS else 1
    span_index = first_span + tl.program_id(0) // tiles
    span = spans + span_index * SPAN_FIELDS
    rows = tl.load(span + ROWS)
    first_query = tl.program_id(0) % tiles * QUERIES
    if first_query >= rows * GROUP:
        return
    kv_head, position = tl.program_id(1) // SLICES, tl.load(span + POSITION)
    own_page = position // PAGE
    window += tl.load(lookahead + span_index, looking != 0, 0)
    oldest_page, segment_pages, segments = _segments(position, window)
    first_page, end_page = oldest_page, own_page
    if softmaxes is not None:
        if tl.program_id(2) >= segments:
            return
        first_page += tl.program_id(2) * segment_pages
        end_page = tl.minimum(first_page + segment_pages, own_page)

    query = first_query + tl.arange(0, QUERIES)
    real = query < rows * GROUP
    head = kv_head * GROUP + query % GROUP
    row = (tl.load(span + ROW) + query // GROUP).to(tl.int64)
    newest = (position + query // GROUP)[:, None]
    token = tl.arange(0, PAGE)
    first_channel = tl.program_id(1) % SLICES * CHANNELS
    channel = first_channel + tl.arange(0, CHANNELS)[None, :]
    inside = real[:, None] & (channel < HEAD)
    q_at = qkv + (row * (HEADS + 2 * KV_HEADS) + head)[:, None] * HEAD
    q = tl.load(q_at + channel, inside, 0.0)
    if not TENSOR_CORES:
        q = q.to(tl.float32)
    quantized_q = q
    if BITS != 0 and q.dtype == tl.bfloat16:  # quantized pages are float16, and converting them would take far longer
        quantized_q = nan_beyond(q, FLOAT16_MAX).to(tl.float16)

    peak, mass, total = _empty_softmax(QUERIES, CHANNELS)
    merged_peak, merged_mass, merged_total = _empty_softmax(QUERIES, CHANNELS)
    history, segment_end = blocks + tl.load(span + HISTORY), first_page + segment_pages
    # The oldest page may lie before this span's window, and its block may then be another's.
    seen_page = tl.maximum(position - window + 1, 0) // PAGE
    for page in range(tl.maximum(first_page, seen_page), end_page):
        block = cache + (tl.load(history + page).to(tl.int64) * KV_HEADS + kv_head) * BLOCK_ITEMS
        seen = (token + page * PAGE)[None, :]
        visible = seen > newest - window
        if BITS == 0:
            scores, values = _read(
                _read_raw, q, q_at, real, block + token[:, None] * HEAD, None, first_channel, HEAD, PAGE
            )
        else:
            scores, values = _read(_read_quantized, quantized_q, q_at, real, block, None, first_channel, HEAD, BITS)
            visible &= seen >= RAW_TOKENS
        peak, mass, total = _absorb(_cap(scores * (SCALE * HISTORY_UNIT), CAP), visible, values, peak, mass, total)
        if softmaxes is None:  # noqa: SIM102 (decided when compiling, unlike the next)
            if (page + 1 == segment_end) & (segment_end < own_page):
                merged_peak, merged_mass, merged_total = _merge(
                    merged_peak, merged_mass, merged_total, peak, mass, total * HISTORY_UNIT
                )
                peak, mass, total = _empty_softmax(QUERIES, CHANNELS)
                segment_end += segment_pages
    total *= HISTORY_UNIT

    # The last segment also takes the raw tokens: the sinks (part 0) and the own page.
    first_part = 1
    if BITS != 0:
        first_part = tl.where((own_page > 0) & (seen_page == 0), 0, 1)
    for part in tl.range(first_part, tl.where(end_page == own_page, 2, 0), num_stages=1):
        written = token < tl.where(part == 0, RAW_TOKENS, position % PAGE + rows)
        holder = tl.load(blocks + tl.load(span + RAW) + token // RAW_TOKENS, written, 0)
        holder = tl.where(part == 0, tl.load(span + SINKS), holder).to(tl.int64)
        at = cache + ((holder * KV_HEADS + kv_head) * BLOCK_ITEMS + token % RAW_TOKENS * HEAD)[:, None]
        scores, values = _read(_read_raw, q, q_at, real, at, written, first_channel, HEAD, RAW_TOKENS)
        seen = (token + part * own_page * PAGE)[None, :]
        visible = written[None, :] & (seen <= newest) & (seen > newest - window)
        peak, mass, total = _absorb(_cap(scores * SCALE, CAP), visible, values, peak, mass, total)

    if softmaxes is None:
        peak, mass, total = _merge(merged_peak, merged_mass, merged_total, peak, mass, total)
        if sink_logits is not None:
            mass = _with_sink(peak, mass, tl.load(sink_logits + head))
        _store_result(out + (row * HEADS + head)[:, None] * HEAD + channel, tl.where(real, mass, 1.0), total, inside)
    else:
        slot = (span_index * HEADS + head) * _MOST_SEGMENTS + tl.program_id(2)
        tl.store(softmaxes + 2 * slot, peak, real)  # all slices store the same
        tl.store(softmaxes + 2 * slot + 1, mass, real)
        tl.store(out + slot[:, None] * HEAD + channel, total, inside)


@triton.jit
def _segments(position, window):
    """The oldest page that any query of this one sees, the pages in a segment, and the number of segments."""
    oldest_page = tl.maximum(position // PAGE * PAGE - window + 1, 0) // PAGE
    pages = position // PAGE - oldest_page
    segment_pages = tl.maximum((pages + _MOST_SEGMENTS - 1) // _MOST_SEGMENTS, _FEWEST_PAGES)
    return oldest_page, segment_pages, tl.maximum((pages + segment_pages - 1) // segment_pages, 1)


@triton.jit
def _read(READ: tl.constexpr, q, q_at, real, page, written, first_channel, HEAD: tl.constexpr, FORM: tl.constexpr):
    """A page's scores `[query, token]`, and a slice of its values `[token, channel]`."""
    if q.shape[1] >= HEAD:
        scores, values = READ(q, page, written, first_channel, HEAD, FORM)
    else:
        scores = tl.full((q.shape[0], PAGE), 0.0, tl.float32)
        for first in range(0, HEAD, q.shape[1]):
            channel = first + tl.arange(0, q.shape[1])[None, :]
            part = tl.load(q_at + channel, real[:, None] & (channel < HEAD), 0.0).to(q.dtype)
            scores += READ(part, page, written, first, HEAD, FORM)[0]
        values = READ(q, page, written, first_channel, HEAD, FORM)[1]
    return scores, values


@triton.jit
def _read_raw(q, tokens, written, first_channel, HEAD: tl.constexpr, RAW_TOKENS: tl.constexpr):
    """As `_read`, within one slice, given pointers to the keys. `written` is None for a full page."""
    channel = first_channel + tl.arange(0, q.shape[1])[None, :]
    at, inside = tokens + channel, channel < HEAD
    if written is not None:
        inside = written[:, None] & inside
    keys = tl.load(at, inside, 0.0).to(q.dtype)
    scores = tl.dot(q, tl.trans(keys), input_precision="ieee")
    return scores, tl.load(at + RAW_TOKENS * HEAD, inside, 0.0).to(q.dtype)


@triton.jit
def _read_quantized(q, block, written, first_channel, HEAD: tl.constexpr, BITS: tl.constexpr):
    """As `_read_raw`, with both divided by `SHRINK`."""
    key_plane, value_plane = quantized_planes(block, HEAD, BITS)
    codes, step, low = load_plane(key_plane, 0, first_channel, PAGE, HEAD, PAGE, q.shape[1], BITS)
    above_low = codes.to(q.dtype) * step
    if q.dtype == tl.float32:
        scores = tl.dot(q, tl.trans(above_low + low), input_precision="ieee")
    else:
        # Rounding a key near 100 to 16 bits would lose more than quantizing it did, so its low is multiplied apart.
        scores = tl.dot(q, tl.trans(tl.broadcast_to(low, above_low.shape)))
        scores = tl.dot(q, tl.trans(above_low), scores)
    codes, step, low = load_plane(value_plane, first_channel, 0, HEAD, PAGE, q.shape[1], PAGE, BITS)
    return scores, tl.trans(codes.to(q.dtype) * step + low)


@triton.jit
def _cap(scores, CAP: tl.constexpr):
    """`CAP * tanh(scores / CAP)`, unless `CAP` is 0."""
    if CAP != 0:
        decay = tl.exp2(tl.abs(scores) * (-2 * _LOG2_E / CAP))
        scores = tl.where(scores < 0, -CAP, CAP) * (1 - decay) / (1 + decay)
    return scores


@triton.jit
def _with_sink(peak, mass, logit):
    return mass + tl.exp2(clamp(tl.fma(logit, _LOG2_E, -peak), 100.0))


@triton.jit
def _absorb(scores, visible, values, peak, mass, total):
    """One page's turn in the running softmax. Scores are in units of log2."""
    scores = tl.where(visible, scores, float("-inf"))
    new_peak = tl.maximum(peak, tl.max(scores, 1))
    decay = tl.exp2(peak - new_peak)
    weights = tl.exp2(scores - new_peak[:, None])
    total = tl.dot(weights.to(values.dtype), values, total * decay[:, None], input_precision="ieee")
    # The order of tl.sum depends on the tile, and only among integers does that not matter.
    units = tl.sum(tl.fma(weights, _WEIGHT_UNITS, 0.5).to(tl.uint32), 1)
    return new_peak, tl.fma(mass, decay, units.to(tl.float32) * (1 / _WEIGHT_UNITS)), total


@triton.jit
def _empty_softmax(QUERIES: tl.constexpr, CHANNELS: tl.constexpr):
    peak = tl.full((QUERIES,), _NO_SCORE, tl.float32)
    return peak, tl.full((QUERIES,), 0.0, tl.float32), tl.full((QUERIES, CHANNELS), 0.0, tl.float32)


@triton.jit
def _merge(peak, mass, total, other_peak, other_mass, other_total):
    """tl.fma leaves the compiler no choice of which product to fuse."""
    new_peak = tl.maximum(peak, other_peak)
    decay, other_decay = tl.exp2(peak - new_peak), tl.exp2(other_peak - new_peak)
    total = tl.fma(total, tl.broadcast_to(decay[:, None], total.shape), other_total * other_decay[:, None])
    return new_peak, tl.fma(mass, decay, other_mass * other_decay), total


@triton.jit
def _store_result(at, mass, total, inside):
    total /= mass[:, None]
    if at.dtype.element_ty == tl.float16:
        total = clamp(total, FLOAT16_MAX)  # a rounded step can lift the largest value just past the limit
    tl.store(at, total, inside)


@triton.jit(do_not_specialize=["window", "lookahead", "looking"])
def _merge_kernel(
    totals,
    softmaxes,
    spans,
    out,
    window,
    lookahead,
    looking,
    sink_logits,
    HEAD: tl.constexpr,
    PADDED_HEAD: tl.constexpr,
):
    span = spans + tl.program_id(0) * SPAN_FIELDS
    if tl.load(span + ROWS) == 0:
        return
    head, heads = tl.program_id(1), tl.num_programs(1)
    channel = tl.arange(0, PADDED_HEAD)[None, :]
    first = (tl.program_id(0) * heads + head) * _MOST_SEGMENTS + tl.arange(0, 1)
    window += tl.load(lookahead + tl.program_id(0), looking != 0, 0)
    _, _, segments = _segments(tl.load(span + POSITION), window)
    peak, mass, total = _empty_softmax(1, PADDED_HEAD)
    for segment in tl.range(0, segments, loop_unroll_factor=4):
        softmax = softmaxes + 2 * (first + segment)
        part = tl.load(totals + (first + segment)[:, None] * HEAD + channel, channel < HEAD, 0.0)
        peak, mass, total = _merge(peak, mass, total, tl.load(softmax), tl.load(softmax + 1), part)
    if sink_logits is not None:
        mass = _with_sink(peak, mass, tl.load(sink_logits + head + tl.arange(0, 1)))
    row = tl.load(span + ROW).to(tl.int64)
    _store_result(out + (row * heads + head) * HEAD + channel, mass, total, channel < HEAD)
