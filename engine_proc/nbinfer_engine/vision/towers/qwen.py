"""Qwen's towers keep an image's shape, and give a token to each square of a few patches."""

from __future__ import annotations

from copy import deepcopy
from importlib import import_module
from typing import Any

import torch
from PIL.Image import Image
from torch import Tensor
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil

from nbinfer.model.vision_tower.shapes import vision_config
from nbinfer.vl.sizes import Size
from nbinfer_engine.vision.scaling import scaled, scaled_size
from nbinfer_engine.vision.tower import Layout, TowerSource, VisionTower, pixel_settings

_CLASSES = {
    "qwen2_vl": ("Qwen2VisionTransformerPretrainedModel", "Qwen2VLVisionConfig"),
    "qwen2_5_vl": ("Qwen2_5_VisionTransformerPretrainedModel", "Qwen2_5_VLVisionConfig"),
    "qwen3_vl": ("Qwen3VLVisionModel", "Qwen3VLVisionConfig"),
    "qwen3_vl_moe": ("Qwen3VLMoeVisionModel", "Qwen3VLMoeVisionConfig"),
    "qwen3_5": ("Qwen3_5VisionModel", "Qwen3_5VisionConfig"),
    "qwen3_5_moe": ("Qwen3_5MoeVisionModel", "Qwen3_5MoeVisionConfig"),
}


class Tower(VisionTower):
    def __init__(self, source: TowerSource) -> None:
        super().__init__(source)
        architecture, stored = source.config["model_type"], source.processor_settings()
        if not stored and architecture.startswith("qwen3"):  # the processor's defaults are Qwen2-VL's
            raise ValueError(f"{source.folder} has no preprocessor_config.json. Copy it from the base model")
        module = import_module(f"transformers.models.{architecture}.modeling_{architecture}")
        kind, settings_kind = (getattr(module, name) for name in _CLASSES[architecture])
        settings = settings_kind(**deepcopy(vision_config(source.config)))
        self.image_token = source.config.get("image_token_id", 248056 if "qwen3_5" in architecture else 151655)
        self._processor = _processor(stored, settings)
        self._side = settings.patch_size * settings.spatial_merge_size  # pixels of a token
        self._model = source.load(kind, settings, source.weights("visual."))

    def layout(self, image: Image, size: Size, place: int) -> Layout:
        width, height = scaled_size(image, size, self._processor)
        return Layout(height // self._side, width // self._side)

    def encode(self, image: Image, size: Size) -> Tensor:
        image = scaled(image, size, self._processor)
        inputs = self._processor(images=[image], do_resize=False, return_tensors="pt").to(self.source.device)
        output = self._model(inputs["pixel_values"].to(self.source.dtype), grid_thw=inputs["image_grid_thw"])
        return torch.cat([output.pooler_output, *output.get("deepstack_features", ())], dim=1)


def _processor(stored: dict[str, Any], settings: Any) -> Any:
    size = stored.get("size") or {}  # its spelling has changed twice
    fields = {"min_pixels": size.get("shortest_edge"), "max_pixels": size.get("longest_edge")} | size | stored
    return Qwen2VLImageProcessorPil(
        **pixel_settings(fields, "min_pixels", "max_pixels"),
        patch_size=settings.patch_size,
        temporal_patch_size=settings.temporal_patch_size,
        merge_size=settings.spatial_merge_size,
    )
