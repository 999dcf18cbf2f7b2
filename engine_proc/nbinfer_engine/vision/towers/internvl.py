"""InternVL cuts an image into square tiles, adds a thumbnail, and gives each a fixed number of tokens."""

from __future__ import annotations

import math
from typing import Any

import torch
from PIL import ImageOps
from PIL.Image import Image, Resampling
from torch import Tensor
from torch.nn import functional
from transformers import InternVLVisionConfig, InternVLVisionModel
from transformers.models.got_ocr2.image_processing_pil_got_ocr2 import get_optimal_tiled_canvas

from nbinfer.model.vision_tower.internvl import MARKER, encoder_config, merged_side
from nbinfer.vl.sizes import Size
from nbinfer_engine.vision.scaling import scaled, scaled_size, tiles
from nbinfer_engine.vision.tower import Layout, TowerSource, VisionTower

_MEAN, _DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)  # of ImageNet
_SHARED_SETTINGS = ("hidden_size", "intermediate_size", "num_attention_heads", "num_hidden_layers", "hidden_act")
_RENAMED = {
    "class_embedding": "cls_token",
    "position_embedding": "position_embeddings",
    "patch_embedding": "patch_embeddings.projection",
    "layers": "layer",
    "attn": "attention",
    "proj": "projection_layer",
    "norm1": "layernorm_before",
    "norm2": "layernorm_after",
    "ls1": "lambda_1",
    "ls2": "lambda_2",
}


class Tower(VisionTower):
    marker = MARKER

    def __init__(self, source: TowerSource) -> None:
        super().__init__(source)
        self._config, vision = source.config, encoder_config(source.config)
        self.image_token = source.token_id("<IMG_CONTEXT>")
        self._tile, self._merged = (
            self._config.get("force_image_size") or vision["image_size"],
            merged_side(self._config),
        )
        self._tokens = (self._tile // vision["patch_size"] // self._merged) ** 2
        self._model = source.load(InternVLVisionModel, _settings(vision), _renamed(source.weights("vision_model.")))
        for name, module in self._model.named_modules():
            if name.endswith(("q_norm", "k_norm")):  # transformers gives these a fixed one
                module.variance_epsilon = vision["layer_norm_eps"]
        self._projector = source.weights("mlp1.")

    def layout(self, image: Image, size: Size, place: int) -> Layout:
        count = math.prod(self._grid(image, size))
        return Layout(count + self._has_thumbnail(count), self._tokens, "<img><IMG_CONTEXT></img>")

    def encode(self, image: Image, size: Size) -> Tensor:
        (columns, rows), image, square = self._grid(image, size), scaled(image, size, None), (self._tile, self._tile)
        if self._config.get("pad2square") and not self._config.get("dynamic_image_size"):
            image = ImageOps.pad(image, (max(image.size),) * 2, color=tuple(int(255 * each) for each in _MEAN))
        views = tiles(image, columns, rows, square)
        if self._has_thumbnail(len(views)):
            views.append(image.resize(square, Resampling.BICUBIC))
        return torch.cat([self._encode_tile(view) for view in views])

    def _grid(self, image: Image, size: Size) -> tuple[int, int]:
        """Columns and rows of tiles, in the proportions that are nearest to the image's."""
        if not self._config.get("dynamic_image_size"):
            return 1, 1
        most = self._config.get("max_dynamic_patch", 6)
        if "max_pixels" in size:
            most = max(1, min(most, size["max_pixels"] // self._tile**2))
        least, (width, height) = min(self._config.get("min_dynamic_patch", 1), most), scaled_size(image, size, None)
        return get_optimal_tiled_canvas((height, width), (self._tile, self._tile), least, most)

    def _has_thumbnail(self, count: int) -> bool:
        return count > 1 and bool(self._config.get("use_thumbnail"))

    def _encode_tile(self, tile: Image) -> Tensor:
        patches = self._model(self.source.normalized(tile, _MEAN, _DEVIATION)).last_hidden_state[0, 1:]
        side, weights = math.isqrt(self._tokens), self._projector
        # The pixel shuffle joins each square of patches. Its first version left the tile transposed.
        squares = patches.reshape(side, self._merged, side, -1).transpose(1, 2)
        x = (squares.transpose(0, 1) if self._config.get("ps_version", "v1") == "v1" else squares).reshape(side**2, -1)
        x = functional.layer_norm(x, x.shape[1:], weights["0.weight"], weights["0.bias"])
        x = functional.gelu(functional.linear(x, weights["1.weight"], weights["1.bias"]))
        return functional.linear(x, weights["3.weight"], weights["3.bias"])


def _settings(vision: dict[str, Any]) -> Any:
    shared = {name: vision[name] for name in (*_SHARED_SETTINGS, "image_size", "patch_size", "norm_type")}
    attention = {"attention_bias": vision["qkv_bias"], "use_qk_norm": vision["qk_normalization"]}
    return InternVLVisionConfig(**shared, **attention, layer_norm_eps=vision["layer_norm_eps"], use_mean_pooling=True)


def _renamed(weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """As transformers names them, which also keeps queries, keys and values apart."""
    renamed: dict[str, Tensor] = {}
    for stored, tensor in weights.items():
        name = ".".join(_RENAMED.get(part, part) for part in stored.split("."))
        if ".qkv." in name:
            parts = zip("qkv", tensor.chunk(3), strict=True)
            renamed |= {name.replace("qkv", f"{letter}_proj"): part for letter, part in parts}
        else:
            renamed[name] = tensor
    return renamed
