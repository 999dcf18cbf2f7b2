"""From pixels to embeddings, with transformers. This module is imported at the first image."""

from __future__ import annotations

from collections.abc import Callable
from copy import deepcopy
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
import transformers
from PIL.Image import Image
from torch import Tensor
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil

from nbinfer.errors import ModelError
from nbinfer.model.source.files import read_json
from nbinfer.system.limits import cpu_threads
from nbinfer.vl.sizes import Size
from nbinfer_engine.vision.admission import mark_layers
from nbinfer_engine.vision.scaling import scaled, scaled_size

_CLASSES = {
    "qwen2_vl": ("Qwen2VisionTransformerPretrainedModel", "Qwen2VLVisionConfig"),
    "qwen2_5_vl": ("Qwen2_5_VisionTransformerPretrainedModel", "Qwen2_5_VLVisionConfig"),
}
_PROCESSOR_FIELDS = (
    "min_pixels",
    "max_pixels",
    "image_mean",
    "image_std",
    "resample",
    "rescale_factor",
    "do_rescale",
    "do_normalize",
)


class VisionTower:
    def __init__(
        self,
        folder: Path,
        config: dict[str, Any],
        read_weights: Callable[[], dict[str, Tensor]],
        mark: Callable[[], None],
    ) -> None:
        vision = {name: value for name, value in deepcopy(config["vision_config"]).items() if name != "model_type"}
        architecture = config["model_type"]
        module = import_module(f"transformers.models.{architecture}.modeling_{architecture}")
        kind, settings_kind = (getattr(module, name) for name in _CLASSES[architecture])
        settings = settings_kind(**vision)
        self._processor = _processor(folder, settings)
        self._side = settings.patch_size * settings.spatial_merge_size  # pixels of a token
        weights = read_weights()
        first = next(iter(weights.values()))
        transformers.logging.disable_progress_bar()
        # With use_kernels, a GPU would run native code that transformers downloads from the hub.
        model, report = kind.from_pretrained(
            None, config=settings, state_dict=weights, dtype=first.dtype, output_loading_info=True, use_kernels=False
        )
        if unmatched := sorted({*report["missing_keys"], *report["unexpected_keys"]}):
            raise ModelError(f"This version of transformers has another vision tower: {unmatched[0]} does not match.")
        self._model = model.to(first.device).eval()
        mark_layers(model, mark)

    def grid(self, image: Image, size: Size) -> tuple[int, int]:
        """Its rows and columns of tokens. Raises ValueError for an image that is too narrow."""
        width, height = scaled_size(image, size, self._processor)
        return height // self._side, width // self._side

    def embed(self, image: Image, size: Size) -> Tensor:
        """Each image runs alone, so that its embeddings depend on nothing else."""
        image = scaled(image, size, self._processor)
        inputs = self._processor(images=[image], do_resize=False, return_tensors="pt").to(self._model.device)
        threads = torch.get_num_threads()
        torch.set_num_threads(cpu_threads())  # the C kernels leave torch one thread
        try:
            pixels = inputs["pixel_values"].to(self._model.dtype)
            return self._model(pixels, grid_thw=inputs["image_grid_thw"]).pooler_output
        finally:
            torch.set_num_threads(threads)


def _processor(folder: Path, settings: Any) -> Any:
    """Always the one that resizes with Pillow: torchvision is optional, and rounds differently."""
    stored = read_json(folder / "processor_config.json").get("image_processor")
    stored = stored or read_json(folder / "preprocessor_config.json")
    size = stored.get("size") or {}  # its spelling has changed twice
    fields = {"min_pixels": size.get("shortest_edge"), "max_pixels": size.get("longest_edge")} | size
    fields |= {name: value for name, value in stored.items() if value is not None}
    return Qwen2VLImageProcessorPil(
        **{name: fields[name] for name in _PROCESSOR_FIELDS if fields.get(name) is not None},
        patch_size=settings.patch_size,
        temporal_patch_size=settings.temporal_patch_size,
        merge_size=settings.spatial_merge_size,
    )
