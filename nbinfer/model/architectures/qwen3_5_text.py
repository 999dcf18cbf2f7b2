"""Qwen3.5's language model: three gated delta net layers to one of gated attention, with an MLP or experts."""

from __future__ import annotations

from typing import Any, ClassVar

import msgspec

from nbinfer.model.architectures import qwen3_vl
from nbinfer.model.decoder_config import DecoderConfig, Size, pre_norm_layer
from nbinfer.model.layers.mlp import Experts, Mlp
from nbinfer.model.layers.recurrent import GatedDeltaNet
from nbinfer.model.spec import ModelSpec


class Config(DecoderConfig, kw_only=True):
    partial_rotary: ClassVar[bool] = True

    head_dim: Size | None = 256
    num_key_value_heads: Size | None = 4
    max_position_embeddings: Size = 32768
    partial_rotary_factor: float | None = 0.25
    full_attention_interval: Size = 4
    linear_num_key_heads: Size = 16
    linear_num_value_heads: Size = 32
    linear_key_head_dim: Size = 128
    linear_value_head_dim: Size = 128
    linear_conv_kernel_dim: Size = 4

    def with_feed_forward(self, feed_forward: Mlp | Experts) -> ModelSpec:
        heads = self.linear_num_key_heads, self.linear_num_value_heads
        delta_net = GatedDeltaNet(
            *heads, self.linear_key_head_dim, self.linear_value_head_dim, self.linear_conv_kernel_dim
        )
        rope, bias = qwen3_vl.interleaved_rope(self, [11, 11, 10]), self.attention_bias
        attention = self.attention(rope=rope, qk_norm="head", gated=True, qkv_bias=bias, output_bias=bias)
        recurrent = self.layers_of_type("linear_attention", self.all_but_every(self.full_attention_interval))
        return self.model(
            (pre_norm_layer(delta_net if recurs else attention, feed_forward) for recurs in recurrent),
            norm_offset=1,
            spellings=({}, {r"^model\.": "model.language_model."}),
            spare=(r"^mtp\.", r"^model\.visual\."),  # a head that drafts tokens; the tower, beside a text config
        )


def describe(values: dict[str, Any]) -> ModelSpec:
    config = msgspec.convert(values, Config)
    return config.with_feed_forward(config.mlp())
