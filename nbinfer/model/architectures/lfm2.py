"""LFM2: short gated convolutions, with an attention layer now and then."""

from __future__ import annotations

from typing import Any

import msgspec

from nbinfer.model.decoder_config import DecoderConfig, Size, pre_norm_layer
from nbinfer.model.layers.mlp import Mlp
from nbinfer.model.layers.recurrent import ShortConv
from nbinfer.model.spec import ModelSpec

_SPELLING = {
    r"model\.norm$": "model.embedding_norm",
    "input_layernorm": "operator_norm",
    "post_attention_layernorm": "ffn_norm",
    r"self_attn\.([qk])_norm": r"self_attn.\1_layernorm",
    "self_attn.o_proj": "self_attn.out_proj",
    "mlp.gate_proj": "feed_forward.w1",
    "mlp.up_proj": "feed_forward.w3",
    "mlp.down_proj": "feed_forward.w2",
}
_FIRST_KEYS = {"block_ff_dim": "intermediate_size", "tie_embedding": "tie_word_embeddings"}


class Config(DecoderConfig, kw_only=True):
    num_key_value_heads: Size | None = 8
    max_position_embeddings: Size = 128000
    rms_norm_eps: float = msgspec.field(default=1e-5, name="norm_eps")
    rope_theta: float | None = 1e6
    tie_word_embeddings: bool | None = True
    conv_bias: bool = False
    conv_L_cache: Size = 3
    block_auto_adjust_ff_dim: bool = True
    block_ffn_dim_multiplier: float | None = 1.0
    block_multiple_of: Size = 256
    full_attn_idxs: list[int] | None = None

    @property
    def mlp_size(self) -> int:
        if not self.block_auto_adjust_ff_dim:
            return self.intermediate_size
        size, multiple = int(2 * self.intermediate_size / 3), self.block_multiple_of
        if self.block_ffn_dim_multiplier is None:
            return size
        return -(-int(self.block_ffn_dim_multiplier * size) // multiple) * multiple


def describe(values: dict[str, Any]) -> ModelSpec:
    config = msgspec.convert(values | {new: values[old] for old, new in _FIRST_KEYS.items() if old in values}, Config)
    attending = range(config.num_hidden_layers) if config.full_attn_idxs is None else config.full_attn_idxs
    convolving = config.layers_of_type("conv", (layer not in attending for layer in range(config.num_hidden_layers)))
    conv, attention = ShortConv(config.conv_L_cache, config.conv_bias), config.attention(qk_norm="head")
    layers = (pre_norm_layer(conv if convolves else attention, Mlp(config.mlp_size)) for convolves in convolving)
    return config.model(layers, spellings=(_SPELLING,))
