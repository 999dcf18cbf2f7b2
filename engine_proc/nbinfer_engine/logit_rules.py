"""What happens to a row of logits before a token is drawn: the user's processors, the penalty, then the bans."""

from __future__ import annotations

import math
import pickle
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nbinfer.crash.last_words import LastWords, UserCall
from nbinfer.protocol import Settings
from nbinfer_engine.failures import fatal_kind
from nbinfer_engine.sequence import Sequence


class RowFailed(Exception):
    """One request cannot go on. The others can."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(message)
        self.code = code


def require_usable(best_logit: float) -> None:
    if not math.isfinite(best_logit):
        raise RowFailed(
            "invalid_logits",
            f"The model's logits hold {_flaw(best_logit)}. If float16 overflowed, use dtype='bfloat16' or 'float32'. "
            "If that does not help, the weights are probably damaged: download them again.",
        )


class LogitRules:
    def __init__(self, words: LastWords, folder: Path, vocab_size: int) -> None:
        self._words, self._folder, self._vocab_size = words, folder, vocab_size

    def rescores(self, sequence: Sequence) -> bool:
        """Whether it needs `apply`, on all logits. If not, drawing from the `allowed` tokens is the same."""
        return bool(sequence.task.settings and sequence.task.settings.processors) or (
            sequence.config.repetition_penalty != 1
        )

    def masks(self, sequence: Sequence) -> bool:
        """Whether `allowed` may be a mask, now or at a later token."""
        return bool(sequence.task.banned) or not sequence.may_stop

    def allowed(self, sequence: Sequence) -> Tensor | None:
        """A bit for each token that may come next, in int32 words on the CPU; None for all."""
        if not (banned := _banned_now(sequence)):
            return None
        bits = np.ones(-(-self._vocab_size // 32) * 32, dtype=bool)
        bits[banned] = False
        return torch.from_numpy(np.packbits(bits, bitorder="little").view(np.int32))

    def apply(self, sequence: Sequence, raw: Tensor) -> Tensor:
        """The row to draw from. `raw` stays as it is, for the log-probabilities."""
        settings, penalty = sequence.task.settings, sequence.config.repetition_penalty
        banned = _banned_now(sequence)
        assert settings is not None
        if not (settings.processors or penalty != 1 or banned):
            return raw
        logits = raw.clone()
        for processor in self._processors(sequence, settings):
            logits = self._call(processor, sequence, logits)
        if penalty != 1:
            seen = torch.tensor(list(set(sequence.tokens)), device=logits.device)
            values = logits[seen]
            logits[seen] = torch.where(values > 0, values / penalty, values * penalty)
        if banned:
            logits[banned] = -math.inf
        if not math.isfinite(best := float(logits.max())):
            raise RowFailed(
                "invalid_logits",
                f"The logits hold {_flaw(best)} after the penalty and the bans. Leave at least one token allowed by "
                "bad_words, bad_token_ids, min_new_tokens and your logits processors together.",
            )
        return logits

    def _processors(self, sequence: Sequence, settings: Settings) -> list[Callable[[Any, Any], Any]]:
        if sequence.processors is None and settings.processors:
            sys.path += [entry for entry in settings.import_path if entry not in sys.path]
            with self._user_code(sequence, "<unpickling>"):
                sequence.processors = pickle.loads(settings.processors)
        return sequence.processors or []

    def _call(self, processor: Callable[[Any, Any], Any], sequence: Sequence, logits: Tensor) -> Tensor:
        function = getattr(processor, "func", processor)  # look through functools.partial
        name = str(getattr(function, "__name__", type(function).__name__))[:200]
        with self._user_code(sequence, name):
            result = processor(torch.tensor(sequence.tokens, device=logits.device), logits)
            if not hasattr(result, "shape") or tuple(result.shape) != logits.shape:
                got = f"shape {tuple(result.shape)}" if hasattr(result, "shape") else type(result).__name__
                raise TypeError(f"it must return logits of shape {tuple(logits.shape)}, but returned {got}")
            # A copy, since the processor may return a tensor that it keeps.
            logits = torch.as_tensor(result).to(logits, copy=True)
            best = float(logits.max())  # on a GPU, this also brings the processor's faults to light
        if not math.isfinite(best):
            raise RowFailed(
                "invalid_logits",
                f"Your logits processor {name} returned logits with {_flaw(best)}. It must leave at least one finite "
                "value; to force a token, set the others to -inf.",
            )
        return logits

    @contextmanager
    def _user_code(self, sequence: Sequence, name: str) -> Iterator[None]:
        self._words.user_call.set(UserCall(sequence.task.id, name))
        self._words.mark()
        try:
            # Crash reports quote stderr, and what a user prints may be private.
            with redirect_stderr(sys.stdout):
                yield
        except BaseException as error:
            if fatal_kind(error):
                raise
            self._words.user_call.set(None)
            frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename != __file__]
            where = f" (line {frames[-1].lineno}, in {frames[-1].name})" if frames else ""
            message = f"Your logits processor {name} failed: {type(error).__name__}: {error}{where}"
            raise RowFailed("logits_processor_failed", message.encode(errors="replace").decode()) from None
        self._words.user_call.set(None)


def _banned_now(sequence: Sequence) -> list[int]:
    tokens = sequence.tokens
    banned = [word[-1] for word in sequence.task.banned if len(word) == 1 or tokens[1 - len(word) :] == word[:-1]]
    return banned if sequence.may_stop else banned + sequence.task.stop_ids


def _flaw(best_logit: float) -> str:
    return "NaN" if math.isnan(best_logit) else "+inf" if best_logit > 0 else "no finite value"
