"""SigLIP and the resampler of MiniCPM-V, from version 2.5 on."""

from __future__ import annotations

from typing import Any

from nbinfer.model.vision_tower.shapes import TowerSpec, biased, siglip, siglip_config

MARKER = "(<image>./</image>)"


def encoder_config(config: dict[str, Any]) -> dict[str, Any]:
    vision, dropped = siglip_config(config), bool(config.get("drop_vision_last_layer", True))
    return vision | {"num_hidden_layers": vision["num_hidden_layers"] - dropped}


def describe(config: dict[str, Any], language_width: int) -> TowerSpec:
    vision, square = encoder_config(config), (language_width, language_width)
    width, depth = vision["hidden_size"], vision["num_hidden_layers"]
    resampler = biased({"attn.out_proj": square} | {f"ln_{name}": square[:1] for name in ("q", "kv", "post")})
    resampler |= {"query": (config.get("query_num", 64), language_width), "proj": square}
    resampler["attn.in_proj_weight"] = (3 * language_width, language_width)
    resampler["attn.in_proj_bias"] = (3 * language_width,)
    if width != language_width:
        resampler["kv_proj.weight"] = (language_width, width)
    shapes = siglip("vpm", vision, depth) | {f"resampler.{name}": shape for name, shape in resampler.items()}
    return TowerSpec("minicpmv", width, shapes, spare=(f"vpm.encoder.layers.{depth}.", "resampler.pos_embed"))
