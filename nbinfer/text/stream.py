"""From tokens, as they come, to text that never has to be taken back."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

_INCOMPLETE = "\ufffd"


class Piece(NamedTuple):
    """Text, and the number of tokens that spell it."""

    text: str = ""
    tokens: int = 0


class TextStream:
    """Holds tokens back while they end inside a character, or may be the start of a stop string.

    Text and tokens are released together, so feeding the released tokens to a new stream brings it to the same state.
    """

    def __init__(
        self,
        decode: Callable[[Sequence[int]], str],
        context: Sequence[int] = (),
        stop_strings: Sequence[str] = (),
        keep_stop: bool = False,
    ) -> None:
        self._decode, self._stop_strings, self._keep_stop = decode, stop_strings, keep_stop
        # Some tokenizers drop the space that starts a text, so each token is decoded after what went before it.
        self._context = list(context)
        self._context_text = decode(context) if context else ""
        if self._context_text.endswith(_INCOMPLETE):
            self._context, self._context_text = [], ""
        self._undecoded: list[int] = []
        self._held: list[Piece] = []
        self.stopped = False

    def push(self, token: int, may_stop: bool = True) -> Piece:
        self._undecoded.append(token)
        text = self._decode_waiting()
        unsettled = text.endswith(_INCOMPLETE)
        searched = "".join(piece.text for piece in self._held)
        fresh_from = len(searched)
        searched += text.rstrip(_INCOMPLETE)
        if may_stop and (end := self._find_stop(searched, fresh_from)) is not None:
            self.stopped = True
            return self._cut([*self._held, Piece(text, len(self._undecoded))], end)
        if unsettled:
            return Piece()
        self._held.append(Piece(text, len(self._undecoded)))
        self._context = self._undecoded if text else self._context + self._undecoded
        self._context_text, self._undecoded = self._decode(self._context), []
        return self._release(len(searched) - self._possible_stop_length(searched))

    def skip(self, tokens: Sequence[int]) -> None:
        """Catch up with a stream that has released `tokens`."""
        for token in tokens:
            self.push(token, may_stop=False)
        self.flush()

    def flush(self) -> Piece:
        """All that is still held, at the end of an answer."""
        self._held.append(Piece(self._decode_waiting(), len(self._undecoded)))
        self._undecoded = []
        return self._release(sum(len(piece.text) for piece in self._held))

    def _decode_waiting(self) -> str:
        text = self._decode(self._context + self._undecoded)
        # A stray byte can make a byte-fallback decoder spoil the characters before it.
        return text[len(self._context_text) :] if text.startswith(self._context_text) else self._decode(self._undecoded)

    def _find_stop(self, text: str, fresh_from: int) -> int | None:
        """Where the output ends, if a stop string ends in the fresh part of `text`."""
        found = [(text.find(stop, max(0, fresh_from - len(stop) + 1)), len(stop)) for stop in self._stop_strings]
        matches = [(start + length, start) for start, length in found if start >= 0]
        if not matches:
            return None
        end, start = min(matches)
        return end if self._keep_stop else start

    def _possible_stop_length(self, text: str) -> int:
        lengths = (
            length
            for stop in self._stop_strings
            for length in range(1, min(len(stop), len(text) + 1))
            if text.endswith(stop[:length])
        )
        return max(lengths, default=0)

    def _release(self, characters: int) -> Piece:
        text, tokens = "", 0
        while self._held and len(text) + len(self._held[0].text) <= characters:
            piece = self._held.pop(0)
            text, tokens = text + piece.text, tokens + piece.tokens
        return Piece(text, tokens)

    @staticmethod
    def _cut(pieces: list[Piece], end: int) -> Piece:
        """The text up to `end`, with every token that contributes to it."""
        text, tokens = "", 0
        for piece in pieces:
            if len(text) < end:
                text, tokens = text + piece.text, tokens + piece.tokens
        return Piece(text[:end], tokens)
