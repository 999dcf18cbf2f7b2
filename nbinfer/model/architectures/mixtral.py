"""Mixtral: Mistral with experts in every layer. transformers reads no `layer_types` for it."""

from __future__ import annotations

from typing import Any

import msgspec

from nbinfer.model.architectures import mistral
from nbinfer.model.decoder_config import Count, Size, pre_norm_layer
from nbinfer.model.layers.mlp import Experts
from nbinfer.model.spec import ModelSpec

_FIRST_SPELLING = {r"\.mlp\.": ".block_sparse_moe.", "gate_proj": "w1", "up_proj": "w3", "down_proj": "w2"}


class Config(mistral.Config, kw_only=True):
    sliding_window: Count | None = None
    rope_theta: float | None = 1e6
    rms_norm_eps: float = 1e-5
    num_local_experts: Size
    num_experts_per_tok: Size = 2


def describe(values: dict[str, Any]) -> ModelSpec:
    config = msgspec.convert({"num_local_experts": values.get("num_experts", 8)} | values, Config)
    experts = Experts(config.mlp(), config.num_local_experts, config.num_experts_per_tok, normalized=True)
    layer = pre_norm_layer(config.attention(window=config.sliding_window or 0), experts)
    return config.model([layer] * config.num_hidden_layers, spellings=(_FIRST_SPELLING, {}))
