"""From a request's settings to its constraint, and from that to an llguidance matcher."""

from __future__ import annotations

import json
from collections.abc import Mapping
from functools import lru_cache
from typing import Any, Literal, NamedTuple

from nbinfer.config.response_format import read_format
from nbinfer.errors import ConfigError
from nbinfer.structured.json_grammar import JsonGrammar, library_rule, literal
from nbinfer.structured.schema import prepare


class Constraint(NamedTuple):
    kind: Literal["choices", "regex", "json"]
    source: str  # the pattern; or the choices or the schema, as JSON


def constraint_of(fields: Mapping[str, Any]) -> Constraint | None:
    """None for free text. `fields` are those of a GenerationConfig."""
    wanted, choices = read_format(fields.get("response_format")), fields.get("choices")
    if wanted is not None and choices:
        raise ConfigError("response_format and choices cannot both shape one answer. Leave one of them out.")
    if choices:
        return Constraint("choices", json.dumps(choices))
    if isinstance(wanted, str):
        return Constraint("regex", wanted)
    return None if wanted is None else _json_constraint(json.dumps(wanted))


@lru_cache(maxsize=16)
def _json_constraint(text: str) -> Constraint:
    try:
        return Constraint("json", json.dumps(prepare(json.loads(text)), ensure_ascii=False, allow_nan=False))
    except ConfigError:
        raise
    except ValueError as error:
        raise ConfigError(f"response_format's schema cannot be read: {error}.") from None


def new_matcher(tokenizer: Any, constraint: Constraint, lead: str = "") -> Any:
    """It never raises: ask `is_error()`. It can crash, so only the engine and the checker's process call it.

    `lead` is text that must come before the answer.
    """
    import llguidance

    def compiled(rule: str) -> Any:
        # With forcing, fixed text could be written only in its usual tokens. Verbose errors would quote the answer.
        grammar = f'%llguidance {{"no_forcing": true}}\nstart: {lead and literal(lead)} {rule}'
        # Ten times the usual items, since every key of every object in a union may come first.
        limits = llguidance.LLParserLimits(max_items_in_row=20_000, step_max_items=500_000, verbose_errors=False)
        return llguidance.LLMatcher(tokenizer, grammar, log_level=0, limits=limits)

    kind, source = constraint
    if kind == "choices":
        return compiled("CHOICE\nCHOICE: " + " | ".join(map(literal, json.loads(source))))
    if kind == "regex":
        return compiled(f"/{llguidance.regex_to_lark(source, 'd')}/")  # \d is 0 to 9, not the digits of every script
    schema = json.loads(source)
    plain = compiled(library_rule(schema))
    if plain.is_error() or source.count('"$id": ') > ("$id" in schema):  # an inner $id changes what a $ref means
        return plain
    # A part that no value meets is an error by itself, where the whole schema only leaves it out.
    freer = compiled(JsonGrammar(schema).lark())
    return plain if freer.is_error() else freer
