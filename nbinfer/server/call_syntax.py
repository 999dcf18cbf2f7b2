"""Reads tool calls that are not written in JSON. Each reader raises ValueError at text that is not its syntax."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

Call = tuple[Any, Any]  # a name and arguments, as yet unchecked
GEMMA_QUOTE = '<|"|>'

_SEPARATORS = re.compile(r"[\s;,]*")
_CONSTANTS = {"True": "true", "False": "false", "None": "null"}
_STRING = r"""(?P<string>"(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*')|(?P<unclosed>["'])"""
_PYTHON_PARTS = re.compile(rf"{_STRING}|(?P<word>[\w.-]+)\s*(?P<sign>[(=]?)|(?P<end>\))", re.DOTALL)
_GEMMA_PARTS = re.compile(
    rf'<\|"\|>(?P<raw>.*?)<\|"\|>|{_STRING}|(?<=[{{,])(?P<key>[^][<{{}},:"]+):|(?P<word>\w+)', re.DOTALL
)
_ESCAPE_OR_QUOTE = re.compile(r'\\(.)|"', re.DOTALL)
_XML_FUNCTION = re.compile(r"\s*<function=([^<>]+)>(.*)</function>\s*", re.DOTALL)
_XML_PARAMETER = re.compile(r"\s*<parameter=([^<>]+)>\n?(.*?)\n?</parameter>\s*(?=<parameter=|\Z)", re.DOTALL)


def json_values(text: str) -> Iterator[Any]:
    place = 0
    while (place := _SEPARATORS.match(text, place).end()) < len(text):  # type: ignore[union-attr]
        value, place = json.JSONDecoder(strict=False).raw_decode(text, place)
        yield value


def python_calls(text: str) -> list[Call]:
    """Such as `[sky(at='Oslo'), time()]`, with or without the brackets."""
    text = text.strip()
    text = _PYTHON_PARTS.sub(_as_json, text[1:-1] if text[:1] + text[-1:] == "[]" else text)
    return [_pair(value) for value in json_values(text)]


def gemma_call(text: str) -> Call:
    """Such as `call:sky{at:<|"|>Oslo<|"|>}`."""
    name, brace, rest = text.strip().removeprefix("call:").partition("{")
    return name, json.loads(_GEMMA_PARTS.sub(_as_json, brace + rest), strict=False)


def xml_call(text: str, schemas: Mapping[str, Any]) -> Call:
    """Such as `<function=sky><parameter=at>Oslo</parameter></function>`. Only a schema tells 12 from "12"."""
    if not (function := _XML_FUNCTION.fullmatch(text)):
        raise ValueError
    name, body, place, arguments = function[1], function[2].strip(), 0, {}
    while place < len(body):
        if not (parameter := _XML_PARAMETER.match(body, place)):
            raise ValueError
        arguments[parameter[1]] = _typed(parameter[2], _types(schemas.get(name), parameter[1]))
        place = parameter.end()
    return name, arguments


def _pair(value: Any) -> Call:
    if not (isinstance(value, list) and len(value) == 2):
        raise ValueError
    return value[0], value[1]


def _as_json(found: re.Match[str]) -> str:
    """A call becomes `["name", {arguments}]`."""
    match {name: text for name, text in found.groupdict().items() if text is not None}:
        case {"unclosed": _}:  # each later quote would be searched to the end too
            raise ValueError
        case {"raw": text}:
            return json.dumps(text)
        case {"string": text}:
            return f'"{_ESCAPE_OR_QUOTE.sub(_json_escape, text[1:-1])}"'
        case {"word": name, "sign": "("}:
            return f'["{name}", {{'
        case {"word": key, "sign": "="} | {"key": key}:
            return json.dumps(key.strip()) + ":"
        case {"word": word}:
            return _CONSTANTS.get(word, word)
    return "}]"


def _json_escape(found: re.Match[str]) -> str:
    """As in Python, a backslash that begins no escape stands for itself."""
    letter = found[1] or '"'
    return letter if letter == "'" else "\\" + letter if letter in '"\\/bfnrtu' else "\\\\" + letter


def _typed(text: str, types: set[str]) -> Any:
    if types != {"string"}:
        with suppress(ValueError):
            value = json.loads(_PYTHON_PARTS.sub(_as_json, text), strict=False)
            if "string" not in types or types & _types_of(value) - {"string"}:
                return value
    return text


def _types_of(value: Any) -> set[str]:
    names = {str: "string", bool: "boolean", int: "integer number", float: "number", list: "array", dict: "object"}
    return set(names.get(type(value), "null").split())


def _types(schema: Any, parameter: str) -> set[str]:
    """The JSON types that a tool's schema names for a parameter. A caller's schema may have any shape."""
    types: set[str] = set()
    seen, left = set(), [_part(schema, "properties", parameter)]
    while left:
        if isinstance(each := left.pop(), dict) and id(each) not in seen:
            seen.add(id(each))
            types.update(map(str, _listed(each, "type")), *map(_types_of, _listed(each, "enum", "const")))
            left += _listed(each, "anyOf", "oneOf", "allOf")
            left += [_part(schema, *str(target).split("/")[1:]) for target in _listed(each, "$ref")]
    return types


def _listed(schema: dict[str, Any], *keywords: str) -> list[Any]:
    values = [schema[keyword] for keyword in keywords if keyword in schema]
    return [each for value in values for each in (value if isinstance(value, list) else [value])]


def _part(schema: Any, *path: str) -> Any:
    for step in path:
        schema = schema.get(step) if isinstance(schema, dict) else None
    return schema
