"""In the isolated process: calling a function."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from nbinfer.isolation.messages import RESULT, Namespace

if TYPE_CHECKING:
    from nbinfer.isolation.reply_writer import ReplyWriter

_running: list[object] = []


def run(keywords: list[str], inputs: dict[str, Any], namespace: Namespace, writer: ReplyWriter) -> None:
    """`inputs` holds the function, its positional arguments, and a value for each of `keywords`."""
    function, *values = inputs.values()
    positional = len(values) - len(keywords)
    _running.append(_identity(function))
    result = function(*values[:positional], **dict(zip(keywords, values[positional:], strict=True)))
    writer.send({RESULT: result}, unchanged={}, edited=[])


def is_running(function: Callable[..., Any]) -> bool:
    """Whether this process was started for `function`, so that a recursive call needs no other."""
    return _identity(function) in _running


def _identity(function: Callable[..., Any]) -> object:
    """By its code, as a module's function exists twice here: once unpickled, and once imported."""
    return getattr(function, "__code__", id(function))
