"""Qwen2-VL's language model: Qwen2, whose rotary channels are shared among time, height and width."""

from __future__ import annotations

from typing import Any

import msgspec

from nbinfer.model.architectures import qwen2
from nbinfer.model.decoder_config import Count, pre_norm_layer
from nbinfer.model.source.config import language_config
from nbinfer.model.spec import ModelSpec

_DEFAULTS = {"num_key_value_heads": 8, "rms_norm_eps": 1e-5, "rope_theta": 1e6, "max_window_layers": 80}
_SPELLINGS = tuple({r"^model\.": prefix} for prefix in ("model.", "model.language_model.", "language_model."))


def describe(values: dict[str, Any]) -> ModelSpec:
    config = msgspec.convert(_DEFAULTS | language_config(values), qwen2.Config)
    config.tie_word_embeddings = config.tie_word_embeddings or bool(values.get("tie_word_embeddings"))
    stated = {"mrope_section": [16, 24, 24]} | config.rope().parameters
    rope = config.rope(stated, {"rope_type": "default"} if stated["rope_type"] == "mrope" else None)
    if 2 * sum(msgspec.convert(stated["mrope_section"], tuple[Count, Count, Count])) != rope.head_size:
        raise ValueError(f"mrope_section must add up to half of the head size, {rope.head_size}")
    layers = (pre_norm_layer(attention, config.mlp()) for attention in config.attentions(rope=rope, qkv_bias=True))
    return config.model(layers, spellings=_SPELLINGS, tower=("visual.", "model.visual."))
