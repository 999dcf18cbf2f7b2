"""From whatever a user passes as prompts to plain data, without importing the library that made it."""

from __future__ import annotations

import math
import numbers
from collections.abc import Iterable, Mapping, Set
from typing import Any

import msgspec

from nbinfer.errors import PromptError

_SHAPES = "a string, a list of messages or a list of token ids"
_NO_IMAGES = "this model reads only text"


def split_batch(prompts: Any) -> tuple[list[Any], bool]:
    """The prompts, and whether they are a batch rather than one prompt."""
    if hasattr(prompts, "columns"):
        raise PromptError("A whole table is no batch of prompts. Give one of its columns, such as frame['text'].")
    is_column = hasattr(prompts, "to_list")  # a Series of numbers is a column of bad rows, not one list of ids
    prompts = prompts.to_list() if is_column else _from_array(prompts)
    if isinstance(prompts, str | bytes | tuple | Mapping | Set) or not isinstance(prompts, Iterable):
        return [prompts], False
    items = list(prompts)
    if items and not is_column and (all(map(_is_id, items)) or all(isinstance(item, Mapping) for item in items)):
        return [items], False
    return items, True


def encode(prompt: Any, templated: bool) -> dict[str, Any]:
    """The field of a Request that holds this prompt."""
    prompt = _from_array(prompt)
    if isinstance(prompt, str):
        if not (prompt.strip() if templated else prompt):
            raise PromptError("The prompt is empty. Give some text, or leave this row out.")
        text = _plain(str(prompt), str)
        return {"messages": [{"role": "user", "content": text}]} if templated else {"text": text}
    if isinstance(prompt, tuple):
        raise PromptError(f"A tuple means (text, image), and {_NO_IMAGES}. For a batch, give a list.")
    if not isinstance(prompt, list):
        raise PromptError(f"The prompt is {_describe(prompt)}. It must be {_SHAPES}.")
    if not prompt:
        raise PromptError(f"The prompt is an empty list. It must be {_SHAPES}.")
    if isinstance(prompt[0], Mapping):
        if not templated:
            raise PromptError("Messages need the chat template, which score() and do_preprocess=False leave out.")
        messages = [_message(message, place) for place, message in enumerate(prompt)]
        if not any((message.get("content") or "").strip() or message.get("tool_calls") for message in messages):
            raise PromptError("The prompt is empty: none of its messages has any text.")
        return {"messages": _plain(messages, list[dict[str, Any]])}
    for place, item in enumerate(prompt):
        if not _is_id(item):
            raise PromptError(f"Item {place} of the prompt is {_describe(item)}. A prompt must be {_SHAPES}.")
        if abs(item) >= 2**63:
            raise PromptError(f"Token id {item}, at position {place}, is outside the model's vocabulary.")
    return {"tokens": [int(item) for item in prompt]}


def _message(message: Any, place: int) -> dict[str, Any]:
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise PromptError(f"Message {place} has no role. A message looks like {{'role': 'user', 'content': 'Hi'}}.")
    content = _from_array(message.get("content"))
    if isinstance(content, list):
        content = "\n".join(_text_of_part(part, place) for part in content)
    if content is None and message.get("tool_calls"):
        return dict(message)
    if not isinstance(content, str):
        raise PromptError(f"The content of message {place} is {_describe(content)}. It must be a string.")
    return {**message, "content": str(content)}


def _text_of_part(part: Any, place: int) -> str:
    if not isinstance(part, Mapping) or part.get("type") != "text" or not isinstance(part.get("text"), str):
        raise PromptError(f"Message {place} has a part that is not {{'type': 'text', 'text': ...}}, and {_NO_IMAGES}.")
    return str(part["text"])


def _plain(value: Any, kind: Any) -> Any:
    """A copy that is sure to reach the supervisor, whatever the caller later does to the original."""
    try:
        return msgspec.msgpack.decode(msgspec.msgpack.encode(value), type=kind)
    except UnicodeError as error:
        raise PromptError(f"The prompt is not valid Unicode ({error}). Read its file in the right encoding.") from None
    except (TypeError, OverflowError, RecursionError, msgspec.MsgspecError) as error:
        raise PromptError(f"Messages can hold only plain data, as in JSON: {error}") from None


def _from_array(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value


def _is_id(item: object) -> bool:
    return isinstance(item, numbers.Integral) and not isinstance(item, bool)


def _describe(value: object) -> str:
    if isinstance(value, float) and math.isnan(value):
        return "NaN, a missing value"
    if value is None or type(value).__name__ in ("NAType", "NaTType"):
        return f"{value}, a missing value"
    return f"of type {type(value).__name__}"
