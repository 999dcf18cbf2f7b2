"""Qwen3-VL: Qwen3, in whose rope time, height and width take turns."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import msgspec

from nbinfer.model.architectures import qwen2_moe
from nbinfer.model.decoder_config import Count, DecoderConfig, pre_norm_layer
from nbinfer.model.layers.rope import Rope
from nbinfer.model.multimodal import language_values, with_tower
from nbinfer.model.spec import ModelSpec

_DEFAULTS = {"head_dim": 128, "num_key_value_heads": 32, "max_position_embeddings": 128000, "rope_theta": 5e5}


def describe(values: dict[str, Any]) -> ModelSpec:
    return described(_DEFAULTS | language_values(values) | {"num_experts": 0})


def described(language: dict[str, Any]) -> ModelSpec:
    unread = {"shared_expert_intermediate_size": 0, "norm_topk_prob": True}
    config = msgspec.convert(language | unread, qwen2_moe.Config)
    rope, bias = interleaved_rope(config, [24, 20, 20]), config.attention_bias
    attention = config.attention(rope=rope, qk_norm="head", qkv_bias=bias, output_bias=bias)
    layers = (pre_norm_layer(attention, config.feed_forward(layer)) for layer in range(config.num_hidden_layers))
    return with_tower(config.model(layers), "visual")


def interleaved_rope(config: DecoderConfig, usual_sections: list[int]) -> Rope:
    rope = config.rope({"mrope_section": usual_sections}, config.rope_parameters, config.rope_scaling)
    msgspec.convert(rope.parameters["mrope_section"], tuple[Count, Count, Count])
    return replace(rope, interleaved_axes=True)
