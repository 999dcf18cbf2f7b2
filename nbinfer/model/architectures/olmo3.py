"""OLMo 3: norms after each part, not before it, and one over all queries and one over all keys."""

from __future__ import annotations

from typing import Any

import msgspec

from nbinfer.model.decoder_config import Count, DecoderConfig
from nbinfer.model.spec import Block, Layer, ModelSpec

_THETA = 5e5


class Config(DecoderConfig, kw_only=True):
    rms_norm_eps: float = 1e-5
    rope_theta: float | None = _THETA
    sliding_window: Count | None = 4096


def describe(values: dict[str, Any]) -> ModelSpec:
    config = msgspec.convert(values, Config)

    def layer(sliding: bool) -> Layer:
        attention = config.attention(
            rope=config.rope_by_layer_type(sliding, _THETA),
            window=(config.sliding_window or 0) * sliding,
            qk_norm="whole",
            qkv_bias=config.attention_bias,
            output_bias=config.attention_bias,
        )
        return Block(attention, None, "post_attention_layernorm"), Block(
            config.mlp(), None, "post_feedforward_layernorm"
        )

    return config.model(map(layer, config.sliding(config.all_but_every(4))))
