"""Finding tool calls in an answer as it is written. The outcome does not depend on where its chunks end."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from nbinfer.text.reply import overlap

OPEN, CLOSE = "<tool_call>", "</tool_call>"
_THINK, _THOUGHT = "<think>", "</think>"
_PYTHON_TAG = "<|python_tag|>"
_SEPARATORS = re.compile(r"[\s;]*")


class ToolCall(NamedTuple):
    name: str
    arguments: str  # a JSON object


Piece = str | ToolCall
Checks = Mapping[str, Callable[[dict[str, Any]], bool] | None]  # for each tool: whether arguments will do


class ToolCallParser:
    """Takes everything for text. Subclasses hold back what may turn out to be a call, and let it out if it is none."""

    arguments_key = "arguments"

    def __init__(self, checks: Checks | None = None) -> None:
        self._checks, self._held = checks or {}, ""

    def push(self, text: str, is_last: bool) -> list[Piece]:
        self._held += text
        return [piece for piece in self._take(is_last) if piece]

    def _take(self, is_last: bool) -> list[Piece]:
        return [self._release(len(self._held))]

    def _release(self, length: int) -> str:
        released, self._held = self._held[:length], self._held[length:]
        return released

    def _calls(self, text: str) -> list[Piece]:
        """Empty unless the text is nothing but calls of known tools."""
        calls: list[Piece] = []
        place = 0
        while (place := _SEPARATORS.match(text, place).end()) < len(text):  # type: ignore[union-attr]
            try:
                value, place = json.JSONDecoder().raw_decode(text, place)
                calls.append(self._call(value))
            except (ValueError, RecursionError):
                return []
        return calls

    def _call(self, value: Any) -> ToolCall:
        match value:
            case {"name": str(name)} if name in self._checks:
                arguments = value.get("arguments", value.get("parameters", {}))
                arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
                check = self._checks[name]
                if isinstance(arguments, dict) and (check is None or check(arguments)):
                    written = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
                    return ToolCall(name, written.encode(errors="backslashreplace").decode())
        raise ValueError


class HermesParser(ToolCallParser):
    """Qwen's and Hermes's: any number of <tool_call>{"name": ..., "arguments": {...}}</tool_call> among the text."""

    _has_called = _is_past_start = False

    def _take(self, is_last: bool) -> list[Piece]:
        pieces: list[Piece] = []
        if not self._is_past_start:
            # The answer still holds its thought if neither template nor vocabulary shows that the model thinks.
            if self._held.lstrip().startswith(_THINK) and _THOUGHT in self._held:
                pieces.append(self._release(self._held.index(_THOUGHT) + len(_THOUGHT)))
            elif _THINK.startswith(self._held.lstrip()[: len(_THINK)]):
                return [self._held] if is_last else []
            self._is_past_start = True
        while (start := self._held.find(OPEN)) >= 0:
            inside = start + len(OPEN)
            end = _closing_tag(self._held, inside)
            if end is None and not is_last:
                return [*pieces, self._release(len(self._held[:start].rstrip()))]
            calls = self._calls(self._held[inside:end])
            text = self._release(len(self._held) if end is None else end + len(CLOSE))
            pieces += [text[:start].rstrip(), *calls] if calls else [text]
            self._has_called |= bool(calls)
        if is_last:
            return [*pieces, self._held.rstrip() if self._has_called else self._held]
        begun = overlap(self._held, OPEN)
        return [*pieces, self._release(len(self._held[: len(self._held) - begun].rstrip()))]


class Llama3Parser(ToolCallParser):
    """Llama 3's: the whole answer is {"name": ..., "parameters": {...}}, or several of them."""

    arguments_key = "parameters"
    _is_text = False

    def _take(self, is_last: bool) -> list[Piece]:
        text = self._held.lstrip().removeprefix(_PYTHON_TAG).lstrip()
        self._is_text |= not (text.startswith("{") or _PYTHON_TAG.startswith(text))
        if self._is_text:
            return super()._take(is_last)
        return (self._calls(text) or [self._held]) if is_last else []


PARSERS: dict[str, type[ToolCallParser]] = {
    **dict.fromkeys(("hermes", "qwen", "qwen2d5", "qwen3"), HermesParser),
    "llama3": Llama3Parser,
}

_STRING_OR_TAG = re.compile(rf'"(?:[^"\\\n]|\\.)*(?:"|\n|\\?\Z)|({CLOSE})')


def _closing_tag(text: str, start: int) -> int | None:
    """The first that is not inside a JSON string."""
    matches = _STRING_OR_TAG.finditer(text, start) if CLOSE in text else ()
    return next((found.start() for found in matches if found[1]), None)
