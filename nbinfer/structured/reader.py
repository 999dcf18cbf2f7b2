"""The client's side of a constrained answer: its grammar is checked before any work, and its text is read after."""

from __future__ import annotations

import json
import re
import subprocess
import sys
from collections.abc import Mapping
from functools import cache, lru_cache
from typing import Any

from nbinfer.errors import ConfigError
from nbinfer.response import Response
from nbinfer.structured.formats import read_format
from nbinfer.structured.grammar import grammar_of, llguidance, new_matcher
from nbinfer.system.processes import child_environment

_SAFE_SIZE = 20_000  # characters; a longer chain of references can overflow the library's stack
_TRIAL = "import sys, llguidance; llguidance.LLMatcher.validate_grammar(sys.stdin.buffer.read().decode())"
_TRIAL_SECONDS = 60
_WHY_CUT_OFF = {
    "length": "by max_new_tokens or session_len",
    "stop": "by a stop word, a stop token or the repetition limit",
    "abort": "when the request was cancelled",
    "error": "when the request failed",
}


class Reader:
    def __init__(self, grammar: str, response_format: Any) -> None:
        self._start = _checked_matcher(grammar)
        model = getattr(response_format, "model", None)
        is_json = isinstance(read_format(response_format), dict)
        self._parse = model.model_validate_json if model else json.loads if is_json else str

    @classmethod
    def of(cls, fields: Mapping[str, Any]) -> Reader | None:
        """None for free text. `fields` are those of a GenerationConfig. Raises ConfigError."""
        grammar = grammar_of(fields)
        return None if grammar is None else cls(grammar, fields.get("response_format"))

    def read(self, response: Response) -> None:
        """Set a finished answer's `parsed`, or else its `parse_error`. This runs the user's validators."""
        assert response.finish_reason
        response.cut_off = response.finish_reason != "stop" or not self._is_whole(response.text)
        if response.cut_off:
            response.parse_error = f"The value was cut off {_WHY_CUT_OFF[response.finish_reason]}."
            return
        try:
            response.parsed = self._parse(response.text)
        except Exception as error:  # a validator may raise anything
            response.parse_error = f"{type(error).__name__}: {error}"

    def _is_whole(self, text: str) -> bool:
        matcher = self._start.deep_copy()
        return bool(matcher.consume_tokens(list(text.encode())) and matcher.is_accepting())


@cache
def _bytes_as_tokens() -> Any:
    return llguidance().LLTokenizer("byte")


@lru_cache(maxsize=16)
def _checked_matcher(grammar: str) -> Any:
    if len(grammar) > _SAFE_SIZE and not _survives_compiling(grammar):
        raise ConfigError("response_format is too large or too deeply nested to be compiled. Simplify it.")
    matcher = new_matcher(_bytes_as_tokens(), grammar)
    trial = matcher.deep_copy()
    if not any(trial.compute_bitmask()) or trial.is_error():
        raise ConfigError(f"response_format cannot be enforced: {_reworded(matcher.get_error())}")
    return matcher


def _survives_compiling(grammar: str) -> bool:
    command, environment = [sys.executable, "-P", "-c", _TRIAL], child_environment()
    try:
        ended = subprocess.run(
            command, input=grammar.encode(), env=environment, capture_output=True, timeout=_TRIAL_SECONDS, check=False
        )
    except subprocess.TimeoutExpired:
        return False
    return ended.returncode >= 0


def _reworded(error: str) -> str:
    """Without the library's own options, and its quotes from a grammar that the user never wrote."""
    if "coerce_one_of" in error:
        return "its 'oneOf' has options that may overlap. Use 'anyOf'."
    return (
        re.sub(r"^at \d+\(\d+\): |\n +\d+ \| .*", "", error, flags=re.DOTALL).strip()[:1000] or "no text can meet it."
    )
