"""From a request's settings to an llguidance grammar. The client and the engine each derive it."""

from __future__ import annotations

import json
from collections.abc import Mapping
from functools import lru_cache
from types import ModuleType
from typing import Any

from nbinfer.errors import ConfigError
from nbinfer.structured.formats import read_format
from nbinfer.structured.schema import prepare

_WHITESPACE = r"\x20|\x0D?\x0A[\x20\x09]{0,24}"  # between two parts of a value: a space, or one indented line break


def llguidance() -> ModuleType:
    try:
        import llguidance
    except ImportError as error:
        raise ConfigError(f"response_format and choices need llguidance ({error}): pip install llguidance") from None
    return llguidance


def grammar_of(fields: Mapping[str, Any]) -> str | None:
    """None for free text. `fields` are those of a GenerationConfig."""
    wanted, choices = read_format(fields.get("response_format")), fields.get("choices")
    if wanted is not None and choices:
        raise ConfigError("response_format and choices cannot both shape one answer. Leave one of them out.")
    if choices:
        options = " | ".join(json.dumps(choice, ensure_ascii=False) for choice in choices)
        return "start: CHOICE\nCHOICE: " + options.replace("\x7f", r"\u007f")
    if isinstance(wanted, str):
        return f"start: /{llguidance().regex_to_lark(wanted, 'd')}/"  # \d is 0 to 9, not the digits of every script
    return None if wanted is None else _json_grammar(json.dumps(wanted))


@lru_cache(maxsize=16)
def _json_grammar(schema_text: str) -> str:
    schema, options = prepare(json.loads(schema_text)), {"whitespace_pattern": _WHITESPACE}
    compile_schema = llguidance().LLMatcher.grammar_from_json_schema
    try:
        return str(compile_schema(json.dumps(schema), overrides=options))
    except ValueError as error:
        raise ConfigError(f"response_format's schema cannot be read: {error}.") from None


def new_matcher(tokenizer: Any, grammar: str) -> Any:
    """It never raises: ask `is_error()`."""
    library = llguidance()
    # Verbose errors would quote the answer so far.
    return library.LLMatcher(tokenizer, grammar, log_level=0, limits=library.LLParserLimits(verbose_errors=False))
