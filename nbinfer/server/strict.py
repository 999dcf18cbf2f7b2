"""A model that writes freely cannot be held to a strict tool's schema, but only what fits is passed on as a call."""

from __future__ import annotations

import json
import re
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from jsonschema import Draft202012Validator, ValidationError, validators  # type: ignore[import-untyped]
from referencing import Registry

from nbinfer.response import Response
from nbinfer.server.errors import ApiError
from nbinfer.structured.answer_parser import AnswerParser

_SECONDS = 10.0  # for all checks of a request: a small schema can take exponential time


class StrictChecks:
    def __init__(self) -> None:
        self._seconds_left, self._deadline = _SECONDS, 0.0

    def of(self, name: str, schema: dict[str, Any]) -> Callable[[dict[str, Any]], bool]:
        body = {keyword: value for keyword, value in schema.items() if keyword != "$schema"}
        # Under either of these, the caller's patterns would reach Python's `re`.
        if found := re.search(r'"(patternProperties|\$schema)": ', json.dumps(body)):
            raise ApiError(f"The strict tool {name!r} cannot have {found[1]} there. Leave strict out.", "tools")
        kind = validators.validator_for({"$schema": str(schema.get("$schema"))}, Draft202012Validator)
        rules = kind.VALIDATORS | {keyword: partial(_by_grammar, keyword) for keyword in ("pattern", "format")}
        kind = validators.extend(kind, {keyword: partial(self._in_time, rule) for keyword, rule in rules.items()})
        return partial(self._fits, kind(body, registry=Registry()))  # with an empty registry, no $ref is ever fetched

    def _fits(self, validator: Any, arguments: dict[str, Any]) -> bool:
        self._deadline = time.monotonic() + self._seconds_left
        try:
            return bool(validator.is_valid(arguments))
        except Exception:  # a caller's schema can make the validator raise anything
            return False
        finally:
            self._seconds_left = self._deadline - time.monotonic()

    def _in_time(self, rule: Callable[..., Any], *arguments: Any) -> Any:
        if time.monotonic() > self._deadline:
            raise TimeoutError
        return rule(*arguments)


def schema_format(schema: dict[str, Any]) -> dict[str, Any]:
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "call", "schema": schema}}}


def _by_grammar(keyword: str, validator: object, value: str, instance: object, schema: object) -> Iterator[Exception]:
    """On a caller's pattern, Python's `re` could take exponential time."""
    if isinstance(instance, str) and (reader := AnswerParser.of(schema_format({"type": "string", keyword: value}))):
        reader.read(response := Response(json.dumps(instance, ensure_ascii=False), 0, 0, "stop"))
        if response.parse_error:
            yield ValidationError(f"It does not fit its {keyword}.")
