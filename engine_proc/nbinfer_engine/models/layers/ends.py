"""The two ends of a model, which may share their weights."""

from __future__ import annotations

import torch
from torch import Tensor

from nbinfer_engine.models.builder import Builder
from nbinfer_kernels.interface import Best


class EmbeddingAndHead:
    def __init__(self, builder: Builder) -> None:
        tensors, stored, kernels = builder.tensors, builder.tensors.stored, builder.kernels
        self._spec, self._dtype = builder.spec, kernels.dtype
        self.best: Best | None = None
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
        if kernels.best:
            self._best_outputs, self.best = kernels.best(head), self._best_logits

    def embed(self, tokens: Tensor) -> Tensor:
        """Scaled embeddings stay in float32, since they, and the images among them, may overflow float16."""
        x, scale = self._embedding.index_select(0, tokens), self._spec.embedding_scale
        return x.to(self._dtype) if scale == 1 else x.float() * scale

    def logits(self, hidden: Tensor) -> Tensor:
        return self._as_logits(self._head(hidden).float())

    def _best_logits(self, hidden: Tensor, count: int, allowed: Tensor | None) -> tuple[Tensor, Tensor]:
        outputs, tokens = self._best_outputs(hidden, count, allowed)
        return self._as_logits(outputs), tokens

    def _as_logits(self, outputs: Tensor) -> Tensor:
        """Scaling and capping keep the outputs' order. An infinity stays one, so that its request fails."""
        if self._spec.logit_scale != 1:
            outputs = outputs * self._spec.logit_scale
        if not (cap := self._spec.logit_softcap):
            return outputs
        # On a CPU, torch's vector code and its scalar tails round differently. In float64 that does not show.
        wide = outputs if outputs.is_cuda else outputs.double()
        return torch.where(outputs.isfinite(), (wide / cap).tanh_().mul_(cap).float(), outputs)
