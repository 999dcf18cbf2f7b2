"""From the arrays and records of numpy, pandas, polars, Arrow and Pydantic to lists and dicts, without importing them.

A table's column has one type, so each of its records gets the keys of all the others, with None for a value.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator, Mapping
from typing import Any

from nbinfer.errors import PromptError

MOST_DEPTH = 100
_CONVERTERS = ("as_py", "to_pylist", "to_list", "tolist")
_MAY_BE_NULL = ("default", "const", "strict")  # in a tool's description
_PIXELS = ("image", "data")  # an array there is no list, and may be huge


def from_library(value: Any) -> Any:
    """Only the outermost level."""
    if value is None or type(value) in (str, int, float, bool, list, dict):
        return value
    if _is_object(value):
        return dict(value) if isinstance(value, Mapping) else _fields(value)
    return next((getattr(value, name)() for name in _CONVERTERS if hasattr(type(value), name)), value)


def is_record(value: Any) -> bool:
    return isinstance(value, dict) or _is_object(value)


def is_missing(value: Any) -> bool:
    is_nan = isinstance(value, float) and math.isnan(value)
    return value is None or is_nan or type(value).__name__ in ("NAType", "NaTType")


def plain_prompt(given: Any) -> Any:
    """A null argument of a tool call stays, unless the conversation shows that it comes from a table."""
    prompt = from_library(given)
    if not (isinstance(prompt, list) and prompt and is_record(prompt[0])):
        return prompt
    messages = _plain(prompt, _is_numpy(given))
    keys = {tuple(message) if isinstance(message, dict) else () for message in messages}
    is_padded = type(given) is not list or (len(keys) == 1 and any(value is None for value in messages[0].values()))
    return _without_nulls(messages) if is_padded else messages


def plain_tools(given: Any) -> Any:
    tools = _plain(given, _is_numpy(given))
    is_padded = any(name not in _MAY_BE_NULL for name in _null_keys(tools))
    return _without_nulls(tools) if is_padded else tools


def _plain(value: Any, from_numpy: bool, depth: int = 0) -> Any:
    if depth > MOST_DEPTH:
        raise PromptError(f"Messages and tools may be nested {MOST_DEPTH} levels deep at most.")
    value = from_library(value)
    if isinstance(value, dict):
        return {
            name: item if name in _PIXELS and _is_picture(item) else _plain(item, from_numpy, depth + 1)
            for name, item in value.items()
        }
    if isinstance(value, list | tuple):
        return [_plain(item, from_numpy, depth + 1) for item in value]
    if from_numpy and isinstance(value, float) and value.is_integer():  # pandas has no integers beside a missing value
        return int(value)
    return str.__str__(value) if isinstance(value, str) else value


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _without_nulls(item) for name, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value


def _null_keys(value: Any) -> Iterator[Any]:
    for name, item in value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ():
        yield from [name] if item is None and isinstance(value, dict) else _null_keys(item)


def _is_object(value: Any) -> bool:
    return isinstance(value, Mapping) or any(
        hasattr(type(value), name) for name in ("model_dump", "__dataclass_fields__")
    )


def _fields(value: Any) -> Any:
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return value.model_dump()


def _is_numpy(value: Any) -> bool:
    return type(value).__module__ == "numpy"


def _is_picture(value: Any) -> bool:
    return len(getattr(value, "shape", ())) > 1
