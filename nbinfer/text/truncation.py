"""Shortening a prompt from its middle, so that instructions at either end and the template's markers stay."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import msgspec

from nbinfer.protocol import Request
from nbinfer.text.tokenizer import LONGEST_TOKEN, Tokenizer
from nbinfer.vl.constants import IMAGE_TOKEN

_CUT_ROLES = ("user", "tool")
_LEAST_KEPT = 2  # tokens of a text


def fit(request: Request, session_len: int, count: Callable[[Request], int], tokenizer: Tokenizer) -> Request:
    """The request, cut to leave room for its answer. `count` gives a request's tokens."""
    # The answer gets at most half of what the template and the system prompt leave.
    fixed = 0 if request.tokens else count(clip(request, 1))
    limit = session_len - max(1, min(request.truncate_for, (session_len - fixed) // 2))
    cut = clip(request, session_len * LONGEST_TOKEN // 4)
    while (excess := count(cut) - limit) > 0 and (less := shorten(cut, excess, tokenizer)):
        cut = less
    return cut


def shorten(request: Request, excess: int, tokenizer: Tokenizer) -> Request | None:
    """With about `excess` fewer tokens in its longest text; None if there is nothing left to cut."""
    if request.tokens is not None:
        kept = len(request.tokens) - excess
        return msgspec.structs.replace(request, tokens=_ends(request.tokens, kept))
    texts = [piece for text in _texts(request) for piece in text.split(IMAGE_TOKEN)]
    longest = max(texts, key=len, default="")
    starts = tokenizer.token_starts(longest)
    kept = max(len(starts) - excess, _LEAST_KEPT, len(starts) // 2 if len(texts) > 1 else 0)  # others take their turn
    if kept >= len(starts):
        return None
    head = starts[kept - kept // 2]
    shorter = longest[:head] + longest[max(starts[-(kept // 2)], head + 1) :]  # one character may span several tokens
    return _with_pieces(request, lambda piece: shorter if piece == longest else piece) if shorter != longest else None


def clip(request: Request, characters: int) -> Request:
    """A first, rough cut that needs no tokenizing."""
    return _with_pieces(request, lambda piece: _ends(piece, characters))


def _texts(request: Request) -> list[str]:
    if request.messages is None:
        return [request.text or ""]
    return [message["content"] for message in request.messages if _may_cut(message)]


def _with_pieces(request: Request, change: Callable[[str], str]) -> Request:
    def changed(text: str) -> str:
        return IMAGE_TOKEN.join(map(change, text.split(IMAGE_TOKEN)))

    if request.messages is None:
        return msgspec.structs.replace(request, text=request.text and changed(request.text))
    messages = [each | {"content": changed(each["content"])} if _may_cut(each) else each for each in request.messages]
    return msgspec.structs.replace(request, messages=messages)


def _may_cut(message: dict[str, Any]) -> bool:
    return message["role"] in _CUT_ROLES and isinstance(message.get("content"), str)


def _ends(items: Any, kept: int) -> Any:
    return items if len(items) <= kept else items[: kept - kept // 2] + items[len(items) - kept // 2 :]
