"""Every kernel in plain torch: the definition that the others are tested against, and the last fallback."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from nbinfer_kernels.interface import UNIT_EPS, DeltaParams, Grouped, KernelSet, Linear
from nbinfer_kernels.operations import ACTIVATIONS
from nbinfer_kernels.pages import dequantize_pages, keys_and_values, pack_codes, quantize_pages, raw_view, unpack_codes
from nbinfer_kernels.paging import PAGE, AttentionParams, Batch, CacheLayout, Segment, Span
from nbinfer_kernels.weights import BlockWeight, CodebookWeight, QuantWeight, Weight, part_multiple

_DEQUANTIZED_AT_ONCE = 1 << 22  # weights; bounds the float32 copy of an output head


def kernel_set(dtype: torch.dtype = torch.float32) -> KernelSet:
    functions: dict[str, Callable[..., Any]] = {
        function.__name__: function
        for function in (linear, grouped, embedding, rope, cache_write, attention, causal_conv, gated_delta_rule)
    }
    functions["add_norm"] = partial(add_norm, dtype=dtype)
    return KernelSet("reference (plain torch)", dtype, functions | {op: partial(activate, op) for op in ACTIVATIONS})


def linear(weight: Weight) -> Linear:
    """Pack `weight`, and return the function `x -> x @ W.T + bias`."""
    (outputs, inputs), bias, multiple = weight.shape, weight.bias, part_multiple(weight)
    stride = max(1, _DEQUANTIZED_AT_ONCE // inputs // multiple) * multiple
    parts = {first: keep_packed(weight.part(first, first + stride)) for first in range(0, outputs, stride)}

    def apply(x: Tensor) -> Tensor:
        # Filled in place: small results left between the large temporaries would keep malloc from reusing those.
        y = x.new_empty(len(x), outputs, dtype=torch.float32)
        for first, unpack in parts.items():
            y[:, first : first + stride] = x.float() @ unpack().dequantize().T
        return (y if bias is None else y + bias).to(x.dtype)

    return apply


def embedding(weight: BlockWeight) -> Linear:
    """From int32 ids, `[rows, 1]`, to those rows of `weight` in float32. A head of that weight shares its memory."""
    return lambda ids: weight.rows(ids[:, 0]).dequantize()


def best_of(y: Tensor, k: int, allowed: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """What `Best` makes of a linear layer's outputs."""
    if allowed is not None:
        bits = allowed[..., None] >> torch.arange(32, device=y.device) & 1
        y = y.masked_fill(bits.flatten(1)[:, : y.shape[1]] == 0, -torch.inf)
    values, indexes = y.sort(dim=1, descending=True, stable=True)
    return values[:, :k].masked_fill(y.isnan().any(dim=1, keepdim=True), torch.nan), indexes[:, :k]


def grouped(weights: Sequence[Weight], columns: Tensor | None) -> Grouped:
    """Experts: weights of one shape and form, but no codebooks. Returns `(x, choice) -> [rows * k, out]`.

    `choice` is `[rows, k]` int32, and result `r * k + j` comes from `weights[choice[r, j]]`. `x` has a row for each
    result, or one for each `k` of them. With `columns`, `[experts, in]` int32, input `i` of expert `e` is column
    `columns[e, i]` of `x`, or zero where that is -1; `x` then has any width.
    """
    linears = [linear(weight) for weight in weights]
    outputs = weights[0].shape[0]

    def apply(x: Tensor, choice: Tensor) -> Tensor:
        y, chosen = x.new_empty(choice.numel(), outputs), choice.flatten()
        for expert in chosen.unique().tolist():
            results = (chosen == expert).nonzero()[:, 0]
            rows = x[results // (len(y) // len(x))]
            y[results] = linears[expert](rows if columns is None else F.pad(rows, (0, 1))[:, columns[expert].long()])
        return y

    return apply


def _rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps) * weight


def add_norm(
    x: Tensor,
    residual: Tensor,
    weight: Tensor | None,
    eps: float,
    post_weight: Tensor | None = None,
    scale: float = 1.0,
    *,
    dtype: torch.dtype,
    rms_norm: Callable[[Tensor, Tensor, float], Tensor] = _rms_norm,
) -> Tensor:
    """`residual = (residual + x) * scale` in place. Returns its RMS norm in `dtype`, or without a `weight` a copy.

    With a `post_weight`, `x` is normed first. That is never rounded, since float16 may not hold it. For the same reason
    `x` may be float32 in any set. The weights are `[width]` float32.
    """
    residual += x if post_weight is None else rms_norm(x.float(), post_weight, eps)
    if scale != 1:
        residual *= scale
    return residual.to(dtype, copy=True) if weight is None else rms_norm(residual, weight, eps).to(dtype)


