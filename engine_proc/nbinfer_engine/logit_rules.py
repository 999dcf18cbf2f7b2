"""What happens to a row of logits before a token is drawn: the grammar, the user's processors, penalties, bans."""

from __future__ import annotations

import math
from collections import Counter

import numpy as np
import torch
from torch import Tensor

from nbinfer.config.generation import is_constrained
from nbinfer_engine.failures import RowFailed, logits_flaw
from nbinfer_engine.processors import Processors
from nbinfer_engine.sequence import Sequence
from nbinfer_engine.token_masks import TokenMasks


def require_usable(best_logit: float) -> None:
    if not math.isfinite(best_logit):
        raise RowFailed(
            "invalid_logits",
            f"The model's logits hold {logits_flaw(best_logit)}. If float16 overflowed, use dtype='bfloat16' or "
            "'float32'. If that does not help, the weights are probably damaged: download them again.",
        )


class LogitRules:
    def __init__(self, masks: TokenMasks, processors: Processors) -> None:
        self.masks, self._processors = masks, processors

    def rescores(self, sequence: Sequence) -> bool:
        """Whether it needs `apply`, on all logits. If not, drawing from the `allowed` tokens is the same."""
        settings, config = sequence.task.settings, sequence.config
        penalizes = config.repetition_penalty != 1 or config.presence_penalty or config.frequency_penalty
        return bool((settings and settings.processors) or penalizes or config.logit_bias)

    def apply(self, sequence: Sequence, raw: Tensor) -> Tensor:
        """The row to draw from. `raw` stays as it is, for the log-probabilities."""
        mask = self.masks.allowed(sequence)
        barred = None if mask is None else _barred(mask, raw)
        if not self.rescores(sequence):
            return raw if barred is None else raw.masked_fill(barred, -math.inf)
        logits = raw.clone()
        if barred is not None and is_constrained(sequence.config):
            logits.masked_fill_(barred, -math.inf)  # so that processors see what is left
        logits = self._processors.apply(sequence, logits)
        _penalize(sequence, logits)
        if barred is not None:
            logits.masked_fill_(barred, -math.inf)
        if not math.isfinite(best := float(logits.max())):
            raise RowFailed(
                "invalid_logits",
                f"The logits hold {logits_flaw(best)} after the penalties and the bans. Leave at least one token "
                "allowed by bad_words, bad_token_ids, min_new_tokens, response_format and your logits processors "
                "together.",
            )
        return logits


def _penalize(sequence: Sequence, logits: Tensor) -> None:
    config = sequence.config
    if (penalty := config.repetition_penalty) != 1:
        seen = torch.tensor(list(set(sequence.tokens)), device=logits.device)
        values = logits[seen]
        logits[seen] = torch.where(values > 0, values / penalty, values * penalty)
    shifts = {int(token): bias for token, bias in (config.logit_bias or {}).items()}
    if (highest := max(shifts, default=0)) >= len(logits):
        message = f"logit_bias holds {highest}, which is outside the vocabulary (0 to {len(logits) - 1})."
        raise RowFailed("invalid_config", message)
    if sequence.generated and (config.presence_penalty or config.frequency_penalty):
        for token, count in Counter(sequence.tokens[-sequence.generated :]).items():
            shifts[token] = shifts.get(token, 0) - config.presence_penalty - config.frequency_penalty * count
    if shifts:
        logits[list(shifts)] += logits.new_tensor(list(shifts.values()))


def _barred(mask: Tensor, logits: Tensor) -> Tensor:
    bits = np.unpackbits(~mask.numpy().view(np.uint8), count=len(logits), bitorder="little")
    return torch.from_numpy(bits.view(bool)).to(logits.device)
