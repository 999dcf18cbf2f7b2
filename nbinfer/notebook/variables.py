"""Fills `{name}` from the notebook's variables, and leaves every other brace as typed."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from nbinfer.response import Response

# The first two choices are other languages' placeholders, `{{name}}` and `${name}`, matched so as to be skipped.
_PLACEHOLDER = re.compile(r"\{\{\w+\}\}|\$\{\w+\}|\{(\w+)\}")


def fill(text: str, variables: Mapping[str, Any]) -> str:
    def replacement(match: re.Match[str]) -> str:
        if match[1] not in variables:
            return match[0]
        value = variables[match[1]]
        return value.text if isinstance(value, Response) else str(value)

    return _PLACEHOLDER.sub(replacement, text)


def fill_word(word: str, variables: Mapping[str, Any]) -> list[str]:
    """A word of a magic's line may also be `$name`, as in IPython's own magics. A list gives a word for each item."""
    word = f"{{{word[1:]}}}" if word.startswith("$") and word[1:] in variables else word
    if word == f"{{{word[1:-1]}}}" and isinstance(items := variables.get(word[1:-1]), list | tuple):
        return [str(item) for item in items]
    return [fill(word, variables)]