def rope(
    qkv: Tensor,
    rotation: Tensor,
    layout: CacheLayout,
    norm: Tensor | None,
    eps: float,
    rms_norm: Callable[[Tensor, Tensor, float], Tensor] = _rms_norm,
) -> None:
    """Rotate the query and key heads in place, pairing channel `i` with `i + head_size / 2`.

    A row of `qkv` holds all query heads, then the keys, then the values. `rotation` is `[rows, head_size]` float32:
    cosines, then sines. With `norm`, `[heads + kv_heads, head_size]` float32, each head is RMS-normed first. If it
    has `kv_heads` more rows, the value heads are normed too.
    """
    rotated, every_head = layout.heads + layout.kv_heads, qkv.view(len(qkv), -1, layout.head_size)
    heads, values = every_head[:, :rotated], every_head[:, rotated:]
    if norm is not None and len(norm) > rotated:
        values.copy_(rms_norm(values.float(), norm[rotated:], eps))
    first, second = (heads.float() if norm is None else rms_norm(heads.float(), norm[:rotated], eps)).chunk(2, dim=-1)
    cos, sin = rotation[:, None].chunk(2, dim=-1)
    heads.copy_(torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1))


def _clamped_swiglu(gate: Tensor, up: Tensor) -> Tensor:
    """gpt-oss's."""
    gate = gate.clamp(max=7)
    return gate * torch.sigmoid(1.702 * gate) * (up.clamp(-7, 7) + 1)


_GATED: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "silu_mul": lambda gate, up: F.silu(gate) * up,
    "gelu_tanh_mul": lambda gate, up: F.gelu(gate, approximate="tanh") * up,
    "sigmoid_mul": lambda gate, up: gate.sigmoid() * up,
    "clamped_swiglu": _clamped_swiglu,
}


def activate(name: str, gate_up: Tensor, computed_in: torch.dtype = torch.float32) -> Tensor:
    """The gated activation `name`, of the two halves of each row."""
    return _GATED[name](*gate_up.to(computed_in).chunk(2, dim=-1)).to(gate_up.dtype)


