"""Paged attention by `scaled_dot_product_attention`, on batches of contexts that are gathered from the cache.

A span's context is its earlier pages, padded to a number that its position alone decides, and then its own page.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from nbinfer_kernels.pages import dequantize_pages, keys_and_values, quantize_pages, raw_view
from nbinfer_kernels.paging import PAGE, AttentionParams, Batch, CacheLayout, Span
from nbinfer_kernels.reference import softmax
from nbinfer_kernels.transfers import upload

_GATHERED_AT_ONCE = 1 << 24  # keys' and values' elements, unless one context alone has more
_FEWEST_PAGES = 4
_PLANS = 4  # a step's layers of one kind share a plan
_Windowed = tuple[Span, int]
# cuDNN's kernel would be built anew for each shape. On a GPU, a mask rules out the flash kernel.
_BACKENDS = [SDPBackend.EFFICIENT_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.MATH]


@dataclass(frozen=True)
class _Writes:
    rows: Tensor
    holders: Tensor  # each row's raw block
    slots: Tensor  # and its place there
    filled_pages: list[tuple[Tensor, Tensor, int]]  # pages' raw blocks, their own blocks, and how many sinks they have


@dataclass(frozen=True)
class _Reads:
    """Spans whose queries and contexts are padded to the same shape."""

    queries: Tensor  # [spans, queries] rows of the step; the padding repeats one of the span's own
    results: Tensor  # the places among `queries` that are no padding
    history: Tensor  # [spans, pages] blocks
    own: Tensor  # [spans, raw blocks]
    sinks: Tensor  # [spans] blocks
    positions: Tensor  # [spans, queries]
    oldest: Tensor  # [spans, queries] the first position that each sees
    seen: Tensor  # [spans, tokens] the position of each token of the context; -1 for padding


def cache_write(qkv: Tensor, cache: Tensor, layout: CacheLayout, batch: Batch) -> None:
    writes, raw = _plan_writes(batch, layout), raw_view(cache, layout)
    raw[writes.holders, writes.slots] = keys_and_values(qkv.index_select(0, writes.rows), layout)
    for holders, blocks, sinks in writes.filled_pages:
        cache.index_copy_(0, blocks, quantize_pages(raw[holders].flatten(1, 2), layout.bits, sinks))


def attention(
    qkv: Tensor,
    cache: Tensor,
    layout: CacheLayout,
    batch: Batch,
    params: AttentionParams,
    sinks: Tensor | None = None,
    *,
    deterministic: bool,
) -> Tensor:
    group = layout.heads // layout.kv_heads
    queries = qkv[:, : layout.heads * layout.head_size]
    out = torch.zeros_like(queries, memory_format=torch.contiguous_format)
    for reads in _plan_reads(batch, layout, params.window, deterministic):
        keys, values = _context(cache, layout, reads, qkv.dtype).permute(2, 0, 3, 1, 4)
        visible = (reads.seen[:, None] <= reads.positions[..., None]) & (reads.seen[:, None] >= reads.oldest[..., None])
        # The heads that share a key head pose as further queries, which every backend takes without copying keys.
        q = queries[reads.queries].unflatten(2, (layout.kv_heads, group, -1)).transpose(1, 2).flatten(2, 3)
        mask = visible[:, None, :, None].expand(-1, -1, -1, group, -1).flatten(2, 3)
        if params.softcap or sinks is not None:
            # A span at a time, since a batched product may add in another order.
            attended = torch.stack([_attend(*each, params, sinks) for each in zip(q, keys, values, mask, strict=True)])
        else:
            with sdpa_kernel(_BACKENDS):
                attended = F.scaled_dot_product_attention(q, keys, values, mask, scale=params.scale)
        by_row = attended.unflatten(2, (-1, group)).transpose(1, 2).reshape(-1, out.shape[1])
        out.index_copy_(0, reads.queries.flatten()[reads.results], by_row[reads.results])
    return out


def _attend(
    q: Tensor, keys: Tensor, values: Tensor, visible: Tensor, params: AttentionParams, sinks: Tensor | None
) -> Tensor:
    """One span's attention, for what `scaled_dot_product_attention` has no option for."""
    kv_heads, queries, size = q.shape
    if sinks is not None:
        sinks = sinks.view(kv_heads, -1, 1).repeat(1, queries * kv_heads // len(sinks), 1)
    scores = q.float().contiguous() @ keys.float().mT * params.scale_for(size)
    return (softmax(scores, visible, params.softcap, sinks) @ values.float()).to(q.dtype)


def _context(cache: Tensor, layout: CacheLayout, reads: _Reads, dtype: torch.dtype) -> Tensor:
    """`[spans, tokens, key or value, kv_heads, head_size]`"""
    raw = raw_view(cache, layout)
    if not layout.bits:
        tokens = raw[torch.cat([reads.history, reads.own], dim=1)].flatten(1, 2).to(dtype)
    else:
        past = dequantize_pages(cache[reads.history.flatten()], layout).to(dtype).unflatten(0, reads.history.shape)
        tokens = torch.cat([past.flatten(1, 2), raw[reads.own].flatten(1, 2).to(dtype)], dim=1)
        first = tokens[:, : layout.raw_tokens]
        first.copy_(raw[reads.sinks].to(dtype).where(reads.seen[:, :1, None, None, None] == 0, first))
    # Unwritten bytes may be NaN, which a weight of zero would not silence.
    return tokens.masked_fill_(reads.seen[..., None, None, None] < 0, 0)


@lru_cache(maxsize=_PLANS)
def _plan_writes(batch: Batch, layout: CacheLayout) -> _Writes:
    spans, blocks, size = batch.listed(), batch.blocks.long(), layout.raw_tokens
    places = [(span, span.position % PAGE + offset, offset) for span in spans for offset in range(span.rows)]
    table = [(span.row + offset, span.raw + token // size, token % size) for span, token, offset in places]
    rows, entries, slots = upload(table, blocks.device, torch.int64).view(-1, 3).unbind(1)
    filled_pages = []
    filled = [span for span in spans if layout.bits and span.position % PAGE + span.rows == PAGE]
    for is_first in {span.position < PAGE for span in filled}:
        alike = [span for span in filled if (span.position < PAGE) == is_first]
        listed = [[span.history + span.position // PAGE, *range(span.raw, span.raw + PAGE // size)] for span in alike]
        found = blocks[upload(listed, blocks.device)]
        filled_pages.append((found[:, 1:], found[:, 0], size * is_first))
    return _Writes(rows, blocks[entries], slots, filled_pages)


@lru_cache(maxsize=_PLANS)
def _plan_reads(batch: Batch, layout: CacheLayout, window: int, deterministic: bool) -> list[_Reads]:
    by_shape: dict[tuple[int, int], list[_Windowed]] = defaultdict(list)
    for span, own_window in batch.windows(window):
        pages = max(_FEWEST_PAGES, span.position // PAGE - _context_start(span, own_window))
        unit = max(_FEWEST_PAGES, 1 << pages.bit_length() >> 2)  # two shapes for each doubling
        by_shape[-(-pages // unit) * unit, PAGE if deterministic or span.rows > 1 else 1].append((span, own_window))
    return [
        _reads(some, batch.blocks.long(), layout, pages, queries)
        for (pages, queries), spans in by_shape.items()
        for some in _in_turns(spans, (pages + 1) * PAGE * 2 * layout.kv_heads * layout.head_size)
    ]


def _context_start(span: Span, window: int) -> int:
    """The first page of any span of this one's page, so that a context's shape does not depend on the cut."""
    return span._replace(position=span.position // PAGE * PAGE).first_page(window)


def _in_turns(spans: list[_Windowed], elements: int) -> Iterator[list[_Windowed]]:
    most = max(1, _GATHERED_AT_ONCE // elements)
    return (spans[first : first + most] for first in range(0, len(spans), most))


def _reads(spans: list[_Windowed], blocks: Tensor, layout: CacheLayout, pages: int, queries: int) -> _Reads:
    """The indexes are worked out on the host, so that no shape depends on the device's data."""
    table = torch.tensor([[*span, reach, _context_start(span, reach), span.first_page(reach)] for span, reach in spans])
    row, rows, position, history, raw, sinks, window, start, first_page = table[:, :, None].unbind(1)
    own_page, end, token = position // PAGE, position + rows, torch.arange(PAGE)
    page, own_tokens = start + torch.arange(pages), own_page * PAGE + token
    is_read = (page >= first_page) & (page < own_page)
    past_tokens = (page[..., None] * PAGE + token).where(is_read[..., None], -1).flatten(1)
    seen = torch.cat([past_tokens, own_tokens.where(own_tokens < end, -1)], dim=1)
    # A query stands where it does in its page, however the sequence was cut into steps.
    wanted = own_tokens if queries == PAGE else position
    positions = wanted.clamp(position, end - 1)
    own = raw + torch.arange(PAGE // layout.raw_tokens).minimum((end - 1) % PAGE // layout.raw_tokens)
    oldest = (positions + 1 - window).clamp_min(0) * (window > 0)
    on_host = (
        row + positions - position,
        (wanted == positions).flatten().nonzero()[:, 0],
        (sinks * (first_page == 0))[:, 0],
    )
    query_rows, results, sink_blocks = (upload(part.contiguous(), blocks.device) for part in on_host)
    past, raws = (blocks[upload(part, blocks.device)] for part in ((history + page).where(is_read, raw), own))
    positions, oldest, seen = (upload(part.int(), blocks.device) for part in (positions, oldest, seen))
    return _Reads(query_rows, results, past, raws, sink_blocks, positions, oldest, seen)
