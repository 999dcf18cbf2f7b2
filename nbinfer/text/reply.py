"""Splits a reply into its thought and its answer. The supervisor does so for the text, and the engine for its masks."""

from __future__ import annotations

import re
from enum import Enum, auto
from typing import NamedTuple

from nbinfer.protocol.messages import ReplyFormat

WHITESPACE = " \t\r\n"
RECIPIENT = "to="  # in a message's header
_NOTHING = slice(0, 0)
_LONGEST_HEADER = 256
_FIRST_TAG = re.compile(r"<[^<>]*>|\w+=|.*", re.DOTALL)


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
            if phase in (Phase.START, Phase.CLOSED) and form.header_end and _may_be_header(form, bare, is_last):
                if form.header_end not in bare:
                    return Split(ReplyState(phase, rest), thought, _NOTHING)
                phase, length = _after_header(form, bare)
                start += blanks + length
            elif phase is Phase.OPENED:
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
        state, end = _in_message(form, text, start, is_last) if form and form.header_end else (_ANSWERING, len(text))
        return Split(state, thought, slice(start, end))


_ANSWERING = ReplyState(Phase.ANSWER)


def _header_starts(form: ReplyFormat) -> list[str]:
    return [found[0] for marker in (form.opening, *form.answer_openings) if (found := _FIRST_TAG.match(marker))]


def _may_be_header(form: ReplyFormat, text: str, is_last: bool) -> bool:
    starts = (RECIPIENT, *_header_starts(form))
    if not text.startswith(starts):
        return bool(text) and not is_last and any(start.startswith(text) for start in starts)
    return len(text.partition(form.header_end)[0]) < _LONGEST_HEADER


def _after_header(form: ReplyFormat, text: str) -> tuple[Phase, int]:
    """What the message is, and where its text begins. A tool call's text begins with its recipient."""
    header = text[: text.index(form.header_end) + len(form.header_end)]
    if RECIPIENT in header and not header.endswith((form.opening, *form.answer_openings)):
        return Phase.ANSWER, header.index(RECIPIENT)
    return Phase.OPENED if form.opening.removesuffix(form.header_end) in header else Phase.PADDING, len(header)


def _in_message(form: ReplyFormat, text: str, start: int, is_last: bool) -> tuple[ReplyState, int]:
    """The state after a part of the answer, and where that part ends: another message may follow."""
    # Where `closing` ends the turn, no message follows.
    boundaries = [] if form.end_ids else [form.closing + each for each in _header_starts(form)]
    if ends := [end for each in boundaries if (end := text.find(each, start)) >= 0]:
        return ReplyState(Phase.CLOSED, text[min(ends) + len(form.closing) :]), min(ends)
    end = len(text) - (0 if is_last else max((overlap(text[start:], each) for each in boundaries), default=0))
    return ReplyState(Phase.ANSWER, text[end:]), end


def overlap(text: str, word: str) -> int:
    """The length of the longest start of `word`, short of all of it, that ends `text`."""
    return next((size for size in range(min(len(word) - 1, len(text)), 0, -1) if text.endswith(word[:size])), 0)
