"""Which tokens may come next: the grammar, the bans and min_new_tokens."""

from __future__ import annotations

from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from nbinfer.config.generation import is_constrained
from nbinfer.text.tokenizer import Tokenizer
from nbinfer_engine.failures import RowFailed
from nbinfer_engine.grammar import GrammarFailed, Grammars, Mask, mask_of
from nbinfer_engine.sequence import Sequence


class TokenMasks:
    def __init__(self, folder: Path, vocab_size: int, trust_remote_code: bool = False) -> None:
        self._folder, self._vocab_size, self._trust_remote_code = folder, vocab_size, trust_remote_code
        self._all_tokens = mask_of(np.ones(vocab_size, dtype=bool))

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
