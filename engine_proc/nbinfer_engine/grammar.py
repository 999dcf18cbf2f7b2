"""Which tokens a grammar allows next. A sequence's place in its grammar is rebuilt from its output."""

from __future__ import annotations

from dataclasses import dataclass
from functools import lru_cache
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import tokenizers
from numpy.typing import NDArray

from nbinfer.structured.grammar import grammar_of, llguidance, new_matcher
from nbinfer_engine.sequence import Sequence

Mask = NDArray[np.uint32]  # token t is bit t % 32 of word t // 32
_END = "<|end of value|>"  # the library wants an end token, but only the task's own may end an answer


class GrammarFailed(Exception):
    pass


def mask_of(allowed: NDArray[np.bool_]) -> Mask:
    return np.packbits(np.pad(allowed, (0, -len(allowed) % 32)), bitorder="little").view(np.uint32)


@dataclass
class _Place:
    matcher: Any
    consumed: int = 0  # output tokens


class Grammars:
    def __init__(self, tokenizer_json: str, vocab_size: int) -> None:
        vocabulary = tokenizers.Tokenizer.from_str(tokenizer_json)
        vocabulary.add_special_tokens([_END])
        ids = vocabulary.get_vocab()
        size = max(vocab_size, 1 + max(ids.values()))
        try:
            self._tokenizer = llguidance().LLTokenizer(vocabulary.to_str(), n_vocab=size, eos_token=ids[_END])
        except ValueError as error:
            raise GrammarFailed(f"llguidance cannot read this model's tokenizer: {error}") from None
        self._text_tokens = mask_of(np.array([not self._tokenizer.is_special_token(t) for t in range(vocab_size)]))
        self._places: WeakKeyDictionary[Sequence, _Place] = WeakKeyDictionary()
        self._compiled = lru_cache(maxsize=16)(lambda grammar: new_matcher(self._tokenizer, grammar))

    def next_tokens(self, sequence: Sequence) -> tuple[Mask, bool]:
        """The tokens that carry the value on, and whether it may also end here."""
        matcher = self._matcher(sequence)
        mask = np.frombuffer(matcher.compute_bitmask(), np.uint32, len(self._text_tokens)) & self._text_tokens
        if matcher.is_error():
            raise GrammarFailed(matcher.get_error().strip())
        if not mask.any() and (forced := matcher.compute_ff_bytes()):
            # The library insists on a special token where the text spells one. Take that text a character at a time.
            for token in self._tokenizer.greedy_tokenize(forced.decode(errors="ignore")[:1])[:1]:
                mask[token >> 5] = 1 << (token & 31)
        return mask, matcher.is_accepting()

    def is_closed(self, sequence: Sequence) -> bool:
        matcher = self._matcher(sequence)
        return bool(matcher.is_stopped() and not matcher.is_error())

    def _matcher(self, sequence: Sequence) -> Any:
        place = self._places.get(sequence)
        if place is None:
            place = self._places[sequence] = _Place(self._compiled(grammar_of(vars(sequence.config))).deep_copy())
        if fresh := sequence.generated - place.consumed:
            place.matcher.consume_tokens(sequence.tokens[-fresh:])
            place.consumed += fresh
        return place.matcher