def cache_write(qkv: Tensor, cache: Tensor, layout: CacheLayout, batch: Batch) -> None:
    """Store the rows' keys and values in their raw blocks, and quantize each page that they fill."""
    fresh = keys_and_values(qkv, layout)
    raw, blocks = raw_view(cache, layout), batch.blocks.long()
    for span in batch.listed():
        page, start = divmod(span.position, PAGE)
        tokens = torch.arange(start, start + span.rows, device=qkv.device)
        holders = blocks[span.raw + tokens // layout.raw_tokens]
        raw[holders, tokens % layout.raw_tokens] = fresh[span.row : span.row + span.rows]
        if layout.bits and start + span.rows == PAGE:
            full = raw[blocks[span.raw : span.raw + PAGE // layout.raw_tokens]].flatten(0, 1)
            cache[blocks[span.history + page]] = quantize_pages(
                full[None], layout.bits, 0 if page else layout.raw_tokens
            )[0]


def attention(
    qkv: Tensor, cache: Tensor, layout: CacheLayout, batch: Batch, params: AttentionParams, sinks: Tensor | None = None
) -> Tensor:
    """Causal attention over the cache, which already holds this step's rows: `[rows, heads * head_size]`.

    `sinks`, `[heads]` float32, are learnt logits: each joins its head's softmax, and has no value. They have nothing to
    do with the tokens that a quantized cache keeps raw.
    """
    queries = qkv[:, : layout.heads * layout.head_size].float().unflatten(1, (layout.kv_heads, -1, layout.head_size))
    result = torch.zeros_like(queries)
    logits = None if sinks is None else sinks.view(layout.kv_heads, -1, 1, 1)
    for span, window in batch.windows(params.window):
        rows, first_page = slice(span.row, span.row + span.rows), span.first_page(window)
        keys, values = _visible(cache, layout, batch.blocks.long(), span, first_page).unbind(1)
        tokens = torch.arange(len(keys), device=qkv.device)
        age = tokens[-span.rows :, None] - tokens
        visible = (age >= 0) & (age < (window or len(keys)))
        scores = torch.einsum("qhgd,khd->hgqk", queries[rows], keys) * params.scale_for(layout.head_size)
        result[rows] = torch.einsum("hgqk,khd->qhgd", softmax(scores, visible, params.softcap, logits), values)
    return result.flatten(1).to(qkv.dtype)


def softmax(scores: Tensor, visible: Tensor, softcap: float, sinks: Tensor | None) -> Tensor:
    """The attention weights for scaled `scores`. `sinks` broadcast to one more column of them."""
    if softcap:
        scores = softcap * torch.tanh(scores / softcap)
    scores = scores.masked_fill(~visible, -torch.inf)
    if sinks is None:
        return scores.softmax(-1)
    return torch.cat([scores, sinks.expand_as(scores[..., :1])], dim=-1).softmax(-1)[..., :-1]


def causal_conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    states: Tensor,
    segments: Tensor,
    silu: bool,
    computed_in: torch.dtype = torch.float32,
) -> Tensor:
    """Convolve each channel over its sequence. `weight` is `[taps, width]`, and its last tap takes the current token.

    `weight` and `bias` are float32, and `segments` is `[n, 4]` int32. A state is the latest `taps - 1` rows of `x`.
    """
    y = x.new_zeros(x.shape, dtype=computed_in)
    for rows, state in _continued(states, segments):
        inputs = torch.cat([state.view(len(weight) - 1, x.shape[1]), x[rows].float()]).to(computed_in)
        count = rows.stop - rows.start
        for tap, factors in enumerate(weight):
            y[rows] += inputs[tap : tap + count] * factors
        state.copy_(inputs[count:].flatten())
    y = y if bias is None else y + bias
    return (F.silu(y) if silu else y).to(x.dtype)


def gated_delta_rule(
    qkv: Tensor,
    gates: Tensor,
    params: DeltaParams,
    states: Tensor,
    segments: Tensor,
    computed_in: torch.dtype = torch.float32,
) -> Tensor:
    """Linear attention as in Gated DeltaNet, and its gated RMS norm: `[rows, value_heads * value_size]`.

    A head's state maps keys to values. At each token it decays, and then what it gives for the key moves the share
    `beta` of the way to the value. A row of `gates` is the norm's gate `z`, then each head's `b`, then its `a`.
    """
    shape, heads = params.shape, params.value_heads
    qk = qkv[:, : -shape.value_width].to(computed_in).unflatten(1, (-1, params.key_size))
    qk = qk * torch.rsqrt(qk.square().sum(-1, keepdim=True) + UNIT_EPS)
    queries, keys = qk.float().repeat_interleave(heads // params.key_heads, dim=1)[..., None].chunk(2, dim=1)
    values = qkv[:, -shape.value_width :].float().unflatten(1, (heads, -1))
    z, b, a = gates.to(computed_in).split([shape.value_width, heads, heads], dim=1)
    betas, decays = b.sigmoid().float(), (-params.a_log.exp() * F.softplus(a + params.dt_bias)).exp().float()
    read = torch.zeros_like(values)
    for rows, flat in _continued(states, segments):
        state = flat.view(heads, params.key_size, params.value_size)
        for row in range(rows.start, rows.stop):
            state *= decays[row, :, None, None]
            delta = (values[row] - (state * keys[row]).sum(1)) * betas[row, :, None]
            state += keys[row] * delta[:, None]
            read[row] = (state * queries[row]).sum(1)
    normed = _rms_norm(read.to(computed_in) * params.key_size**-0.5, params.norm, params.eps)
    return (normed.flatten(1) * F.silu(z)).to(qkv.dtype)


def _continued(states: Tensor, segments: Tensor) -> Iterator[tuple[slice, Tensor]]:
    """Each segment's rows, and its target slot, which by then holds the state that they go on from."""
    for row, rows, source, target in map(Segment._make, segments.tolist()):
        if rows:
            states[target] = 0 if source < 0 else states[source]
            yield slice(row, row + rows), states[target]


def keep_packed(weight: Weight) -> Callable[[], Weight]:
    """A function that gives `weight` back, and meanwhile holds no more bits than the checkpoint does."""
    if isinstance(weight, QuantWeight):
        stored = replace(weight, codes=pack_codes(weight.codes, weight.bits))
        return lambda: replace(stored, codes=unpack_codes(stored.codes, stored.bits))
    if isinstance(weight, CodebookWeight):
        inputs, streamed = weight.shape[1], replace(weight, codes=_to_stream(weight.codes, weight.code_bits))
        return lambda: replace(streamed, codes=_from_stream(streamed.codes, streamed.code_bits, inputs))
    return lambda: weight


def _to_stream(codes: Tensor, bits: int) -> Tensor:
    """Each row's codes end to end in 32-bit words."""
    starts = torch.arange(codes.shape[1], device=codes.device) * bits
    shifted = (codes.long() & 0xFFFFFFFF) << starts % 32
    words = shifted.new_zeros(len(codes), codes.shape[1] * bits // 32 + 2)
    return words.index_add_(1, starts // 32, shifted).index_add_(1, starts // 32 + 1, shifted >> 32).int()


def _from_stream(words: Tensor, bits: int, count: int) -> Tensor:
    starts = torch.arange(count, device=words.device) * bits
    pairs = (words[:, :-1].long() & 0xFFFFFFFF) | words[:, 1:].long() << 32
    return (pairs[:, starts // 32] >> starts % 32 & (1 << bits) - 1).int()


def _visible(cache: Tensor, layout: CacheLayout, blocks: Tensor, span: Span, first_page: int) -> Tensor:
    """From `first_page` to the span's last row: `[tokens, key or value, kv_heads, head_size]` float32."""
    raw = raw_view(cache, layout)
    page, start = divmod(span.position, PAGE)
    own = raw[blocks[span.raw : span.raw + (start + span.rows - 1) // layout.raw_tokens + 1]]
    history = blocks[span.history + first_page : span.history + page]
    if layout.bits and len(history):
        past = dequantize_pages(cache[history], layout).flatten(0, 1)
        if not first_page:
            past[: layout.raw_tokens] = raw[span.sinks]
    else:
        past = raw[history].flatten(0, 1).float()
    return torch.cat([past, own.flatten(0, 1)[: start + span.rows].float()])
