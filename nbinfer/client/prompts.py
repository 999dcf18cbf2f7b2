"""From whatever a user passes as prompts to plain data, without importing the library that made it."""

from __future__ import annotations

import math
import numbers
import os
from collections.abc import Callable, Iterable, Mapping, Set
from itertools import groupby
from typing import Any

import msgspec

from nbinfer.errors import PromptError
from nbinfer.protocol import Opened
from nbinfer.vl.constants import IMAGE_TOKEN
from nbinfer.vl.sources import likeness_to_image, read_image

ImageReader = Callable[[Any], bytes]

_SHAPES = "a string, a list of messages or a list of token ids"
_NO_IMAGES = "this model reads only text"


def split_batch(prompts: Any) -> tuple[list[Any], bool]:
    """The prompts, and whether they are a batch rather than one prompt."""
    if hasattr(prompts, "columns"):
        raise PromptError("A whole table is no batch of prompts. Give one of its columns, such as frame['text'].")
    is_column = hasattr(prompts, "to_list")  # a Series of numbers is a column of bad rows, not one list of ids
    prompts = prompts.to_list() if is_column else _from_array(prompts)
    if isinstance(prompts, str | bytes | tuple | Mapping | Set) or not isinstance(prompts, Iterable):
        return [prompts], False
    items = list(prompts)
    if items and not is_column and (all(map(_is_id, items)) or all(isinstance(item, Mapping) for item in items)):
        return [items], False
    return items, True


def encode(prompt: Any, templated: bool, reader: ImageReader | None = None) -> dict[str, Any]:
    """The fields of a Request that hold this prompt. A model without a `reader` takes only text."""
    prompt, sources = _from_array(prompt), list[Any]()
    if isinstance(prompt, tuple):
        if reader is None:
            raise PromptError(f"A tuple means (text, image), and {_NO_IMAGES}. For a batch, give a list.")
        text, sources = _split_pair(prompt)
        prompt = _with_places([IMAGE_TOKEN] * len(sources) + [text], [text])
    fields = _encode_text(prompt, templated, sources)
    if not sources:
        return fields
    if reader is None:
        raise PromptError(f"The prompt has an image, but {_NO_IMAGES}. Use a vision-language model.")
    texts = [message.get("content") or "" for message in fields["messages"]] if templated else [fields["text"]]
    if (places := sum(text.count(IMAGE_TOKEN) for text in texts)) != len(sources):
        raise PromptError(f"The prompt has {IMAGE_TOKEN} {places} times, but {len(sources)} images. They must match.")
    return fields | {"images": [reader(source) for source in sources]}


def image_reader(model: Opened) -> ImageReader | None:
    """For one call: an image that several of its rows name is read once."""
    if not model.sees_images:
        return None
    known: dict[Any, tuple[Any, bytes]] = {}

    def read(source: Any) -> bytes:
        key = source if isinstance(source, str | os.PathLike) else id(source)
        if key not in known:
            known[key] = source, read_image(source, model.config.get("allowed_media_domains"))
        return known[key][1]

    return read


def image_of_part(part: Any) -> Any:
    """What a message's part gives as its image; None if it gives none."""
    kind = part.get("type") if isinstance(part, Mapping) else None
    if kind not in ("image_url", "image_data", "image"):
        return None
    holder = part[kind] if isinstance(part.get(kind), Mapping) else part
    return next((holder[key] for key in (kind, "url", "data", "path") if holder.get(key) is not None), None)


def _split_pair(pair: tuple[Any, ...]) -> tuple[str, list[Any]]:
    if len(pair) == 2:
        text, images = sorted(pair, key=lambda item: (not isinstance(item, str), likeness_to_image(item)))
        if isinstance(text, str) and likeness_to_image(images):
            return text, list(images) if isinstance(images, list | tuple) else [images]
    raise PromptError(
        "A tuple must be (text, image) or (text, [images]), where an image is a PIL image, a file's path or a URL. "
        "For a batch, give a list."
    )


