"""The two ends of a model, which may share their weights."""

from __future__ import annotations

import torch
from torch import Tensor

from nbinfer_engine.models.builder import Builder
from nbinfer_kernels.interface import Best


class EmbeddingAndHead:
    def __init__(self, builder: Builder) -> None:
        stored, self._spec, self._dtype = builder.tensors.stored, builder.spec, builder.kernels.dtype
        self._look_up, self._head, self._best_outputs = builder.linears.ends(stored.embedding, stored.head)
        self.best: Best | None = self._best_logits if self._best_outputs else None

    def embed(self, tokens: Tensor) -> Tensor:
        """Scaled embeddings stay in float32, since they, and the images among them, may overflow float16."""
        x, scale = self._look_up(tokens), self._spec.embedding_scale
        return x.to(self._dtype) if scale == 1 else x.float() * scale

    def logits(self, hidden: Tensor) -> Tensor:
        return self._as_logits(self._head(hidden).float())

    def _best_logits(self, hidden: Tensor, count: int, allowed: Tensor | None) -> tuple[Tensor, Tensor]:
        assert self._best_outputs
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
