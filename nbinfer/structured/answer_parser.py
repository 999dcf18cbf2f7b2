"""The client's side of a constrained answer: its constraint is checked before any work, and its text is read after."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

from nbinfer.config.constraint_limits import check_size
from nbinfer.response import Response
from nbinfer.structured import checker
from nbinfer.structured.grammar import Constraint, constraint_of

_WHY_CUT_OFF = {
    "length": "by max_new_tokens or session_len",
    "stop": "by a stop word, a stop token or the repetition limit",
    "abort": "when the request was cancelled",
    "error": "when the request failed",
}
_STILL_THINKING = " The model was still thinking: raise max_new_tokens, or set max_thinking_tokens."


class AnswerParser:
    def __init__(self, constraint: Constraint, response_format: Any) -> None:
        checker.first_bytes(constraint)
        self._constraint = constraint
        self._choices = frozenset(json.loads(constraint.source)) if constraint.kind == "choices" else None
        model = getattr(response_format, "model", None)
        self._parse = model.model_validate_json if model else json.loads if constraint.kind == "json" else str

    @classmethod
    def of(cls, fields: Mapping[str, Any]) -> AnswerParser | None:
        """None for free text. `fields` are those of a GenerationConfig. Raises ConfigError."""
        check_size(fields.get("response_format"), "response_format")  # the server's are not checked yet
        constraint = constraint_of(fields)
        return None if constraint is None else cls(constraint, fields.get("response_format"))

    def read(self, response: Response) -> None:
        """Set a finished answer's `parsed`, or else its `parse_error`. This runs the user's validators."""
        assert response.finish_reason
        try:
            response.cut_off = response.finish_reason != "stop" or not self._is_whole(response.text)
            if response.cut_off:
                hint = _STILL_THINKING * response.ran_out_thinking
                response.parse_error = f"The value was cut off {_WHY_CUT_OFF[response.finish_reason]}.{hint}"
            else:
                response.parsed = self._parse(response.text)
        except Exception as error:  # a validator may raise anything
            response.parse_error = f"{type(error).__name__}: {error}"

    def _is_whole(self, text: str) -> bool:
        return text in self._choices if self._choices else checker.matches(self._constraint, text)
