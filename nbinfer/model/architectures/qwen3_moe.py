"""Qwen3-MoE: Qwen3's attention, and Qwen2-MoE's experts without the shared one."""

from __future__ import annotations

from typing import Any

import msgspec

from nbinfer.model.architectures import qwen2_moe
from nbinfer.model.decoder_config import Size, pre_norm_layer
from nbinfer.model.spec import ModelSpec


class Config(qwen2_moe.Config, kw_only=True):
    num_key_value_heads: Size | None = 4
    num_experts_per_tok: Size = 8
    moe_intermediate_size: Size = 768

    def slides_by_default(self, layer: int) -> bool:
        return True


def describe(values: dict[str, Any]) -> ModelSpec:
    count = {"num_experts": values.get("num_local_experts", 128)}  # transformers 5 writes the longer name
    unread = {"shared_expert_intermediate_size": 0, "layer_types": None}
    config = msgspec.convert(count | values | unread, Config)
    attentions = config.attentions(qk_norm="head", qkv_bias=config.attention_bias, output_bias=config.attention_bias)
    return config.model(pre_norm_layer(each, config.feed_forward(layer)) for layer, each in enumerate(attentions))
