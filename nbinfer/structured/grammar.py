"""From a request's settings to its constraint, and from that to an llguidance matcher."""

from __future__ import annotations

import json
from collections.abc import Mapping
from functools import lru_cache
from typing import Any, Literal, NamedTuple

from nbinfer.errors import ConfigError
from nbinfer.structured.formats import read_format
from nbinfer.structured.schema import prepare

_JSON_OPTIONS = {
    # Between two parts of a value. Without a bound, a model that wants to stop writes whitespace for ever.
    "whitespace_pattern": r"[\x20\x09]{1,2}|\x20?(\x0D?\x0A){1,2}[\x20\x09]{0,40}",
    "json_allow_general_unicode_escapes": True,
}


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
        schema = prepare(json.loads(text)) | {"x-guidance": _JSON_OPTIONS}
        return Constraint("json", json.dumps(schema, ensure_ascii=False, allow_nan=False))
    except ConfigError:
        raise
    except ValueError as error:
        raise ConfigError(f"response_format's schema cannot be read: {error}.") from None


def new_matcher(tokenizer: Any, constraint: Constraint) -> Any:
    """It never raises: ask `is_error()`. It can crash, so only the engine and the checker's process call it."""
    import llguidance

    kind, source = constraint
    if kind == "choices":
        options = " | ".join(json.dumps(choice, ensure_ascii=False) for choice in json.loads(source))
        rule = "CHOICE\nCHOICE: " + options.replace("\x7f", r"\u007f")
    elif kind == "regex":
        rule = f"/{llguidance.regex_to_lark(source, 'd')}/"  # \d is 0 to 9, not the digits of every script
    else:
        rule = f"%json {source}"
    # With forcing, fixed text could be written only in its usual tokens. Verbose errors would quote the answer so far.
    grammar = '%llguidance {"no_forcing": true}\nstart: ' + rule
    return llguidance.LLMatcher(tokenizer, grammar, log_level=0, limits=llguidance.LLParserLimits(verbose_errors=False))
