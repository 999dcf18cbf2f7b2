"""The tokens that would complete one of a request's `bad_words`, however the word is cut into tokens."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import accumulate

import numpy as np

from nbinfer.structured.escapes import as_bytes
from nbinfer_engine.sampling.vocabulary import Mask, Vocabulary, mask_of, set_bits


class BadWords:
    """A word passes where one of its own tokens shows it to be part of a longer word, as "cat" is of "category"."""

    def __init__(self, vocabulary: Vocabulary, words: Iterable[str]) -> None:
        self._vocabulary = vocabulary
        self._allowed = mask_of(np.ones(len(vocabulary.texts), dtype=bool))
        self._by_start: dict[str, list[str]] = defaultdict(list)  # the words that one more token may complete
        for word in map(as_bytes, words):
            inside = (token for token in vocabulary.containing(word) if self._holds(token, word))
            set_bits(self._allowed, inside, allow=False)
            for cut in range(max(1, len(word) - vocabulary.longest), len(word)):
                self._by_start[word[:cut]].append(word)
        self._lengths = sorted(set(map(len, self._by_start)))

    def allowed(self, tokens: list[int]) -> Mask:
        return set_bits(self._allowed.copy(), self._completing(tokens), allow=False)

    def _holds(self, token: int, word: str) -> bool:
        text = self._vocabulary.texts[token]
        if token in self._vocabulary.special:
            return text == word
        places = (place for place in range(len(text)) if text.startswith(word, place))
        return any(not (_joins(text[:at], word) or _joins(word, text[at + len(word) :])) for at in places)

    def _completing(self, tokens: list[int]) -> Iterator[int]:
        texts, special = self._vocabulary.texts, self._vocabulary.special
        # An image's token may lie beyond the vocabulary.
        latest = [token for token in tokens[: -max(self._lengths, default=0) - 1 : -1] if token < len(texts)]
        recent = "".join(texts[token] for token in reversed(latest))
        reaches = list(accumulate(len(texts[token]) for token in latest))
        for length in self._lengths:
            for word in self._by_start.get(recent[-length:], ()) if length <= len(recent) else ():
                first, reach = next(each for each in zip(latest, reaches, strict=True) if each[1] >= length)
                if (before := recent[-reach:-length]) and (first in special or _joins(before, word)):
                    continue
                for token in self._vocabulary.starting_with(word[length:]):
                    after = texts[token][len(word) - length :]
                    if not (after and (token in special or _joins(word, after))):
                        yield token


def _joins(left: str, right: str) -> bool:
    """Whether letters or digits meet. Scripts without capitals, such as Chinese, often mark no border of a word."""
    before, after = (text.encode("latin-1").decode(errors="replace") for text in (left, right))
    return all(each.isdigit() or each.lower() != each.upper() for each in (before[-1:], after[:1]))
