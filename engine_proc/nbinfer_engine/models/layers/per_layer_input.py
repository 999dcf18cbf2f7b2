"""Gemma 4's per-layer embeddings."""

from __future__ import annotations

from functools import partial

import torch
from torch import Tensor

from nbinfer.model.layers.per_layer_input import PerLayerEmbedding, PerLayerInput
from nbinfer.model.layers.scope import Scope
from nbinfer_engine.models.builder import Builder
from nbinfer_engine.models.interface import ForwardContext
from nbinfer_kernels import reference
from nbinfer_kernels.interface import Linear

PER_LAYER = "per_layer"  # among a step's extras: `[rows, layers * size]`


class PerLayerVectors:
    def __init__(self, embedding: PerLayerEmbedding, scope: Scope, builder: Builder) -> None:
        self._size, self._hidden_size, self._dtype = embedding.size, scope.hidden_size, builder.kernels.dtype
        self._projection = builder.linears.linear(embedding.projection(scope))
        self._norm = builder.rms_norm(builder.tensors.parameter(embedding.norm(scope)))
        if scope.rank == 0:
            self._table = builder.linears.embedding(embedding.table(scope))
            rows = [embedding.stand_ins.get(token, token) for token in range(builder.spec.vocab_size)]
            self._rows = torch.tensor(rows, device=builder.tensors.device)

    def look_up(self, tokens: Tensor) -> Tensor:
        return self._table(self._rows.index_select(0, tokens)).float() * self._size**0.5

    def mixed_with(self, looked_up: Tensor, x: Tensor) -> Tensor:
        """`x` are the main embeddings, with any images in their places."""
        projected = self._projection((x * self._hidden_size**-0.5).to(self._dtype))
        return ((self._norm(projected.view(-1, self._size)).view(len(x), -1) + looked_up) * 0.5**0.5).to(self._dtype)


class PerLayerGate:
    def __init__(self, part: PerLayerInput, scope: Scope, builder: Builder) -> None:
        self._own = slice(part.layer * part.size, (part.layer + 1) * part.size)
        self._activation = getattr(builder.kernels, part.activation)
        self._wide_activation = partial(reference.activate, part.activation)
        self._gate, self._projection = map(builder.linears.linear, (part.gate(scope), part.projection(scope)))

    def __call__(self, x: Tensor, context: ForwardContext) -> Tensor:
        vector = context.extras[PER_LAYER][:, self._own]
        if x.dtype != torch.float16 or context.residual is None:
            return self._projection(self._activation(torch.cat([self._gate(x), vector], dim=1)))
        # No norm comes before this part, so its numbers are as large as the residual stream's.
        gate_and_vector = torch.cat([_within_float16(self._gate, context.residual), vector], dim=1)
        return _within_float16(self._projection, self._wide_activation(gate_and_vector))


def _within_float16(linear: Linear, x: Tensor) -> Tensor:
    """From float32 to float32, for a layer with no bias."""
    unit = x.abs().amax(dim=1, keepdim=True).clamp_min(1e-20) / 16
    return linear((x / unit).half()).float() * unit
