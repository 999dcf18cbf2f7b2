"""Gemma 3 squeezes every image into one square, and pools SigLIP's patches into a fixed number of tokens."""

from __future__ import annotations

import math

from PIL.Image import Image
from torch import Tensor
from torch.nn import functional
from transformers import SiglipVisionConfig, SiglipVisionModel
from transformers.models.gemma3.image_processing_pil_gemma3 import Gemma3ImageProcessorPil

from nbinfer.model.vision_tower.gemma import image_token_ids
from nbinfer.model.vision_tower.shapes import siglip_config
from nbinfer.vl.sizes import Size
from nbinfer_engine.vision.scaling import scaled
from nbinfer_engine.vision.tower import Layout, TowerSource, VisionTower, pixel_settings, rms_normed


class Tower(VisionTower):
    bidirectional = True

    def __init__(self, source: TowerSource) -> None:
        super().__init__(source)
        ids = image_token_ids(source.config)
        names = [source.token_name(number) for number in ids]
        self.image_token, self.marker, self._text = ids[1], names[0], "\n\n" + "".join(names) + "\n\n"
        self._settings = settings = SiglipVisionConfig(**siglip_config(source.config) | {"vision_use_head": False})
        self._side = math.isqrt(source.config.get("mm_tokens_per_image", 256))
        square = {"height": settings.image_size, "width": settings.image_size}
        self._processor = Gemma3ImageProcessorPil(**pixel_settings(source.processor_settings()), size=square)
        self._model = source.load(SiglipVisionModel, settings, source.weights("vision_tower."))
        self._projector = source.weights("multi_modal_projector.")

    def layout(self, image: Image, size: Size, place: int) -> Layout:
        return Layout(self._side, self._side, self._text)

    def encode(self, image: Image, size: Size) -> Tensor:
        pixels = self._processor(images=[scaled(image, size, self._processor)], return_tensors="pt")["pixel_values"]
        patches = self._model(pixels.to(self.source.device, self.source.dtype)).last_hidden_state[0]
        side = math.isqrt(len(patches))
        pooled = functional.avg_pool2d(patches.T.reshape(-1, side, side), side // self._side).flatten(1).T
        normed = rms_normed(pooled, self._settings.layer_norm_eps)
        normed = normed * (1 + self._projector["mm_soft_emb_norm.weight"].float())
        return normed.to(self.source.dtype) @ self._projector["mm_input_projection_weight"]
