"""Mistral 3 keeps an image's shape, and ends each row of its tokens with a token of its own."""

from __future__ import annotations

import math
from copy import deepcopy

import torch
from PIL.Image import Image
from torch import Tensor
from torch.nn import functional
from transformers import PixtralVisionConfig, PixtralVisionModel
from transformers.activations import ACT2FN
from transformers.models.pixtral.image_processing_pil_pixtral import PixtralImageProcessorPil

from nbinfer.model.source.config import language_config
from nbinfer.model.vision_tower.mistral3 import encoder_config
from nbinfer.vl.sizes import Size
from nbinfer_engine.vision.scaling import scaled, scaled_size
from nbinfer_engine.vision.tower import Layout, TowerSource, VisionTower, pixel_settings, rms_normed


class Tower(VisionTower):
    def __init__(self, source: TowerSource) -> None:
        super().__init__(source)
        config, stored = source.config, source.processor_settings()
        self.image_token = config.get("image_token_id", config.get("image_token_index", 10))
        self.marker = source.token_name(self.image_token)
        settings = PixtralVisionConfig(**deepcopy(encoder_config(config)))
        self._merged, self._patch = config.get("spatial_merge_size", 2), settings.patch_size
        self._longest = (stored.get("size") or {}).get("longest_edge") or settings.image_size
        self._processor = PixtralImageProcessorPil(**pixel_settings(stored), do_resize=False)
        self._model = source.load(PixtralVisionModel, settings, source.weights("vision_tower."))
        self._projector = source.weights("multi_modal_projector.")
        self._activation = ACT2FN[config.get("projector_hidden_act", "gelu")]
        self._norm_eps = language_config(config).get("rms_norm_eps", 1e-6)

    def layout(self, image: Image, size: Size, place: int) -> Layout:
        columns, rows = self._grid(image, size)
        return Layout(1, columns, "[IMG_BREAK]".join([self.marker] * rows) + "[IMG_END]", runs=rows)

    def encode(self, image: Image, size: Size) -> Tensor:
        (columns, rows), side, weights = self._grid(image, size), self._patch * self._merged, self._projector
        image = scaled(image, size, None).resize((columns * side, rows * side), self._processor.resample)
        pixels = self._processor(images=[image], return_tensors="pt")["pixel_values"]
        patches = self._model(pixels.to(self.source.device, self.source.dtype)).last_hidden_state[0]
        patches = rms_normed(patches, self._norm_eps).to(patches) * weights["norm.weight"]
        squares = torch.pixel_unshuffle(patches.T.unflatten(1, (rows * self._merged, -1)), self._merged)
        x = functional.linear(squares.flatten(1).T, weights["patch_merger.merging_layer.weight"])
        x = self._activation(functional.linear(x, weights["linear_1.weight"], weights.get("linear_1.bias")))
        return functional.linear(x, weights["linear_2.weight"], weights.get("linear_2.bias"))

    def _grid(self, image: Image, size: Size) -> tuple[int, int]:
        """Columns and rows of tokens."""
        sides = scaled_size(image, size, None)
        excess = max(max(sides) / self._longest, 1)
        columns, rows = (max(math.ceil(int(side / excess) / (self._patch * self._merged)), 1) for side in sides)
        return columns, rows
