"""Qwen3-MoE: Qwen3's attention, and Qwen2-MoE's experts without the shared one."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import msgspec

from nbinfer.model.architectures import llama, qwen2, qwen2_moe
from nbinfer.model.spec import ModelSpec

_DEFAULTS = {"num_key_value_heads": 4, "num_experts_per_tok": 8, "moe_intermediate_size": 768}


def describe(values: dict[str, Any]) -> ModelSpec:
    count = {"num_experts": values.get("num_local_experts", 128)}  # transformers 5 writes the longer name
    unread = {"shared_expert_intermediate_size": 0, "layer_types": None}
    config = msgspec.convert(_DEFAULTS | count | values | unread, qwen2_moe.Config)
    return replace(
        llama.plain_spec(config),
        biased=("qkv", "output") * config.attention_bias,
        head_norms=True,
        windows=qwen2.windows(config, [True] * config.num_hidden_layers),
        experts=qwen2_moe.experts(config),
    )
