"""Fills `{name}` from the notebook's variables, and leaves every other brace as typed."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from typing import Any

from nbinfer.batch.values import as_text, plain

# The first two choices are other languages' placeholders, `{{name}}` and `${name}`, matched so as to be skipped.
_PLACEHOLDER = re.compile(r"\{\{\w+\}\}|\$\{\w+\}|\{(\w+)\}")


def fill(text: str, variables: Mapping[str, Any], write: Callable[[Any, str], str] = as_text) -> str:
    """By default, a value reads as it does in a template of `map`."""
    return _PLACEHOLDER.sub(lambda at: write(variables[at[1]], at[1]) if at[1] in variables else at[0], text)


def fill_word(word: str, variables: Mapping[str, Any]) -> list[str]:
    """A word of a magic's line may also be `$name`, as in IPython's own magics. A list gives a word for each item."""
    word = f"{{{word[1:]}}}" if word.startswith("$") and word[1:] in variables else word
    if word == f"{{{word[1:-1]}}}" and isinstance(items := plain(variables.get(word[1:-1])), list):
        return [_as_argument(item, word[1:-1]) for item in items]
    return [fill(word, variables, _as_argument)]


def _as_argument(value: Any, name: str) -> str:
    return "None" if value is None else as_text(value, name)  # a setting may be None
