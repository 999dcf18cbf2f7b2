"""Finding out, on a few tokens, how far a model can be batched: some ignore padding, or keep state outside a cache."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nbinfer_engine.backends.transformers import caches
from nbinfer_engine.backends.transformers.loading import cannot
from nbinfer_engine.backends.transformers.padded_batch import PaddedBatch
from nbinfer_engine.diagnostics.failures import fatal_kind

_PROMPTS = ([11, 5, 17, 8, 13, 6, 9], [7, 12, 10], [14, 16, 15, 18, 4])
_NEXT = 19
_TOLERANCES = {torch.float32: 1e-3, torch.float16: 0.03, torch.bfloat16: 0.15}  # of the logits' spread


class Abilities(NamedTuple):
    batches: bool  # prompts that start together can run together
    joins: bool  # and later ones can join them
    scores: bool  # each column's logits are those of the next token, from the tokens up to there
    vocab_size: int
    token_bytes: int


def try_out(model: Any, dtype: torch.dtype) -> Abilities:
    """`dtype` says how coarsely its linear layers may round."""
    expected = []
    try:
        for prompt in _PROMPTS:
            batch = PaddedBatch(model, [prompt])
            batch.prefill()
            expected.append(batch.advance([_NEXT])[0].float())
    except Exception as error:  # a model's own code can raise anything
        if fatal_kind(error):
            raise
        raise cannot("generate with this model", error) from None

    def agrees(run: Callable[[], Tensor], expect: Callable[[], Tensor]) -> bool:
        try:
            wanted = expect().float().clamp(min=-1e4)  # some models mask tokens with the lowest float
            difference = run().float().clamp(min=-1e4) - wanted
        except Exception as error:
            if fatal_kind(error):
                raise
            return False
        return bool((difference.std(dim=1) <= _TOLERANCES[dtype] * wanted.std(dim=1)).all())

    alone = torch.stack(expected)
    batches = agrees(lambda: _padded_and_interrupted(model), lambda: alone[[1, 2]])
    joins = batches and batch.is_joinable and agrees(lambda: _joined(model), lambda: alone[[1, 2, 0]])
    scores = agrees(lambda: _before(model, _NEXT), lambda: _before(model, _NEXT + 1))
    return Abilities(batches, joins, scores, len(expected[0]), caches.token_bytes(batch.cache))


def _before(model: Any, last: int) -> Tensor:
    """The logits of the columns before `last`, which must not depend on it. Raises if the model leaves some out."""
    prompt = _PROMPTS[0]
    return PaddedBatch(model, [[*prompt, last]]).prefill(len(prompt) + 1)[0, list(range(len(prompt)))]


def _padded_and_interrupted(model: Any) -> Tensor:
    batch = PaddedBatch(model, list(_PROMPTS))
    batch.prefill()
    PaddedBatch(model, [_PROMPTS[0][::-1]] * 2).prefill()
    batch.keep([1, 2])
    return batch.advance([_NEXT] * 2)


def _joined(model: Any) -> Tensor:
    first, second = PaddedBatch(model, list(_PROMPTS)), PaddedBatch(model, [_PROMPTS[0]])
    first.prefill()
    second.prefill()
    first.keep([1, 2])
    first.join([])
    first.join([second])
    return first.advance([_NEXT] * 3)
