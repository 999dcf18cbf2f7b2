"""Granite: Llama with multipliers on its embeddings, scores, residuals and logits."""

from __future__ import annotations

from typing import Any

import msgspec

from nbinfer.model.architectures import llama
from nbinfer.model.decoder_config import pre_norm_layer
from nbinfer.model.layers.mlp import Mlp
from nbinfer.model.spec import ModelSpec


class Config(llama.Config, kw_only=True):
    embedding_multiplier: float = 1
    attention_multiplier: float = 1
    residual_multiplier: float = 1
    logits_scaling: float = 1

    def with_mlp(self, mlp: Mlp, **fields: Any) -> ModelSpec:
        if min(self.logits_scaling, self.attention_multiplier) <= 0:
            raise ValueError("its logits_scaling and attention_multiplier must be above 0")
        bias = self.attention_bias
        attention = self.attention(scale=self.attention_multiplier, qkv_bias=bias, output_bias=bias)
        layer = tuple(block._replace(multiplier=self.residual_multiplier) for block in pre_norm_layer(attention, mlp))
        scales = {"embedding_scale": self.embedding_multiplier, "logit_scale": 1 / self.logits_scaling}
        return self.model([layer] * self.num_hidden_layers, **scales, **fields)


def describe(values: dict[str, Any]) -> ModelSpec:
    config = msgspec.convert(values, Config)
    return config.with_mlp(config.mlp(bias=config.mlp_bias))
