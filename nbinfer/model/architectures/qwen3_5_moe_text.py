"""Qwen3.5's language model with routed experts and a gated shared one."""

from __future__ import annotations

from typing import Any

import msgspec

from nbinfer.model.architectures import qwen3_5_text
from nbinfer.model.decoder_config import Size
from nbinfer.model.layers.mlp import Experts
from nbinfer.model.spec import ModelSpec


class Config(qwen3_5_text.Config, kw_only=True):
    intermediate_size: Size = 1  # no layer has a dense MLP
    num_key_value_heads: Size | None = 2
    num_experts: Size = 256
    num_experts_per_tok: Size = 8
    moe_intermediate_size: Size = 512
    shared_expert_intermediate_size: Size = 512


def describe(values: dict[str, Any]) -> ModelSpec:
    config = msgspec.convert(values, Config)
    expert, shared = config.mlp(config.moe_intermediate_size), config.mlp(config.shared_expert_intermediate_size)
    return config.with_feed_forward(Experts(expert, config.num_experts, config.num_experts_per_tok, True, shared))
