"""Pixtral's tower and the projector of Mistral 3."""

from __future__ import annotations

from typing import Any

from nbinfer.model.vision_tower.shapes import Shapes, TowerSpec, biased, layers_up_to, repeated, vision_config, weights

_DEFAULTS = {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 24, "patch_size": 16}


def encoder_config(config: dict[str, Any]) -> dict[str, Any]:
    return layers_up_to(vision_config(config, **_DEFAULTS), config, "vision_feature_layer")


def describe(config: dict[str, Any], language_width: int) -> TowerSpec:
    vision, layers = encoder_config(config), "vision_tower.transformer.layers"
    width, inner, patch, depth = (
        vision[name] for name in ("hidden_size", "intermediate_size", "patch_size", "num_hidden_layers")
    )
    layer: Shapes = {f"attention.{name}_proj": (width, width) for name in "qkvo"}
    layer |= {"feed_forward.gate_proj": (inner, width), "feed_forward.up_proj": (inner, width)}
    layer |= {"feed_forward.down_proj": (width, inner), "attention_norm": (width,), "ffn_norm": (width,)}
    ends = {"vision_tower.patch_conv": (width, 3, patch, patch), "vision_tower.ln_pre": (width,)}
    merged = width * config.get("spatial_merge_size", 2) ** 2
    projector = weights({"norm": (width,), "patch_merger.merging_layer": (width, merged)})
    linears: Shapes = {"linear_1": (language_width, width), "linear_2": (language_width, language_width)}
    projector |= (biased if config.get("multimodal_projector_bias") else weights)(linears)
    shapes = weights(ends | repeated(layers, depth, layer))
    shapes |= {f"multi_modal_projector.{name}": shape for name, shape in projector.items()}
    skipped = range(depth, vision_config(config, **_DEFAULTS)["num_hidden_layers"])
    return TowerSpec("mistral3", width, shapes, spare=tuple(f"{layers}.{index}." for index in skipped))