def _with_places(pieces: list[str], texts: list[str]) -> str:
    """Images stay where they are among the pieces, unless the texts themselves mark places for them."""
    if any(IMAGE_TOKEN in text for text in texts):
        return "\n".join(texts)
    return "".join(("" if mark else "\n").join(run) for mark, run in groupby(pieces, IMAGE_TOKEN.__eq__))


def _encode_text(prompt: Any, templated: bool, sources: list[Any]) -> dict[str, Any]:
    """Adds the images of messages to `sources`."""
    if isinstance(prompt, str):
        if not (prompt.strip() if templated else prompt):
            raise PromptError("The prompt is empty. Give some text, or leave this row out.")
        text = _plain(str(prompt), str)
        return {"messages": [{"role": "user", "content": text}]} if templated else {"text": text}
    if not isinstance(prompt, list):
        raise PromptError(f"The prompt is {_describe(prompt)}. It must be {_SHAPES}.")
    if not prompt:
        raise PromptError(f"The prompt is an empty list. It must be {_SHAPES}.")
    if isinstance(prompt[0], Mapping):
        if not templated:
            raise PromptError("Messages need the chat template, which score() and do_preprocess=False leave out.")
        messages = [_message(message, place, sources) for place, message in enumerate(prompt)]
        if not any((message.get("content") or "").strip() or message.get("tool_calls") for message in messages):
            raise PromptError("The prompt is empty: none of its messages has any text.")
        return {"messages": _plain(messages, list[dict[str, Any]])}
    for place, item in enumerate(prompt):
        if not _is_id(item):
            raise PromptError(f"Item {place} of the prompt is {_describe(item)}. A prompt must be {_SHAPES}.")
        if abs(item) >= 2**63:
            raise PromptError(f"Token id {item}, at position {place}, is outside the model's vocabulary.")
    return {"tokens": [int(item) for item in prompt]}


def _message(message: Any, place: int, sources: list[Any]) -> dict[str, Any]:
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise PromptError(f"Message {place} has no role. A message looks like {{'role': 'user', 'content': 'Hi'}}.")
    content = _from_array(message.get("content"))
    if isinstance(content, list):
        images = [image_of_part(part) for part in content]
        pieces = [
            _text_of_part(part, place) if image is None else IMAGE_TOKEN
            for part, image in zip(content, images, strict=True)
        ]
        texts = [piece for piece, image in zip(pieces, images, strict=True) if image is None]
        sources += [image for image in images if image is not None]
        content = _with_places(pieces, texts)
    if content is None and message.get("tool_calls"):
        return dict(message)
    if not isinstance(content, str):
        raise PromptError(f"The content of message {place} is {_describe(content)}. It must be a string.")
    return {**message, "content": str(content)}


def _text_of_part(part: Any, place: int) -> str:
    if not isinstance(part, Mapping) or part.get("type") != "text" or not isinstance(part.get("text"), str):
        raise PromptError(
            f"Message {place} has a part that is neither {{'type': 'text', 'text': ...}} nor an image, such as "
            "{'type': 'image_url', 'image_url': {'url': ...}}."
        )
    return str(part["text"])


def _plain(value: Any, kind: Any) -> Any:
    """A copy that is sure to reach the supervisor, whatever the caller later does to the original."""
    try:
        return msgspec.msgpack.decode(msgspec.msgpack.encode(value), type=kind)
    except UnicodeError as error:
        raise PromptError(f"The prompt is not valid Unicode ({error}). Read its file in the right encoding.") from None
    except (TypeError, OverflowError, RecursionError, msgspec.MsgspecError) as error:
        raise PromptError(f"Messages can hold only plain data, as in JSON: {error}") from None


def _from_array(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value


def _is_id(item: object) -> bool:
    return isinstance(item, numbers.Integral) and not isinstance(item, bool)


def _describe(value: object) -> str:
    if isinstance(value, float) and math.isnan(value):
        return "NaN, a missing value"
    if value is None or type(value).__name__ in ("NAType", "NaTType"):
        return f"{value}, a missing value"
    return f"of type {type(value).__name__}"
