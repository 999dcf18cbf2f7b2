"""Attention over the paged cache."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from nbinfer.model.layers.attention import Attention
from nbinfer.model.layers.scope import Scope, channels
from nbinfer.model.packing import take
from nbinfer_engine.models.builder import Builder
from nbinfer_engine.models.interface import ForwardContext
from nbinfer_kernels.interface import Linear

QUERY_SCALES = "query_scales"  # among a step's extras


class PagedAttention:
    def __init__(self, attention: Attention, scope: Scope, builder: Builder, cache: int) -> None:
        """`cache` is the place of the one that it reads, among the model's caches."""
        self._attention, self._kernels, self._eps = attention, builder.kernels, builder.spec.norm_eps
        self._cache, self._rope = cache, builder.spec.ropes.index(attention.rope) if attention.rope else None
        self._layout, self._params = attention.layout(scope), attention.params
        self._qkv = _qkv(attention, scope, builder)
        self._head_norm = _head_norm(attention, scope, builder) if attention.qk_norm == "head" else None
        self._gate = builder.linears.linear(attention.gate(scope)) if attention.gated else None
        self._sinks = None
        if attention.sinks:
            scores = builder.tensors.parameter(attention.sink_scores(scope))
            self._sinks = take(scores, 0, attention.own_heads(scope).queries).clone()
        self._output = builder.row_parallel(attention.output(scope))

    def __call__(self, x: Tensor, context: ForwardContext) -> Tensor:
        kernels, layout = self._kernels, self._layout
        qkv, cache, batch = self._qkv(x), context.caches[self._cache], context.batches[self._cache]
        if self._rope is not None:
            kernels.rope(qkv, context.rotations[self._rope], layout, self._head_norm, self._eps)
        if QUERY_SCALES in context.extras:
            qkv[:, : layout.heads * layout.head_size].mul_(context.extras[QUERY_SCALES])
        if self._attention.shared_cache is None:
            kernels.cache_write(qkv, cache, layout, batch)
        if self._attention.bidirectional_images and context.image_batches:
            batch = context.image_batches[self._cache]
        y = kernels.attention(qkv, cache, layout, batch, self._params, self._sinks)
        return self._output(kernels.sigmoid_mul(torch.cat([self._gate(x), y], dim=1)) if self._gate else y)


def _qkv(attention: Attention, scope: Scope, builder: Builder) -> Linear:
    """Gives rows as the kernels take them: this rank's query heads, then its keys, then its values."""
    layout, projections = attention.layout(scope), attention.qkv(scope)
    if attention.shared_cache is not None:
        queries, unused = builder.linears.linear(*projections), 2 * layout.kv_heads * layout.head_size
        return lambda x: F.pad(queries(x), (0, unused))
    if attention.qk_norm != "whole":
        return builder.linears.linear(*projections)
    q, k, v = map(builder.linears.linear, projections)
    q_norm, k_norm = (builder.rms_norm(builder.tensors.parameter(norm)) for norm in attention.norms(scope))
    q_own, k_own = (channels(heads, layout.head_size) for heads in attention.own_heads(scope))
    return lambda x: torch.cat([take(q_norm(q(x)), 1, q_own), take(k_norm(k(x)), 1, k_own), v(x)], dim=1)


def _head_norm(attention: Attention, scope: Scope, builder: Builder) -> Tensor:
    """A weight for each head that is normed."""
    assert attention.rope  # its kernel does the norming
    layout, order = attention.layout(scope), attention.rope.channel_order()
    weights = [take(builder.tensors.parameter(norm), 0, order) for norm in attention.norms(scope)]
    counts = [layout.heads, layout.kv_heads] + [layout.kv_heads] * attention.value_norm
    weights += [torch.ones_like(weights[0])] * (len(counts) - len(weights))
    return torch.cat([weight.expand(count, -1) for weight, count in zip(weights, counts, strict=True)])
