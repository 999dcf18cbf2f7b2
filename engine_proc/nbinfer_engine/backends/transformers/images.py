"""A prompt with images, through the model's own processor."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any

import transformers

from nbinfer.protocol.messages import Task
from nbinfer_engine.diagnostics.failures import RowFailed, fatal_kind
from nbinfer_engine.vision.admission import (
    asked_size,
    loading_for_images,
    misshapen,
    read_pixels,
    require_places,
    require_room,
)
from nbinfer_engine.vision.scaling import scaled, tiled_side, token_side


class ImageProcessor:
    def __init__(self, folder: Path, model: Any, trust_remote_code: bool, mark: Callable[[], None]) -> None:
        self._folder, self._model, self._trust_remote_code, self._mark = folder, model, trust_remote_code, mark

    def process(self, task: Task, session_len: int | None = None) -> tuple[list[int], dict[str, Any]]:
        """The prompt's tokens, and the model's other inputs. Those are large, so a waiting task does not keep them."""
        processor, text = self._processor, task.text or ""
        # A processor may not notice, and the model would then raise.
        if (token := getattr(processor, "image_token", None)) and str(token) in text:
            require_places(task, text.count(str(token)))
        images = [self._image(task, place) for place in range(len(task.images))]
        side = token_side(processor.image_processor) if task.image_sizes else 0
        if side and session_len:  # before the processor takes gigabytes for them
            tokens = sum(image.width * image.height // side**2 - 1 for image in images)
            require_room(task, len(task.prompt) + tokens, session_len)
        is_scaled = side or (task.image_sizes and tiled_side(processor.image_processor))
        self._mark()
        start = processor.tokenizer.bos_token
        try:
            inputs = processor(
                text=[text],
                images=[images],
                add_special_tokens=not (start and text.startswith(start)),
                return_tensors="pt",
                **({"do_resize": False} if is_scaled else {}),
            )
        except Exception as error:  # each processor has its own checks
            if fatal_kind(error):
                raise
            raise RowFailed("invalid_request", f"The model's processor refused the prompt: {error!r}") from None
        inputs = dict(inputs.to(self._model.device, dtype=self._model.dtype))
        inputs.pop("attention_mask", None)
        return inputs.pop("input_ids")[0].tolist(), inputs

    def _image(self, task: Task, place: int) -> Any:
        """A processor takes one size for all of a prompt's images, so they are scaled here if any asks for its own."""
        image = read_pixels(task, place)
        try:
            size = asked_size(task, place)
            return scaled(image, size, self._processor.image_processor) if task.image_sizes else image
        except ValueError as error:
            raise misshapen(image, error) from None

    @cached_property
    def _processor(self) -> Any:
        with loading_for_images(self._mark):
            options = {"trust_remote_code": self._trust_remote_code, "local_files_only": True}
            try:
                processor = transformers.AutoProcessor.from_pretrained(self._folder, **options)
            except ImportError:
                if (kind := transformers.PROCESSOR_MAPPING.get(type(self._model.config), None)) is None:
                    raise
                processor = _without_video(kind).from_pretrained(self._folder, **options)
            if not hasattr(processor, "image_processor") or not hasattr(processor, "tokenizer"):
                raise ValueError(f"{self._folder} has no processor for images and text")
            return processor


def _without_video(kind: Any) -> Any:
    """Only a processor's part for videos needs torchvision."""
    parts = [name for name in kind.get_attributes() if name != "video_processor"]
    return type(kind.__name__, (kind,), {"get_attributes": classmethod(lambda cls: list(parts))})
