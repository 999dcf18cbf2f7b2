"""How large a constraint may be. Nothing here recurses further than its limit."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any
from urllib.parse import unquote

from nbinfer.errors import ConfigError

MAX_CHARACTERS = 1_000_000
MAX_NESTING = 100  # of objects and lists; llguidance reads no JSON deeper than 128
MAX_DEPTH = 250  # the same, with each $ref followed


def check_size(value: Any, name: str) -> None:
    """For any data, also if it holds itself. It counts the strings' characters, and one for each value and key."""
    size, waiting = 0, [(value, 1)]
    while waiting:
        item, nesting = waiting.pop()
        parts = [*item, *item.values()] if isinstance(item, Mapping) else item if isinstance(item, list | tuple) else ()
        size += len(item) if isinstance(item, str) else len(parts)
        if size > MAX_CHARACTERS:
            raise ConfigError(f"{name} is too large: the limit is {MAX_CHARACTERS:,} characters. Shorten it.")
        if parts and nesting > MAX_NESTING:
            raise ConfigError(f"{name} is nested too deeply: the limit is {MAX_NESTING} levels. Flatten it.")
        waiting += ((part, nesting + 1) for part in parts)


def check_depth(schema: dict[str, Any]) -> None:
    """A reference that leads back to where it came from counts once."""
    heights: dict[int, int] = {}

    def height(node: Any, depth: int) -> int:
        if not isinstance(node, dict | list):
            return 0
        if depth + heights.get(id(node), 0) > MAX_DEPTH:
            raise ConfigError(
                f"response_format is nested too deeply: with each '$ref' followed, the limit is {MAX_DEPTH} levels. "
                "Flatten it."
            )
        if id(node) not in heights:
            heights[id(node)] = highest = 0
            for part in [*node.values(), referenced(schema, node)] if isinstance(node, dict) else node:
                highest = max(highest, height(part, depth + 1))
            heights[id(node)] = highest + 1
        return heights[id(node)]

    height(schema, 0)


def referenced(schema: dict[str, Any], node: dict[str, Any]) -> Any:
    """What the node's `$ref` points to within the schema, if anything."""
    pointer = node.get("$ref")
    if not (isinstance(pointer, str) and (pointer + "/").startswith("#/")):
        return None
    target: Any = schema
    for step in unquote(pointer).split("/")[1:]:
        if isinstance(target, list) and step.isdecimal() and len(step) < 9 and int(step) < len(target):
            target = target[int(step)]
        elif isinstance(target, dict):
            target = target.get(step.replace("~1", "/").replace("~0", "~"))
        else:
            return None
    return target
