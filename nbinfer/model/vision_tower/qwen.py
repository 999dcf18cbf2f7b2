"""The towers of Qwen2-VL, Qwen2.5-VL, Qwen3-VL and Qwen3.5."""

from __future__ import annotations

from typing import Any

from nbinfer.model.vision_tower.shapes import Shapes, TowerSpec, biased, repeated, vision_config, weights


def describe_qwen2(config: dict[str, Any], language_width: int) -> TowerSpec:
    vision, gated = vision_config(config, depth=32, patch_size=14), config["model_type"] == "qwen2_5_vl"
    width = vision.get("hidden_size", 3584) if gated else vision.get("embed_dim", 1280)
    inner = vision.get("intermediate_size", 3420) if gated else int(width * vision.get("mlp_ratio", 4))
    merged = width * vision.get("spatial_merge_size", 2) ** 2
    widening, narrowing = (("gate_proj", "up_proj"), "down_proj") if gated else (("fc1",), "fc2")
    mlp: Shapes = {f"mlp.{name}": (inner, width) for name in widening} | {f"mlp.{narrowing}": (width, inner)}
    normed = weights if gated else biased  # RMS norms have no bias
    block = biased(_attention(width) | mlp) | normed({"norm1": (width,), "norm2": (width,)})
    shapes = weights(_patch_embedding(vision, width)) | repeated("visual.blocks", vision["depth"], block)
    shapes |= normed({"visual.merger.ln_q": (width,)})
    shapes |= biased({"visual.merger.mlp.0": (merged, merged), "visual.merger.mlp.2": (language_width, merged)})
    return TowerSpec("qwen", width, shapes)


def describe_qwen3(config: dict[str, Any], language_width: int) -> TowerSpec:
    vision = vision_config(config, depth=27, patch_size=16)
    width, inner = vision.get("hidden_size", 1152), vision.get("intermediate_size", 4304)
    merged = width * vision.get("spatial_merge_size", 2) ** 2
    block = _attention(width) | {"norm1": (width,), "norm2": (width,)}
    block |= {"mlp.linear_fc1": (inner, width), "mlp.linear_fc2": (width, inner)}
    merger: Shapes = {"norm": (width,), "linear_fc1": (merged, merged), "linear_fc2": (language_width, merged)}
    modules = _patch_embedding(vision, width) | repeated("visual.blocks", vision["depth"], block)
    modules |= {f"visual.merger.{name}": shape for name, shape in merger.items()}
    if config["model_type"].startswith("qwen3_vl"):
        levels = len(vision.get("deepstack_visual_indexes", (8, 16, 24)))
        modules |= repeated("visual.deepstack_merger_list", levels, merger | {"norm": (merged,)})
    positions = weights({"visual.pos_embed": (vision.get("num_position_embeddings", 2304), width)})
    return TowerSpec("qwen", width, biased(modules) | positions)


def _attention(width: int) -> Shapes:
    return {"attn.qkv": (3 * width, width), "attn.proj": (width, width)}


def _patch_embedding(vision: dict[str, Any], width: int) -> Shapes:
    channels, frames, patch = vision.get("in_channels", 3), vision.get("temporal_patch_size", 2), vision["patch_size"]
    return {"visual.patch_embed.proj": (width, channels, frames, patch, patch)}
