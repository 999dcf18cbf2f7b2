"""Qwen3: Qwen2 without its biases, and with a norm on each query and key head."""

from __future__ import annotations

from typing import Any

import msgspec

from nbinfer.model.architectures import qwen2
from nbinfer.model.decoder_config import pre_norm_layer
from nbinfer.model.spec import ModelSpec


def describe(values: dict[str, Any]) -> ModelSpec:
    config = msgspec.convert({"head_dim": 128} | values, qwen2.Config)
    attentions = config.attentions(qk_norm="head", qkv_bias=config.attention_bias, output_bias=config.attention_bias)
    return config.model(pre_norm_layer(attention, config.mlp()) for attention in attentions)
