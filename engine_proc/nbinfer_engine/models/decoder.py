"""The one decoder, which runs any list of layer descriptions, or one rank's share of it."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import count
from typing import NamedTuple

import torch
from torch import Tensor

from nbinfer.model.layers.attention import Attention
from nbinfer.model.layers.mlp import Experts, Mlp
from nbinfer.model.layers.scope import Scope
from nbinfer.model.spec import Part
from nbinfer_engine.models.builder import Builder, Module
from nbinfer_engine.models.interface import Embedded, ForwardContext
from nbinfer_engine.models.layers.attention import PagedAttention
from nbinfer_engine.models.layers.mlp import GatedMlp, MixtureOfExperts
from nbinfer_engine.models.layers.rope import RotaryEmbedding
from nbinfer_kernels.interface import Best
from nbinfer_kernels.paging import PAGE, Batch, Span


class LoadedBlock(NamedTuple):
    norm: Tensor
    module: Module


class Decoder:
    """Only rank 0 has the embedding and the head."""

    def __init__(self, builder: Builder, scope: Scope, max_length: int) -> None:
        tensors, stored = builder.tensors, builder.tensors.stored
        self._kernels, self._spec = builder.kernels, stored.spec
        self.cache = stored.spec.cache(scope)
        self.ropes = [RotaryEmbedding(rope, max_length, tensors.device) for rope in stored.spec.ropes]
        self.best: Best | None = None
        # The largest tensors load first, while there is the most room for their temporary copies.
        if scope.rank == 0:
            self._load_ends(builder)
        self._blocks, caches = list[LoadedBlock](), count()
        for block, within in stored.spec.blocks(stored.spelt(scope)):
            norm = tensors.parameter(within.norm(block.norm))
            self._blocks.append(LoadedBlock(norm, _build(block.part, within, builder, caches)))
        self._final_norm = tensors.parameter(stored.final_norm)

    def embed(self, tokens: Tensor, positions: Tensor) -> Embedded:
        x, scale = self._embedding.index_select(0, tokens).to(self._kernels.dtype), self._spec.embedding_scale
        return Embedded(
            x if scale == 1 else x * scale, [rope.table.index_select(0, positions) for rope in self.ropes], {}
        )

    def forward(self, x: Tensor, context: ForwardContext) -> Tensor:
        add_norm, eps = self._kernels.add_norm, self._spec.norm_eps
        residual = torch.zeros_like(x, dtype=torch.float32)
        for norm, module in self._blocks:
            x = module(add_norm(x, residual, norm, eps), context)
        return add_norm(x, residual, self._final_norm, eps)

    def forward_prompt(self, embedded: Embedded) -> Tensor:
        """One whole prompt, in a plain cache of its own."""
        length, device = len(embedded.x), embedded.x.device
        starts = range(0, length, PAGE)
        spans = [Span(start, min(PAGE, length - start), start, 0, page, 0) for page, start in enumerate(starts)]
        pages = torch.arange(len(spans), dtype=torch.int32, device=device)
        shapes = ((len(spans), layout.kv_heads, layout.block_bytes) for layout in self.cache.layouts)
        caches = [pages.new_empty(shape, dtype=torch.uint8) for shape in shapes]
        batch = Batch(torch.tensor(spans, dtype=torch.int32), pages, 0)
        return self.forward(
            embedded.x, ForwardContext(embedded.rotations, embedded.extras, caches, [batch] * len(caches))
        )

    def logits(self, hidden: Tensor) -> Tensor:
        return self._head(hidden).float()

    def _load_ends(self, builder: Builder) -> None:
        tensors, stored, kernels = builder.tensors, builder.tensors.stored, self._kernels
        head = embedding = tensors.float_weight(stored.embedding)
        self._embedding = embedding.values
        if not stored.is_float(stored.head.name):
            self._head = builder.linears.plain(stored.head)
            return
        if stored.head != stored.embedding:
            head = tensors.float_weight(stored.head)
            # Quantizers often save a copy of a tied head, and a fine-tune may have trained it apart.
            if self._spec.tied_embeddings and head.bias is None and head.values.equal(embedding.values):
                head = embedding
        self._head = kernels.linear(head)
        self.best = kernels.best(head) if kernels.best else None


def _build(part: Part, scope: Scope, builder: Builder, caches: Iterator[int]) -> Module:
    match part:
        case Attention():
            return PagedAttention(part, scope, builder, next(caches))
        case Mlp():
            return GatedMlp(part, scope, builder)
        case Experts():
            return MixtureOfExperts(part, scope, builder)
