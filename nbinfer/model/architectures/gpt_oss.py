"""gpt-oss: attention sinks, a short window in every other layer, and biased, clamped experts."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import msgspec

from nbinfer.model.decoder_config import Count, DecoderConfig, Size, pre_norm_layer
from nbinfer.model.layers.mlp import Experts, Mlp
from nbinfer.model.source.config import NotNative
from nbinfer.model.spec import ModelSpec

_ROPE = {"rope_type": "yarn", "factor": 32.0, "truncate": False, "original_max_position_embeddings": 4096}


class Config(DecoderConfig, kw_only=True):
    num_key_value_heads: Size | None = 8
    head_dim: Size | None = 64
    max_position_embeddings: Size = 131072
    rms_norm_eps: float = 1e-5
    rope_theta: float | None = 150000.0
    sliding_window: Count | None = 128
    attention_bias: bool = True
    num_local_experts: Size
    num_experts_per_tok: Size = 4
    swiglu_alpha: float = 1.702
    swiglu_limit: float = 7.0


def describe(values: dict[str, Any]) -> ModelSpec:
    config = msgspec.convert({"num_local_experts": values.get("num_experts", 128)} | values, Config)
    if (config.swiglu_alpha, config.swiglu_limit) != (1.702, 7.0):
        raise NotNative("another swiglu_alpha or swiglu_limit than the 1.702 and 7 that the native backend has")
    expert = Mlp(config.intermediate_size, "clamped_swiglu", bias=True)
    counts = config.num_local_experts, config.num_experts_per_tok
    experts = Experts(expert, *counts, normalized=True, router_bias=True, interleaved=True)
    rope, bias = config.rope(config.rope_scaling or config.rope_parameters or _ROPE), config.attention_bias
    attention = config.attention(rope=rope, sinks=True, qkv_bias=bias, output_bias=bias)
    windows = ((config.sliding_window or 0) * slides for slides in config.sliding(config.all_but_every(2)))
    layers = (pre_norm_layer(replace(attention, window=window), experts) for window in windows)
    return config.model(layers, spellings=({r"mlp\.gate$": "mlp.router"},))
