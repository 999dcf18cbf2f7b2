"""Finds the markers with which a model sets its thought apart, by watching what its chat template writes."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from itertools import takewhile
from typing import Any, NamedTuple

from nbinfer.model.source.chat_format import TURN_SWITCHES
from nbinfer.text.reply import RECIPIENT

Render = Callable[[list[dict[str, Any]], dict[str, Any]], str]  # "" where the template refuses

_QUESTION, _THOUGHT, _ANSWER = "NBINFER0QUESTION", "NBINFER0THOUGHT", "NBINFER0ANSWER"
THOUGHT_KEYS = ("reasoning_content", "thinking", "reasoning")  # of a message; the first that it has counts
_SWITCHES = ("enable_thinking", "thinking")
_PARTS = re.compile(r"<[^<>]*>|\[[^][]*\]|\w+|\s|\S")
_TAG = re.compile(r"[<\[◁](?:\w+[:|])?(?:think|thinking|thought|reasoning)(?::\w+)?[>\]▷]", re.IGNORECASE)
_USUAL_TAGS = ("<think>", "[THINK]", "<thought>", "◁think▷")


class Markers(NamedTuple):
    opening: str
    closing: str
    answer_openings: tuple[str, ...] = ()
    answer_closing: str = ""
    # An empty thought is `lead`, the opening, `filling`, the closing and one of the `bridges`.
    lead: str = ""
    filling: str = "\n\n"
    bridges: tuple[str, ...] = ("\n\n", "")

    @property
    def header_end(self) -> str:
        """The tag that ends all openings, where thought and answer are messages with headers, as in gpt-oss."""
        tag = _PARTS.findall(self.opening)[-1]
        is_shared = self.answer_openings and all(each.endswith(tag) for each in self.answer_openings)
        return tag if is_shared and self.opening.removesuffix(tag).startswith(("<", RECIPIENT)) else ""


# Formats that are no plain pair of tags, and whose templates write no thought into a final message.
_IRREGULAR = (
    Markers("<|channel>thought", "<channel|>", filling="\n", bridges=("",)),
    Markers("<|inner_prefix|>", "<|inner_suffix|>", filling="", bridges=("",)),
    Markers(
        "<|START_THINKING|>", "<|END_THINKING|>", ("<|START_RESPONSE|>",), filling="", bridges=("<|START_RESPONSE|>",)
    ),
    Markers("Here are my reasoning steps:", "[BEGIN FINAL RESPONSE]", (), "[END FINAL RESPONSE]", bridges=("\n",)),
)


def find_markers(render: Render, variables: dict[str, Any], is_added: Callable[[str], bool]) -> Markers | None:
    """None for a model that does not think. `is_added` tells whether a text is one of the added tokens."""
    question, answer = {"role": "user", "content": _QUESTION}, {"role": "assistant", "content": _ANSWER}
    variables = {name: value for name, value in variables.items() if name not in TURN_SWITCHES}
    on, off = (variables | dict.fromkeys(_SWITCHES, value) for value in (True, False))
    prompts = [render([question], each) for each in (variables, on, off)]
    thoughtful = render([question, answer | dict.fromkeys(THOUGHT_KEYS, _THOUGHT)], on)
    plain = render([question, answer, {"role": "user", "content": "?"}], off)
    if markers := _as_written(*(text.partition(_QUESTION)[2] for text in (thoughtful, plain, *prompts))):
        return markers
    seen = "".join([*prompts, plain])

    def is_dropped(markers: Markers) -> bool:
        earlier = answer | {"content": markers.opening + _THOUGHT + markers.closing + _ANSWER}
        text = render([question, earlier, question], variables)
        return _ANSWER in text and _THOUGHT not in text

    tags = dict.fromkeys([*_TAG.findall(seen), *_USUAL_TAGS])
    pairs = [Markers(tag, f"{tag[0]}/{tag[1:]}") for tag in tags]
    for markers in (*_IRREGULAR, *pairs):
        opened = any(prompt.rstrip().endswith(markers.opening) for prompt in prompts)
        if opened or markers.closing in seen or is_added(markers.closing) or is_dropped(markers):
            if "<response>" in seen:
                return markers._replace(
                    answer_openings=("<response>",), answer_closing="</response>", bridges=("<response>",)
                )
            return markers
    return None


def _as_written(thoughtful: str, plain: str, *others: str) -> Markers | None:
    """Each text starts at the end of the user's message. What they all share is the header of the model's turn."""
    before, _, after = thoughtful.partition(_THOUGHT)
    between, answered, _ = after.partition(_ANSWER)
    if not (answered and between.strip()):
        return None
    last_blank, closing, bridge = between.partition(_PARTS.findall(between.strip())[0])
    if closing[0] not in "<[":
        last_blank, closing, bridge = between.partition(between.strip())
    # Some templates switch thinking off in the user's message, and those texts share nothing.
    direct, *prompts = (text if text[:1] == before[:1] else before for text in (plain.partition(_ANSWER)[0], *others))
    parts = [_PARTS.findall(text) for text in (before, direct, *prompts)]
    header = "".join(parts[0][: shared_length(*parts)])
    if before.rstrip().endswith(tag := closing.replace("/", "", 1)) and len(header) >= len(before.rstrip()):
        header = direct = before.rstrip().removesuffix(tag)  # the template writes it in every turn
    spaced, direct = before[len(header) :], direct[len(header) :].strip()
    if not spaced.strip():
        return None
    lead, opening, first_blank = spaced.partition(spaced.strip())
    openings = dict.fromkeys(filter(None, [bridge.strip(), "" if direct.startswith(opening) else direct]))
    return Markers(opening, closing, tuple(openings), "", lead, first_blank + last_blank, (bridge,))


def shared_length(*sequences: Sequence[object]) -> int:
    """How many of their first items are the same."""
    return sum(1 for _ in takewhile(lambda items: len(set(items)) == 1, zip(*sequences, strict=False)))
