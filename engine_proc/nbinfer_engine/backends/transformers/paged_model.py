"""A model of transformers behind the interface of nbinfer's own, so that the same executor runs both."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor

from nbinfer_engine.backends.transformers.attention import AttentionCall, PagedPass, Survey, Unfit, attending
from nbinfer_engine.backends.transformers.invariance import RowInvariant
from nbinfer_engine.models.interface import Embedded, ForwardContext
from nbinfer_engine.models.layers.rope import RotaryEmbedding
from nbinfer_kernels.interface import Best, KernelSet
from nbinfer_kernels.paging import CacheLayout


class PagedModel:
    ropes: Sequence[RotaryEmbedding] = ()  # the model's own code rotates, by the positions among the extras
    rope_switch = 0

    def __init__(self, model: Any, kernels: KernelSet, session_len: int) -> None:
        """The model's attention must be set to ours. Raises Unfit, or whatever the model's code does."""
        self._model, self._kernels = model, kernels
        self._decoder, self._embedding = model.get_decoder(), model.get_input_embeddings()
        self.mode: AbstractContextManager[Any] = RowInvariant() if kernels.deterministic else nullcontext()
        self.layouts: list[CacheLayout] = []  # for each of `calls`
        self.best: Best | None = None
        survey, tokens = Survey(session_len), torch.arange(3, 5, device=model.device)
        x, _, extras = self.embed(tokens, tokens - 3)
        with attending(survey):
            output = self._decode(x, **extras)
        if not survey.calls:
            raise Unfit("its code does not use transformers' attention interface")
        self.calls: list[AttentionCall] = survey.calls
        self._output_type, hidden = type(output), output.last_hidden_state.flatten(1)
        self.hidden_size = hidden.shape[1]
        # Rows so large that a cap on the logits would show.
        logits, head = self._through_the_model(hidden * 64), model.get_output_embeddings()
        self.vocab_size = logits.shape[1]
        self.has_plain_head = head is not None and getattr(head, "in_features", 0) == self.hidden_size
        self.has_plain_head = self.has_plain_head and head(hidden * 64).float().equal(logits)
        self._head = head if self.has_plain_head else self._through_the_model

    def embed(self, tokens: Tensor, positions: Tensor) -> Embedded:
        tokens, positions = tokens.long()[:, None], positions.long()[:, None]
        with self.mode:
            return Embedded(self._embedding(tokens)[:, 0], [], {"tokens": tokens, "positions": positions})

    def forward(self, x: Tensor, context: ForwardContext) -> Tensor:
        with attending(PagedPass(self._kernels, self.calls, self.layouts, context)):
            return self._decode(x, **context.extras).last_hidden_state.flatten(1).contiguous()

    def logits(self, hidden: Tensor) -> Tensor:
        return self._head(hidden).float()

    def _decode(self, x: Tensor, tokens: Tensor, positions: Tensor) -> Any:
        """Some models need the tokens beside their embeddings, and take only one of the two."""
        mask = torch.ones_like(tokens)  # without one, transformers would read the positions on the host
        with _returning(self._embedding, x[:, None]), self.mode:
            return self._decoder(input_ids=tokens, position_ids=positions, attention_mask=mask, use_cache=False)

    def _through_the_model(self, hidden: Tensor) -> Tensor:
        """Models scale, cap and mask their logits in their own ways."""
        tokens = hidden.new_zeros(len(hidden), 1, dtype=torch.long)
        with _returning(self._decoder, self._output_type(last_hidden_state=hidden[:, None])), self.mode:
            return self._model(input_ids=tokens, use_cache=False).logits[:, 0].float()


@contextmanager
def _returning(module: Any, result: Any) -> Iterator[None]:
    module.forward = lambda *arguments, **options: result
    try:
        yield
    finally:
        del module.forward
