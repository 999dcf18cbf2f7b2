"""Qwen2-MoE: Qwen2 with routed experts and a gated shared one."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import msgspec

from nbinfer.model.architectures import llama, qwen2
from nbinfer.model.architectures.llama import Count, Size
from nbinfer.model.spec import Experts, ModelSpec


class Config(qwen2.Config, kw_only=True):
    num_key_value_heads: Size | None = 16
    qkv_bias: bool = True
    num_experts: Count = 60
    num_experts_per_tok: Size = 4
    moe_intermediate_size: Size = 1408
    shared_expert_intermediate_size: Count = 5632
    norm_topk_prob: bool = False
    decoder_sparse_step: Size = 1
    mlp_only_layers: list[int] | None = None


def describe(values: dict[str, Any]) -> ModelSpec:
    config = msgspec.convert(values, Config)
    sliding = [layer % 2 == 0 and layer < (config.max_window_layers or 0) for layer in range(config.num_hidden_layers)]
    return replace(
        llama.plain_spec(config),
        biased=("qkv",) * config.qkv_bias,
        windows=qwen2.windows(config, sliding),
        experts=experts(config),
    )


def experts(config: Config) -> Experts | None:
    step = config.decoder_sparse_step
    layers = frozenset(range(step - 1, config.num_hidden_layers, step)) - set(config.mlp_only_layers or ())
    if not layers or not config.num_experts:
        return None
    return Experts(
        config.num_experts,
        config.num_experts_per_tok,
        config.moe_intermediate_size,
        config.norm_topk_prob,
        layers,
        config.shared_expert_intermediate_size,
    )
