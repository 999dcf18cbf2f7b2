"""Qwen2-VL's language model: Qwen2, whose rotary channels are shared among time, height and width."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import msgspec

from nbinfer.model.architectures import qwen2
from nbinfer.model.architectures.llama import Count
from nbinfer.model.source.config import language_config
from nbinfer.model.spec import ModelSpec, Names

_DEFAULTS = {"num_key_value_heads": 8, "rms_norm_eps": 1e-5, "rope_theta": 1e6, "max_window_layers": 80}
_SPELLINGS = tuple(
    Names(f"{prefix}.embed_tokens", f"{prefix}.norm", layers=f"{prefix}.layers")
    for prefix in ("model", "model.language_model", "language_model")
)


def describe(values: dict[str, Any]) -> ModelSpec:
    spec = qwen2.describe(_DEFAULTS | language_config(values))
    rope = {"mrope_section": [16, 24, 24]} | spec.rope
    if rope["rope_type"] == "mrope":
        rope["rope_type"] = "default"
    if 2 * sum(msgspec.convert(rope["mrope_section"], tuple[Count, Count, Count])) != spec.head_size:
        raise ValueError(f"mrope_section must add up to half of the head size, {spec.head_size}")
    tied = spec.tied_embeddings or bool(values.get("tie_word_embeddings"))
    return replace(spec, rope=rope, tied_embeddings=tied, spellings=_SPELLINGS, tower=("visual.", "model.visual."))
