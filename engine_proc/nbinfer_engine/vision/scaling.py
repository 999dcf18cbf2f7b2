"""An image at the size that its prompt asks for. `processor` is an image processor of transformers, or None."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

from nbinfer.vl.pixels import MOST_PIXELS
from nbinfer.vl.sizes import Size

if TYPE_CHECKING:
    from PIL.Image import Image

_BICUBIC = 3


def token_side(processor: Any) -> int:
    """In pixels, for a processor that keeps an image's shape and limits its area, as Qwen's do. Otherwise 0."""
    limits = getattr(processor, "size", None) or {}
    if not (hasattr(processor, "merge_size") and limits.get("shortest_edge") and limits.get("longest_edge")):
        return 0
    return int(processor.patch_size * processor.merge_size)


def tiled_side(processor: Any) -> int:
    """For a processor that brings an image's longer side to this length and cuts it into tiles, as SmolVLM's does."""
    has_tiles = getattr(processor, "do_image_splitting", False) and hasattr(processor, "max_image_size")
    return int(processor.size["longest_edge"]) if has_tiles and processor.do_resize else 0


def scaled(image: Image, size: Size, processor: Any) -> Image:
    resample = getattr(processor, "resample", None)
    return image.resize(scaled_size(image, size, processor), resample if isinstance(resample, int) else _BICUBIC)


def scaled_size(image: Image, size: Size, processor: Any) -> tuple[int, int]:
    """Width and height. What is asked for overrules the model's limits. Raises ValueError if it cannot be had."""
    width, height = size.get("resized_width", image.width), size.get("resized_height", image.height)
    side, least, most = token_side(processor), 1, MOST_PIXELS
    if side and "resized_width" not in size:
        least, most = processor.size["shortest_edge"], processor.size["longest_edge"]
    most = size.get("max_pixels", max(most, size.get("min_pixels", 0)))
    least = size.get("min_pixels", min(least, most))
    if side:
        from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

        rounded = smart_resize(height, width, side, least, most)
        if math.prod(rounded) > most and "max_pixels" in size:  # growing to `least` rounds up
            rounded = smart_resize(*rounded, side, 0, most)
        return rounded[1], rounded[0]
    if (longest := tiled_side(processor)) and "resized_width" not in size:
        lengths = (longest * each // max(width, height) for each in (width, height))
        width, height = (max(1, each + each % 2 * (each < longest)) for each in lengths)
    factor = math.sqrt(min(max(width * height, least), most) / (width * height))
    if longest and factor < 1 and "min_pixels" not in size:  # the processor would round up to whole tiles
        tile, length = processor.max_image_size["longest_edge"], max(width, height)
        factor = (length * factor // tile * tile + 0.5) / length if length * factor > tile else factor
    rounding = math.ceil if factor > 1 else math.floor
    width, height = max(1, rounding(width * factor)), max(1, rounding(height * factor))
    if longest and max(width, height) > longest:
        raise ValueError(f"it would become {width} x {height}, and the model reads no side over {longest} pixels")
    return width, height


def tiles(image: Image, columns: int, rows: int, tile: tuple[int, int]) -> list[Image]:
    """The image, stretched to fill a grid of tiles of this width and height, and cut up row by row."""
    width, height = tile
    whole = image.resize((columns * width, rows * height), _BICUBIC)
    corners = ((column * width, row * height) for row in range(rows) for column in range(columns))
    return [whole.crop((left, top, left + width, top + height)) for left, top in corners]
