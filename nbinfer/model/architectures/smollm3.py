"""SmolLM3: Llama in which every fourth layer has no rope."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import msgspec

from nbinfer.model.architectures import llama
from nbinfer.model.decoder_config import Size, pre_norm_layer
from nbinfer.model.spec import ModelSpec


class Config(llama.Config, kw_only=True):
    num_key_value_heads: Size | None = 4
    max_position_embeddings: Size = 32768
    rope_theta: float | None = 2e6
    tie_word_embeddings: bool | None = True
    use_sliding_window: bool = False
    no_rope_layers: list[int] | None = None  # despite its name, 1 where a layer has rope
    no_rope_layer_interval: Size = 4


def describe(values: dict[str, Any]) -> ModelSpec:
    config = msgspec.convert(values, Config)
    turning = (config.no_rope_layers or config.all_but_every(config.no_rope_layer_interval))[: config.num_hidden_layers]
    if len(turning) < config.num_hidden_layers:
        raise ValueError("it has fewer no_rope_layers than num_hidden_layers")
    sliding = config.sliding(config.use_sliding_window and not turns for turns in turning)
    plain = config.attention(qkv_bias=config.attention_bias, output_bias=config.attention_bias)
    attentions = (
        replace(plain, rope=plain.rope if turns else None, window=(config.sliding_window or 0) * slides)
        for turns, slides in zip(turning, sliding, strict=True)
    )
    return config.model(pre_norm_layer(attention, config.mlp(bias=config.mlp_bias)) for attention in attentions)
