"""The one decoder that every native architecture describes itself to, or one rank's part of it."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from nbinfer.model.plan import LayerPlan
from nbinfer_engine.loading.reader import Checkpoint
from nbinfer_engine.models.layers.mlp import Loader, load_mlp
from nbinfer_engine.models.layers.rope import rotation_table
from nbinfer_engine.models.shard import Shard
from nbinfer_kernels.interface import Best, KernelSet
from nbinfer_kernels.paging import Batch, CacheLayout


class Layer:
    def __init__(
        self, checkpoint: Checkpoint, kernels: KernelSet, loader: Loader, layout: CacheLayout, plan: LayerPlan
    ) -> None:
        self.attention_norm = checkpoint.norm(plan.attention_norm)
        self.qkv = loader.linear(*plan.qkv)
        self.head_norm = None
        if plan.head_norms:
            norms = zip(plan.head_norms, (layout.heads, layout.kv_heads), strict=True)
            self.head_norm = torch.cat([checkpoint.norm(name).expand(heads, -1) for name, heads in norms])
        self.output = loader.linear(plan.output)
        self.mlp_norm = checkpoint.norm(plan.mlp_norm)
        self.mlp = load_mlp(checkpoint, kernels, loader, plan)


class Decoder:
    """Only rank 0 has the embedding and the head."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        kernels: KernelSet,
        loader: Loader,
        layout: CacheLayout,
        max_length: int,
        shard: Shard,
    ) -> None:
        stored = checkpoint.stored
        self.layout, self._kernels, self._spec, self._sum_across = layout, kernels, stored.spec, shard.sum_across
        self.rotations = rotation_table(stored.spec, max_length).to(checkpoint.device)
        self._last_prompt = self.rotations[:0]  # each chunk of a prompt asks again
        self.best: Best | None = None
        # The largest tensors load first, while there is the most room for their temporary copies.
        if shard.rank == 0:
            self._load_ends(checkpoint, loader)
        plans = stored.layers(shard.rank, shard.ranks)
        self._layers = [Layer(checkpoint, kernels, loader, layout, plan) for plan in plans]
        self._final_norm = checkpoint.norm(stored.names.final_norm)

    def embed(self, tokens: Tensor) -> Tensor:
        return self._embedding.index_select(0, tokens).to(self._kernels.dtype)

    def prompt_rotations(self, length: int) -> Tensor | None:
        """Those of a whole prompt, where dynamic rope makes them differ from `rotations`."""
        if self._spec.rope["rope_type"] != "dynamic" or length <= self._spec.trained_length:
            return None
        if len(self._last_prompt) != length:
            self._last_prompt = rotation_table(self._spec, length, at_once=True).to(self.rotations.device)
        return self._last_prompt

    def layers(self, x: Tensor, rotation: Tensor, batch: Batch, caches: Sequence[Tensor]) -> Tensor:
        """The normed hidden state of each row: `[rows, hidden_size]`."""
        kernels, layout, eps, sum_across = self._kernels, self.layout, self._spec.norm_eps, self._sum_across
        residual = torch.zeros_like(x, dtype=torch.float32)
        for layer, cache, window in zip(self._layers, caches, self._spec.windows, strict=True):
            qkv = layer.qkv(kernels.add_norm(x, residual, layer.attention_norm, eps))
            kernels.rope(qkv, rotation, layout, layer.head_norm, eps)
            kernels.cache_write(qkv, cache, layout, batch)
            x = sum_across(layer.output(kernels.attention(qkv, cache, layout, batch, window)))
            x = sum_across(layer.mlp(kernels.add_norm(x, residual, layer.mlp_norm, eps)))
        return kernels.add_norm(x, residual, self._final_norm, eps)

    def logits(self, hidden: Tensor) -> Tensor:
        return self._head(hidden).float()

    def _load_ends(self, checkpoint: Checkpoint, loader: Loader) -> None:
        stored, kernels = checkpoint.stored, self._kernels
        head = embedding = checkpoint.float_weight(stored.embedding)
        self._embedding = embedding.values
        if not stored.is_float(stored.head.name):
            self._head = loader.plain(stored.head)
            return
        if stored.head != stored.embedding:
            head = checkpoint.float_weight(stored.head)
            # Quantizers often save a copy of a tied head, and a fine-tune may have trained it apart.
            if self._spec.tied_embeddings and head.bias is None and head.values.equal(embedding.values):
                head = embedding
        self._head = kernels.linear(head)
        self.best = kernels.best(head) if kernels.best else None
