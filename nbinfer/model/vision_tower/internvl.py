"""InternViT and its projector, in InternVL's original layout."""

from __future__ import annotations

from typing import Any

from nbinfer.model.vision_tower.shapes import Shapes, TowerSpec, biased, layers_up_to, repeated, vision_config, weights

MARKER = "<image>"
_DEFAULTS = {
    "hidden_size": 3200,
    "intermediate_size": 12800,
    "num_attention_heads": 25,
    "num_hidden_layers": 48,
    "image_size": 224,
    "patch_size": 14,
    "qkv_bias": False,
    "qk_normalization": True,
    "norm_type": "rms_norm",
    "hidden_act": "gelu",
    "layer_norm_eps": 1e-6,
}


def encoder_config(config: dict[str, Any]) -> dict[str, Any]:
    return layers_up_to(vision_config(config, **_DEFAULTS), config, "select_layer")


def merged_side(config: dict[str, Any]) -> int:
    """A square of so many patches a side becomes one token."""
    return int(1 / config.get("downsample_ratio", 0.5))


def describe(config: dict[str, Any], language_width: int) -> TowerSpec:
    vision = encoder_config(config)
    width, patch, depth = vision["hidden_size"], vision["patch_size"], vision["num_hidden_layers"]
    merged, layers = width * merged_side(config) ** 2, "vision_model.encoder.layers"
    shapes = repeated(layers, depth, _layer(vision))
    shapes |= biased({"vision_model.embeddings.patch_embedding": (width, 3, patch, patch)})
    shapes["vision_model.embeddings.class_embedding"] = (1, 1, width)
    shapes["vision_model.embeddings.position_embedding"] = (1, (vision["image_size"] // patch) ** 2 + 1, width)
    shapes |= biased({"mlp1.0": (merged,), "mlp1.1": (language_width, merged), "mlp1.3": (language_width,) * 2})
    skipped = range(depth, vision_config(config, **_DEFAULTS)["num_hidden_layers"])
    return TowerSpec("internvl", width, shapes, spare=tuple(f"{layers}.{index}." for index in skipped))


def _layer(vision: dict[str, Any]) -> Shapes:
    width, inner = vision["hidden_size"], vision["intermediate_size"]
    shapes = biased({"attn.proj": (width, width), "mlp.fc1": (inner, width), "mlp.fc2": (width, inner)})
    shapes |= (biased if vision["qkv_bias"] else weights)({"attn.qkv": (3 * width, width)})
    shapes |= (biased if vision["norm_type"] == "layer_norm" else weights)({"norm1": (width,), "norm2": (width,)})
    if vision["qk_normalization"]:
        shapes |= weights({"attn.q_norm": (width,), "attn.k_norm": (width,)})
    return shapes | {"ls1": (width,), "ls2": (width,)}
