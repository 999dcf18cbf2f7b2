"""A message's content as requests carry it: one text, with IMAGE_TOKEN in each image's place."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import groupby, zip_longest
from typing import Any

from nbinfer.protocol.messages import IMAGE_TOKEN

CONTENT_PARTS = "content_parts"  # a message's key for the pieces of that text, which a template may join its own way


def with_places(texts: Sequence[str | None]) -> list[str]:
    """None is an image. Images stay where they are, unless the texts themselves mark places for them."""
    if any(text and IMAGE_TOKEN in text for text in texts):
        return [text for text in texts if text is not None]
    return [IMAGE_TOKEN if text is None else text for text in texts]


def joined(pieces: Sequence[str]) -> str:
    return "".join(("" if mark else "\n").join(run) for mark, run in groupby(pieces, IMAGE_TOKEN.__eq__))


def as_given(
    messages: list[dict[str, Any]], images: Sequence[Any], sizes: Sequence[dict[str, int]]
) -> list[dict[str, Any]]:
    """A request's messages in the form that a call takes."""
    left = [{"type": "image", "image": image, **(size or {})} for image, size in zip_longest(images, sizes)]
    given = []
    for message in map(dict, messages):
        pieces, text = message.pop(CONTENT_PARTS, None), message.get("content", "") or ""
        count = text.count(IMAGE_TOKEN)
        if pieces or left[:count]:
            texts = pieces if pieces and joined(pieces) == text else [text]
            message["content"], left = [{"type": "text", "text": each} for each in texts] + left[:count], left[count:]
        given.append(message)
    return given
