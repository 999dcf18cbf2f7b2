"""InternLM2 and 2.5: Llama under other names, with Q, K and V interleaved in one module."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import msgspec

from nbinfer.model.decoder_config import DecoderConfig, pre_norm_layer
from nbinfer.model.layers.attention import Attention
from nbinfer.model.layers.scope import Spelling
from nbinfer.model.spec import ModelSpec

_SPELLING = {
    "embed_tokens": "tok_embeddings",
    "lm_head": "output",
    "input_layernorm": "attention_norm",
    "self_attn.qkv_proj": "attention.wqkv",
    "self_attn.o_proj": "attention.wo",
    "post_attention_layernorm": "ffn_norm",
    "mlp.gate_proj": "feed_forward.w1",
    "mlp.up_proj": "feed_forward.w3",
    "mlp.down_proj": "feed_forward.w2",
}
# InternLM-XComposer, some of whose releases have this model_type. Text passes none of its low-rank terms.
_FOR_IMAGES = r"\.Plora_[AB]\.|\.lora_(sft|dpo|web)_[AB]\.|^(vit|vision_proj)\.|^plora_(glb|sub)_GN$"
_WRAPPED_LINEARS = {r"\.(wqkv|wo|w[123])$": r".\1.linear"}  # in its GPTQ releases


def describe(values: dict[str, Any]) -> ModelSpec:
    config, bias = msgspec.convert(values, DecoderConfig), bool(values.get("bias", True))
    attention = config.attention(qkv_bias=bias, output_bias=bias)
    layer = pre_norm_layer(replace(attention, fused=_interleaved(attention)), config.mlp())
    spellings: tuple[Spelling, ...] = (_SPELLING,)
    spare: tuple[str, ...] = ()
    if "xcomposer" in f"{values.get('model_type')} {values.get('architectures')}".lower():
        spellings, spare = (_SPELLING, _SPELLING | _WRAPPED_LINEARS), (_FOR_IMAGES,)
    return config.model([layer] * config.num_hidden_layers, spellings=spellings, spare=spare)


def _interleaved(attention: Attention) -> tuple[int, ...]:
    """Each KV head has its queries, then its key, then its value."""
    queries = attention.heads // attention.kv_heads
    starts = range(0, attention.heads + 2 * attention.kv_heads, queries + 2)
    kinds = (range(queries), [queries], [queries + 1])
    return tuple(start + place for places in kinds for start in starts for place in places)
