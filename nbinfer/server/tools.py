"""A request's `tools` and `tool_choice`."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

from jsonschema import Draft202012Validator, SchemaError, ValidationError, validators  # type: ignore[import-untyped]
from referencing import Registry
from referencing.exceptions import Unresolvable

from nbinfer.config.checked import JSON_OBJECT, TEXT, WORD, one_of
from nbinfer.errors import ConfigError
from nbinfer.response import Response
from nbinfer.server.fields import BOOLEAN, OBJECT, read
from nbinfer.server.model import ServedModel
from nbinfer.server.refusal import Refusal
from nbinfer.server.tool_calls import OPEN, Bare, Parser, Tagged
from nbinfer.structured.reader import Reader

_TOOL = {"type": one_of("function"), "function": OBJECT}
_FUNCTION = {"name": WORD, "description": TEXT, "parameters": JSON_OBJECT, "strict": BOOLEAN}
_NO_PARAMETERS = {"type": "object", "properties": {}, "additionalProperties": False}


class ToolUse(NamedTuple):
    keywords: dict[str, Any]  # for the pipeline
    parser: Callable[[], Parser] = Parser


def read_tools(fields: dict[str, Any], model: ServedModel) -> ToolUse:
    functions = [_function(tool, _FUNCTION, f"tools[{place}]") for place, tool in enumerate(fields.get("tools", []))]
    by_name, choice = {function["name"]: function for function in functions}, fields.get("tool_choice", "auto")
    if len(by_name) < len(functions):
        raise Refusal("Two tools have the same name.", "tools")
    if choice == "none" or (choice == "auto" and not functions):
        return ToolUse({})
    if not functions:
        raise Refusal("This tool_choice needs `tools`.", "tool_choice")
    model.require_variable("tools", "tools")
    if fields.get("response_format", {}).get("type", "text") != "text":
        raise Refusal("response_format leaves no room for a tool call. Set tool_choice='none'.", "response_format")
    described = [{name: value for name, value in each.items() if name != "strict"} for each in functions]
    keywords: dict[str, Any] = {"tools": [{"type": "function", "function": each} for each in described]}
    if isinstance(choice, dict):
        name = _function(choice, {"name": WORD}, "tool_choice")["name"]
        if name not in by_name:
            raise Refusal(f"tool_choice names {name!r}, which is not among the tools.", "tool_choice")
        functions = [by_name[name]]
    if choice != "auto":
        schema = _call_schema(functions, (model.tool_parser or Parser).arguments_key)
        return ToolUse(keywords | _format(schema), partial(Bare, dict.fromkeys(by_name)))
    if model.tool_parser is None:
        raise Refusal(
            "This model writes tool calls in neither Qwen's nor Llama 3's format. Use tool_choice='required' or a "
            "named function, or start the server with tool_call_parser.",
            "tool_choice",
        )
    if model.tool_parser is Tagged and model.is_skipped(OPEN):
        keywords["skip_special_tokens"] = False
    checks = {name: _strict_check(each) if each.get("strict") else None for name, each in by_name.items()}
    return ToolUse(keywords, partial(model.tool_parser, checks))


def _strict_check(function: dict[str, Any]) -> Callable[[dict[str, Any]], bool]:
    """A model that writes freely cannot be held to a schema, but only what fits it is passed on as a call."""
    schema = _parameters(function)
    Reader.of(_format(schema))  # refuses what a forced call would refuse
    body = {name: value for name, value in schema.items() if name != "$schema"}
    # Under either of these, the caller's patterns would reach Python's `re`.
    if found := re.search(r'"(patternProperties|\$schema)": ', json.dumps(body)):
        raise Refusal(f"The strict tool {function['name']!r} cannot have {found[1]} there. Leave strict out.", "tools")
    kind = validators.validator_for({"$schema": str(schema.get("$schema"))}, Draft202012Validator)
    try:
        kind.check_schema(schema, format_checker=None)
    except SchemaError as error:
        raise Refusal(f"The parameters of {function['name']!r} are no JSON schema: {error.message}", "tools") from None
    kind = validators.extend(kind, {keyword: partial(_by_grammar, keyword) for keyword in ("pattern", "format")})
    # With an empty registry, no $ref is ever fetched.
    validator = kind(body, registry=Registry())

    def fits(arguments: dict[str, Any]) -> bool:
        try:
            return bool(validator.is_valid(arguments))
        except (Unresolvable, ConfigError, re.error, OverflowError):
            return False

    return fits


def _by_grammar(keyword: str, validator: object, value: str, instance: object, schema: object) -> Iterator[Exception]:
    """On a caller's pattern, Python's `re` could take exponential time."""
    if isinstance(instance, str) and (reader := Reader.of(_format({"type": "string", keyword: value}))):
        reader.read(response := Response(json.dumps(instance, ensure_ascii=False), 0, 0, "stop"))
        if response.cut_off:
            yield ValidationError(f"It does not fit its {keyword}.")


def _format(schema: dict[str, Any]) -> dict[str, Any]:
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "call", "schema": schema}}}


def _parameters(function: dict[str, Any]) -> dict[str, Any]:
    return {"type": "object", **(function.get("parameters") or _NO_PARAMETERS)}


def _function(given: object, rules: dict[str, Any], at: str) -> dict[str, Any]:
    return read(read(given, _TOOL, "function", at=at)["function"], rules, "name", at=f"{at}.function")


def _call_schema(functions: list[dict[str, Any]], arguments_key: str) -> dict[str, Any]:
    """One call of any of the functions."""
    calls, definitions = [], {}
    for place, function in enumerate(functions):
        root = f"#/$defs/tool{place}"
        definitions[f"tool{place}"] = _moved(_parameters(function), root)
        properties = {"name": {"const": function["name"]}, arguments_key: {"$ref": root}}
        calls.append(
            {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}
        )
    return {"anyOf": calls, "$defs": definitions}


def _moved(schema: Any, root: str) -> Any:
    """A schema's references to its own parts, once it lies at `root` in a larger one."""
    if isinstance(schema, list):
        return [_moved(each, root) for each in schema]
    if not isinstance(schema, dict):
        return schema
    moved = {name: _moved(value, root) for name, value in schema.items()}
    if isinstance(target := schema.get("$ref"), str) and (target == "#" or target.startswith("#/")):
        moved["$ref"] = root + target[1:]
    return moved
