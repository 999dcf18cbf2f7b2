"""Attention over the paged cache."""

from __future__ import annotations

import torch
from torch import Tensor

from nbinfer.model.layers.attention import Attention
from nbinfer.model.layers.scope import Scope
from nbinfer_engine.models.builder import Builder
from nbinfer_engine.models.interface import ForwardContext


class PagedAttention:
    def __init__(self, attention: Attention, scope: Scope, builder: Builder, cache: int) -> None:
        """`cache` is the layer's place among the model's caches."""
        spec = builder.tensors.stored.spec
        self._kernels, self._eps, self._params = builder.kernels, spec.norm_eps, attention.params
        self._cache, self._rope = cache, spec.ropes.index(attention.rope)
        self._layout = layout = attention.layout(scope)
        self._qkv = builder.linears.linear(*attention.qkv(scope))
        self._head_norm = None
        if attention.head_norms:
            queries, keys = map(builder.tensors.parameter, attention.norms(scope))
            self._head_norm = torch.cat([queries.expand(layout.heads, -1), keys.expand(layout.kv_heads, -1)])
        self._output = builder.row_parallel(attention.output(scope))

    def __call__(self, x: Tensor, context: ForwardContext) -> Tensor:
        kernels, layout, cache = self._kernels, self._layout, context.caches[self._cache]
        qkv, batch = self._qkv(x), context.batches[self._cache]
        kernels.rope(qkv, context.rotations[self._rope], layout, self._head_norm, self._eps)
        kernels.cache_write(qkv, cache, layout, batch)
        return self._output(kernels.attention(qkv, cache, layout, batch, self._params))
