"""Splits a reply into its thought and its answer. The supervisor does so for the text, and the engine for its masks."""

from __future__ import annotations

from enum import Enum, auto
from typing import NamedTuple

from nbinfer.protocol.messages import ReplyFormat

WHITESPACE = " \t\r\n"
_NOTHING = slice(0, 0)


class Phase(Enum):
    START = auto()  # a thought may open
    OPENED = auto()  # the thought has only whitespace so far
    THOUGHT = auto()
    CLOSED = auto()  # a marker may open the answer
    PADDING = auto()
    ANSWER = auto()


class Split(NamedTuple):
    """The slices are of the earlier state's `pending` and the new text, joined."""

    state: ReplyState
    thought: slice
    answer: slice


class ReplyState(NamedTuple):
    phase: Phase
    pending: str = ""  # the latest text, which may yet prove to be a marker or the whitespace around one

    @classmethod
    def first(cls, form: ReplyFormat | None) -> ReplyState:
        if form is None:
            return cls(Phase.ANSWER)
        return cls(Phase.OPENED if form.is_open else Phase.START if form.opening else Phase.CLOSED)

    @property
    def is_thinking(self) -> bool:
        return self.phase in (Phase.OPENED, Phase.THOUGHT)

    def markers(self, form: ReplyFormat) -> tuple[str, ...]:
        """Those that may come next."""
        if self.is_thinking:
            return (form.closing,)
        if self.phase is Phase.START:
            return (form.opening, *form.answer_openings)
        return form.answer_openings if self.phase is Phase.CLOSED else ()

    def read(self, form: ReplyFormat | None, more: str, is_last: bool = False) -> Split:
        text, phase, start, thought = self.pending + more, self.phase, 0, _NOTHING
        while form and phase is not Phase.ANSWER:
            rest = text[start:]
            bare = rest.lstrip(WHITESPACE)
            blanks = len(rest) - len(bare)
            if phase is Phase.OPENED:
                if not bare:
                    return Split(ReplyState(phase), thought, _NOTHING)
                phase, start = Phase.THOUGHT, start + blanks
            elif phase is Phase.THOUGHT:
                body, closing, _ = rest.partition(form.closing)
                settled = body if closing or is_last else body[: len(body) - overlap(body, form.closing)]
                thought = slice(start, start + len(settled.rstrip(WHITESPACE)))
                if not closing:
                    return Split(ReplyState(phase, text[thought.stop :]), thought, _NOTHING)
                phase, start = Phase.CLOSED, start + len(body) + len(closing)
            else:
                markers = ReplyState(phase).markers(form) if blanks <= form.max_padding else ()
                if marker := next(filter(bare.startswith, markers), None):
                    phase = Phase.OPENED if phase is Phase.START and marker == form.opening else Phase.PADDING
                    start += blanks + len(marker)
                    continue
                padding = "" if phase is Phase.START and form.keeps_start else form.padding
                dropped = min(len(rest) - len(rest.lstrip(padding)), form.max_padding)
                if not is_last and (dropped == len(rest) or any(each.startswith(bare) for each in markers)):
                    return Split(ReplyState(phase, rest), thought, _NOTHING)
                phase, start = Phase.ANSWER, start + dropped
        return Split(ReplyState(Phase.ANSWER), thought, slice(start, len(text)))


def overlap(text: str, word: str) -> int:
    """The length of the longest start of `word`, short of all of it, that ends `text`."""
    return next((size for size in range(min(len(word) - 1, len(text)), 0, -1) if text.endswith(word[:size])), 0)
