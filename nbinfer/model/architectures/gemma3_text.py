"""Gemma 3's language model: a norm on both sides of each part, and five sliding layers to one full layer."""

from __future__ import annotations

from typing import Any, ClassVar

import msgspec

from nbinfer.model.decoder_config import Count, DecoderConfig, Size
from nbinfer.model.spec import Block, Layer, ModelSpec


class Config(DecoderConfig, kw_only=True):
    activations: ClassVar[dict[str, str]] = {"gelu_pytorch_tanh": "gelu_tanh_mul"}

    vocab_size: Size = 262208
    hidden_size: Size = 2304
    intermediate_size: Size = 9216
    num_attention_heads: Size = 8
    num_key_value_heads: Size | None = 4
    head_dim: Size | None = 256
    hidden_act: str = msgspec.field(default="gelu_pytorch_tanh", name="hidden_activation")
    max_position_embeddings: Size = 131072
    tie_word_embeddings: bool | None = True
    query_pre_attn_scalar: Size = 256
    sliding_window: Count | None = 4096
    sliding_window_pattern: Size = 6
    rope_theta: float | None = 1e6
    rope_local_base_freq: float = 1e4
    final_logit_softcapping: float | None = None


def describe(values: dict[str, Any], bidirectional_images: bool = False) -> ModelSpec:
    """transformers applies no `attn_logit_softcapping` in this model."""
    config = msgspec.convert({"num_hidden_layers": 26} | values, Config)

    def layer(sliding: bool) -> Layer:
        attention = config.attention(
            rope=config.rope_by_layer_type(sliding, config.rope_local_base_freq),
            window=(config.sliding_window or 0) * sliding,
            scale=config.query_pre_attn_scalar**-0.5,
            qk_norm="head",
            qkv_bias=config.attention_bias,
            output_bias=config.attention_bias,
            bidirectional_images=bidirectional_images,
        )
        return (
            Block(attention, "input_layernorm", "post_attention_layernorm"),
            Block(config.mlp(), "pre_feedforward_layernorm", "post_feedforward_layernorm"),
        )

    return config.model(
        map(layer, config.sliding(config.all_but_every(config.sliding_window_pattern))),
        norm_offset=1,
        embedding_scale=config.hidden_size**0.5,
        logit_softcap=config.final_logit_softcapping,
    )
