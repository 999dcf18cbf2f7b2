"""Ministral 3's language model: Mistral, whose queries grow sharper past the length that it was first trained on."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import msgspec

from nbinfer.model.decoder_config import DecoderConfig, Size, pre_norm_layer
from nbinfer.model.spec import ModelSpec

_ROPE = {"type": "yarn", "rope_theta": 1e6, "factor": 16.0, "original_max_position_embeddings": 16384}
_ROPE |= {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.1}


class Config(DecoderConfig, kw_only=True):
    num_key_value_heads: Size | None = 8
    head_dim: Size | None = 128
    max_position_embeddings: Size = 262144
    rms_norm_eps: float = 1e-5


def describe(values: dict[str, Any]) -> ModelSpec:
    config = msgspec.convert(values, Config)
    rope = config.rope(config.rope_parameters or _ROPE, config.rope_scaling)
    beta = msgspec.convert(rope.parameters.get("llama_4_scaling_beta", 0), float)
    if beta and not isinstance(rope.parameters.get("original_max_position_embeddings"), int):
        raise ValueError("its llama_4_scaling_beta needs original_max_position_embeddings beside it")
    attention = config.attention(rope=replace(rope, query_scale_beta=beta), window=config.sliding_window or 0)
    return config.model([pre_norm_layer(attention, config.mlp())] * config.num_hidden_layers)
