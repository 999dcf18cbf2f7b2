"""What happens to rows of logits before tokens are drawn: the grammar, the user's processors, penalties, bans."""

from __future__ import annotations

import math
from collections import Counter

import torch
from torch import Tensor

from nbinfer.config.generation import is_constrained
from nbinfer_engine.diagnostics.failures import RowFailed, logits_flaw
from nbinfer_engine.sampling.processors import Processors
from nbinfer_engine.sampling.token_masks import TokenMasks
from nbinfer_engine.scheduling.sequence import Sequence
from nbinfer_kernels.transfers import upload


def require_usable(best_logit: float) -> None:
    if not math.isfinite(best_logit):
        raise RowFailed(
            "invalid_logits",
            f"The model's logits hold {logits_flaw(best_logit)}. If float16 overflowed, use dtype='bfloat16' or "
            "'float32', and no quant_policy. If that does not help, the weights are probably damaged: download them "
            "again.",
        )


def require_some_left(best_logit: float) -> None:
    if not math.isfinite(best_logit):
        raise RowFailed(
            "invalid_logits",
            f"The logits hold {logits_flaw(best_logit)} after the penalties and the bans. Leave at least one token "
            "allowed by bad_words, bad_token_ids, min_new_tokens, response_format and your logits processors together.",
        )


class LogitRules:
    def __init__(self, masks: TokenMasks, processors: Processors) -> None:
        self.masks, self._processors = masks, processors

    def rescores(self, sequence: Sequence) -> bool:
        """Whether it needs `apply`, on all logits. If not, drawing from the allowed tokens is the same."""
        config = sequence.config
        penalizes = config.repetition_penalty != 1 or config.presence_penalty or config.frequency_penalty
        return bool(_has_processors(sequence) or penalizes or config.logit_bias)

    def allowed(self, sequences: list[Sequence], failures: dict[Sequence, RowFailed]) -> Tensor | None:
        """Their masks as one tensor, or None if all tokens are allowed. Adds to `failures`."""
        masks: dict[Sequence, Tensor] = {}
        for sequence in sequences:
            try:
                if (mask := self.masks.allowed(sequence)) is not None:
                    masks[sequence] = mask
            except RowFailed as error:
                failures[sequence] = error
        if not masks:
            return None
        everything = torch.full_like(next(iter(masks.values())), -1)
        return torch.stack([masks.get(sequence, everything) for sequence in sequences])

    def apply(self, sequences: list[Sequence], raw: Tensor, failures: dict[Sequence, RowFailed]) -> Tensor:
        """The rows to draw from; `raw` stays as it is. Adds to `failures`. Only processors wait for the device."""
        allowed = self.allowed(sequences, failures)
        barred = None if allowed is None else _barred(allowed, raw)
        if not any(map(self.rescores, sequences)):
            return raw if barred is None else raw.masked_fill(barred, -math.inf)
        logits = raw.clone()
        for row, sequence in enumerate(sequences):
            try:
                _require_known_biases(sequence, logits.shape[1])
                if _has_processors(sequence) and sequence not in failures:
                    require_usable(float(raw[row].max()))  # a fault of the step must not surface in the user's code
                    if barred is not None and is_constrained(sequence.config):
                        logits[row].masked_fill_(barred[row], -math.inf)  # so that processors see what is left
                    logits[row] = self._processors.apply(sequence, logits[row].clone())
            except RowFailed as error:
                failures[sequence] = error
        starts = {each: row * logits.shape[1] for row, each in enumerate(sequences) if each not in failures}
        _penalize_repetition(starts, logits.view(-1))
        _shift(starts, logits.view(-1))
        return logits if barred is None else logits.masked_fill_(barred, -math.inf)


def _has_processors(sequence: Sequence) -> bool:
    return bool(sequence.task.settings and sequence.task.settings.processors)


def _require_known_biases(sequence: Sequence, vocabulary: int) -> None:
    if (highest := max(map(int, sequence.config.logit_bias or ()), default=0)) >= vocabulary:
        message = f"logit_bias holds {highest}, which is outside the vocabulary (0 to {vocabulary - 1})."
        raise RowFailed("invalid_config", message)


def _penalize_repetition(starts: dict[Sequence, int], logits: Tensor) -> None:
    """`logits` holds the rows end to end, and `starts` says where each begins."""
    places: list[int] = []
    penalties: list[float] = []
    for sequence, start in starts.items():
        if sequence.config.repetition_penalty != 1:
            places += [start + token for token in set(sequence.tokens)]
            penalties += [sequence.config.repetition_penalty] * (len(places) - len(penalties))
    if places:
        seen, penalty = upload(places, logits.device), upload(penalties, logits.device, logits.dtype)
        values = logits.index_select(0, seen)
        logits.index_copy_(0, seen, torch.where(values > 0, values / penalty, values * penalty))


def _shift(starts: dict[Sequence, int], logits: Tensor) -> None:
    shifts: dict[int, float] = {}
    for sequence, start in starts.items():
        config = sequence.config
        shifts |= {start + int(token): bias for token, bias in (config.logit_bias or {}).items()}
        if sequence.generated and (config.presence_penalty or config.frequency_penalty):
            for token, count in Counter(sequence.tokens[-sequence.generated :]).items():
                penalty = config.presence_penalty + config.frequency_penalty * count
                shifts[start + token] = shifts.get(start + token, 0) - penalty
    if shifts:
        places = upload(list(shifts), logits.device)
        amounts = upload(list(shifts.values()), logits.device, logits.dtype)
        logits.index_add_(0, places, amounts)


def _barred(allowed: Tensor, logits: Tensor) -> Tensor:
    bits = upload([1 << place for place in range(8)], logits.device, torch.uint8)
    return (upload(allowed.view(torch.uint8), logits.device)[..., None] & bits).flatten(1)[:, : logits.shape[1]] == 0
