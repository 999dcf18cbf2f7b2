"""Llama."""

from __future__ import annotations

from typing import Any

import msgspec

from nbinfer.model.decoder_config import DecoderConfig, pre_norm_layer
from nbinfer.model.spec import ModelSpec


class Config(DecoderConfig, kw_only=True):
    mlp_bias: bool = False


def describe(values: dict[str, Any]) -> ModelSpec:
    config = msgspec.convert(values, Config)
    attention = config.attention(qkv_bias=config.attention_bias, output_bias=config.attention_bias)
    return config.model([pre_norm_layer(attention, config.mlp(bias=config.mlp_bias))] * config.num_hidden_layers)
