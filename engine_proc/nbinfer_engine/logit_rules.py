"""What happens to a row of logits before a token is drawn: the grammar, the user's processors, penalties, bans."""

from __future__ import annotations

import math
import pickle
import sys
import traceback
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nbinfer.config.generation import is_constrained
from nbinfer.crash.last_words import LastWords, UserCall
from nbinfer.protocol import Settings
from nbinfer.text.tokenizer import Tokenizer
from nbinfer_engine.failures import fatal_kind
from nbinfer_engine.grammar import GrammarFailed, Grammars, Mask, mask_of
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
    def __init__(self, words: LastWords, folder: Path, vocab_size: int, trust_remote_code: bool = False) -> None:
        self._words, self._folder, self._vocab_size = words, folder, vocab_size
        self._trust_remote_code = trust_remote_code
        self._all_tokens = mask_of(np.ones(vocab_size, dtype=bool))

    def rescores(self, sequence: Sequence) -> bool:
        """Whether it needs `apply`, on all logits. If not, drawing from the `allowed` tokens is the same."""
        settings, config = sequence.task.settings, sequence.config
        penalizes = config.repetition_penalty != 1 or config.presence_penalty or config.frequency_penalty
        return bool((settings and settings.processors) or penalizes or config.logit_bias)

    def masks(self, sequence: Sequence) -> bool:
        """Whether `allowed` may be a mask, now or at a later token."""
        return bool(sequence.task.banned) or not sequence.may_stop or is_constrained(sequence.config)

    def allowed(self, sequence: Sequence) -> Tensor | None:
        """A bit for each token that may come next, in int32 words on the CPU; None for all."""
        banned = _banned_now(sequence)
        if is_constrained(sequence.config):
            mask = self._grammar_mask(sequence, banned)
        elif banned := banned + ([] if sequence.may_stop else sequence.task.stop_ids):
            mask = _changed(self._all_tokens.copy(), banned, allow=False)
        else:
            return None
        if not mask.any():
            cause = "response_format or choices" if is_constrained(sequence.config) else "min_new_tokens"
            raise RowFailed(
                "invalid_logits",
                f"After {sequence.generated} tokens, no token is left that {cause}, bad_words and bad_token_ids all "
                "allow. Leave at least one token allowed: ban less.",
            )
        return torch.from_numpy(mask.view(np.int32))

    def closes(self, sequence: Sequence) -> bool:
        """Whether its latest token has completed a value that nothing can follow."""
        return is_constrained(sequence.config) and self._grammars.is_closed(sequence)

    def apply(self, sequence: Sequence, raw: Tensor) -> Tensor:
        """The row to draw from. `raw` stays as it is, for the log-probabilities."""
        settings, mask = sequence.task.settings, self.allowed(sequence)
        assert settings is not None
        barred = None if mask is None else _barred(mask, raw)
        if not self.rescores(sequence):
            return raw if barred is None else raw.masked_fill(barred, -math.inf)
        logits = raw.clone()
        if barred is not None and is_constrained(sequence.config):
            logits.masked_fill_(barred, -math.inf)  # so that processors see what is left
        for processor in self._processors(sequence, settings):
            logits = self._call(processor, sequence, logits)
        _penalize(sequence, logits)
        if barred is not None:
            logits.masked_fill_(barred, -math.inf)
        if not math.isfinite(best := float(logits.max())):
            raise RowFailed(
                "invalid_logits",
                f"The logits hold {_flaw(best)} after the penalties and the bans. Leave at least one token allowed by "
                "bad_words, bad_token_ids, min_new_tokens, response_format and your logits processors together.",
            )
        return logits

    @cached_property
    def _grammars(self) -> Grammars:
        return Grammars(Tokenizer(self._folder, self._trust_remote_code).to_json(), self._vocab_size)

    def _grammar_mask(self, sequence: Sequence, banned: list[int]) -> Mask:
        try:
            mask, is_whole = self._grammars.next_tokens(sequence)
        except GrammarFailed as error:
            message = f"response_format or choices could not be enforced after {sequence.generated} tokens: {error}"
            raise RowFailed("grammar_failed", message) from None
        _changed(mask, banned if sequence.may_stop else banned + sequence.task.stop_ids, allow=False)
        # min_new_tokens holds only while the value can go on.
        if is_whole and (sequence.may_stop or not mask.any()):
            _changed(mask, [token for token in sequence.task.stop_ids if token not in banned], allow=True)
        return mask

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


def _banned_now(sequence: Sequence) -> list[int]:
    tokens = sequence.tokens
    return [word[-1] for word in sequence.task.banned if len(word) == 1 or tokens[1 - len(word) :] == word[:-1]]


def _changed(mask: Mask, tokens: list[int], allow: bool) -> Mask:
    if tokens:
        ids = np.array(tokens, dtype=np.uint32)
        bits = np.uint32(1) << (ids & 31)
        if allow:
            np.bitwise_or.at(mask, ids >> 5, bits)
        else:
            np.bitwise_and.at(mask, ids >> 5, ~bits)
    return mask


def _barred(mask: Tensor, logits: Tensor) -> Tensor:
    bits = np.unpackbits(~mask.numpy().view(np.uint8), count=len(logits), bitorder="little")
    return torch.from_numpy(bits.view(bool)).to(logits.device)


def _flaw(best_logit: float) -> str:
    return "NaN" if math.isnan(best_logit) else "+inf" if best_logit > 0 else "no finite value"
