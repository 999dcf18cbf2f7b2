"""Phi-3 and Phi-4: Llama with fused projections, and with long rope over a part of each head."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, ClassVar

import msgspec

from nbinfer.model.decoder_config import DecoderConfig, Size, pre_norm_layer
from nbinfer.model.spec import ModelSpec


class Config(DecoderConfig, kw_only=True):
    partial_rotary: ClassVar[bool] = True

    max_position_embeddings: Size = 4096
    original_max_position_embeddings: Size | None = 4096
    rms_norm_eps: float = 1e-5


def describe(values: dict[str, Any]) -> ModelSpec:
    config = msgspec.convert(values, Config)
    stated = config.rope_scaling or config.rope_parameters or {}
    is_long = stated.get("rope_type", stated.get("type")) in ("su", "yarn")  # its first names for long rope
    rope = config.rope(stated, {"rope_type": "longrope"} if is_long else None)
    attention = config.attention(rope=rope, window=config.sliding_window or 0)
    attention = replace(attention, fused=tuple(range(attention.heads + 2 * attention.kv_heads)))
    return config.model([pre_norm_layer(attention, config.mlp(fused=True))] * config.num_hidden_layers)
