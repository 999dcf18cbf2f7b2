"""Qwen2-MoE: Qwen2 with routed experts and a gated shared one."""

from __future__ import annotations

from typing import Any

import msgspec

from nbinfer.model.architectures import qwen2
from nbinfer.model.decoder_config import Count, Size, pre_norm_layer
from nbinfer.model.layers.mlp import Experts, Mlp
from nbinfer.model.spec import ModelSpec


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

    def slides_by_default(self, layer: int) -> bool:
        return layer % 2 == 0 and layer < (self.max_window_layers or 0)

    def feed_forward(self, layer: int) -> Mlp | Experts:
        if not self.num_experts or (layer + 1) % self.decoder_sparse_step or layer in (self.mlp_only_layers or ()):
            return self.mlp()
        expert, shared = self.mlp(self.moe_intermediate_size), self.shared_expert_intermediate_size
        counts = self.num_experts, self.num_experts_per_tok
        return Experts(expert, *counts, self.norm_topk_prob, self.mlp(shared) if shared else None)


def describe(values: dict[str, Any]) -> ModelSpec:
    config = msgspec.convert(values, Config)
    attentions = enumerate(config.attentions(qkv_bias=config.qkv_bias))
    return config.model(pre_norm_layer(attention, config.feed_forward(layer)) for layer, attention in attentions)
