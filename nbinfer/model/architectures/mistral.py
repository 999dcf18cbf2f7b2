"""Mistral: Llama with a sliding window in every layer, or in those that `layer_types` names."""

from __future__ import annotations

from typing import Any

import msgspec

from nbinfer.model.decoder_config import Count, DecoderConfig, Size, pre_norm_layer
from nbinfer.model.spec import ModelSpec


class Config(DecoderConfig, kw_only=True):
    num_key_value_heads: Size | None = 8
    sliding_window: Count | None = 4096
    max_position_embeddings: Size = 131072


def describe(values: dict[str, Any]) -> ModelSpec:
    config = msgspec.convert(values, Config)
    windows = [(config.sliding_window or 0) * slides for slides in config.sliding([True] * config.num_hidden_layers)]
    return config.model(pre_norm_layer(config.attention(window=window), config.mlp()) for window in windows)
