"""Between an image file's bytes and the pixels that a model sees."""

from __future__ import annotations

import io
import math
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING

from nbinfer.errors import PromptError

if TYPE_CHECKING:
    from PIL.Image import Image

MOST_PIXELS = 80_000_000
# Pillow knows many more, and hands some of them to other programs.
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM")


def is_pil_image(value: object) -> bool:
    module = sys.modules.get("PIL.Image")
    return module is not None and isinstance(value, module.Image)


def decode(content: bytes) -> Image:
    try:
        from PIL import Image, UnidentifiedImageError
    except ImportError:
        raise PromptError("Images need Pillow: pip install 'nbinfer[transformers]'.") from None
    Image.init()
    with _reading():
        try:
            image = Image.open(io.BytesIO(content), formats=[name for name in _FORMATS if name in Image.OPEN])
        except UnidentifiedImageError:
            raise PromptError(
                f"The image's {len(content):,} bytes are in none of these formats: {', '.join(_FORMATS)}."
            ) from None
    return as_rgb(image)


def count_pixels(content: bytes) -> int:
    """From the header alone. 0 for a file that `decode` will refuse anyway."""
    with suppress(ImportError):
        from PIL import Image

        Image.init()
        # Not Image.open, which prints a warning about a large image.
        for opener, accepts in (Image.OPEN[name] for name in _FORMATS if name in Image.OPEN):
            with suppress(PromptError), _reading():
                if accepts is None or accepts(content[:16]):
                    return math.prod(opener(io.BytesIO(content), "").size)
    return 0


def encode(image: Image) -> bytes:
    file = io.BytesIO()
    as_rgb(image).save(file, "PNG", compress_level=1)
    return file.getvalue()


def as_rgb(image: Image) -> Image:
    """A copy as a viewer would show it: turned as its EXIF data says, and on white where it is transparent."""
    from PIL import Image, ImageOps

    if not 0 < image.width * image.height <= MOST_PIXELS:
        raise PromptError(f"The image is {image.width} x {image.height}. It must have 1 to {MOST_PIXELS:,} pixels.")
    with _reading():
        image = ImageOps.exif_transpose(image)
        if image.mode.startswith("I;16"):  # converting would clip it at 255
            image = image.convert("I").point(lambda value: value / 257).convert("L")
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        return image.convert("RGB")


@contextmanager
def _reading() -> Iterator[None]:
    try:
        yield
    except (PromptError, MemoryError):
        raise
    except Exception as error:  # Pillow's decoders raise all kinds
        raise PromptError(f"The image cannot be decoded: {error}") from None
