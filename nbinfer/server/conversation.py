"""From OpenAI's messages to a chat template's. Each is built afresh, so nothing unchecked passes through."""

from __future__ import annotations

import json
from typing import Any

from nbinfer.config.checked import JSON_OBJECT, TEXT, WORD, Rule, integer, one_of, satisfying
from nbinfer.server.fields import ANYTHING, LIST, OBJECT, only, read
from nbinfer.server.media import Media
from nbinfer.server.refusal import Refusal

_MESSAGE = {
    "role": one_of("system", "developer", "user", "assistant", "tool"),
    "content": satisfying("a string or a list of parts", lambda value: isinstance(value, str | list)),
    "name": TEXT,
    "tool_calls": LIST,
    "tool_call_id": TEXT,
    "reasoning_content": TEXT,
    "annotations": only([], "no chat template reads them"),
    "parsed": ANYTHING,  # the openai client's copy of `content`
}
_TOOL_CALL = {"id": TEXT, "type": one_of("function"), "function": OBJECT, "index": integer(0)}
_ARGUMENTS = Rule(
    "a JSON object, written as a string",
    lambda value: JSON_OBJECT.convert(json.loads(value or "{}") if isinstance(value, str) else value),
)
_FUNCTION = {"name": WORD, "arguments": _ARGUMENTS, "parsed_arguments": ANYTHING}
_IMAGE_URL = {"url": WORD, "detail": one_of("auto", "high")}


def read_messages(given: list[Any], media: Media) -> list[dict[str, Any]]:
    messages = [_message(each, f"messages[{place}]", media) for place, each in enumerate(given)]
    if messages[-1].get("tool_calls"):
        raise Refusal("The last message calls tools. Add a `tool` message with each result.", "messages")
    return messages


def _message(given: object, at: str, media: Media) -> dict[str, Any]:
    fields = read(given, _MESSAGE, "role", at=at)
    message = {name: value for name, value in fields.items() if name in ("name", "tool_call_id", "reasoning_content")}
    message["role"] = "system" if fields["role"] == "developer" else fields["role"]
    if calls := fields.get("tool_calls"):
        message["tool_calls"] = [_tool_call(each, f"{at}.tool_calls[{place}]") for place, each in enumerate(calls)]
    elif "content" not in fields:
        raise Refusal(f"{at}.content is missing.", f"{at}.content", code="missing_required_parameter")
    content = fields.get("content", "")
    if isinstance(content, list):
        content = [_part(each, f"{at}.content[{place}]", media) for place, each in enumerate(content)]
    return message | {"content": content}


def _tool_call(given: object, at: str) -> dict[str, Any]:
    fields = read(given, _TOOL_CALL, "function", at=at)
    function = read(fields["function"], _FUNCTION, "name", at=f"{at}.function")
    called = {"name": function["name"], "arguments": function.get("arguments", {})}
    return {"id": fields.get("id", ""), "type": "function", "function": called}


def _part(given: object, at: str, media: Media) -> dict[str, Any]:
    kinds = {"type": one_of("text", "image_url")}
    kind = read({"type": given.get("type")} if isinstance(given, dict) else given, kinds, "type", at=at)["type"]
    if kind == "text":
        return read(given, kinds | {"text": TEXT}, "text", at=at)
    image = read(given, kinds | {"image_url": ANYTHING}, "image_url", at=at)["image_url"]
    url = read({"url": image} if isinstance(image, str) else image, _IMAGE_URL, "url", at=f"{at}.image_url")["url"]
    return {"type": "image", "image": media.read(url, f"{at}.image_url.url")}
