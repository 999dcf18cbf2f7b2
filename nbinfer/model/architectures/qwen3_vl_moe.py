"""Qwen3-VL with Qwen3-MoE's experts."""

from __future__ import annotations

from typing import Any

from nbinfer.model.architectures import qwen3_vl
from nbinfer.model.multimodal import language_values
from nbinfer.model.spec import ModelSpec


def describe(values: dict[str, Any]) -> ModelSpec:
    language = {"max_position_embeddings": 128000, "rope_theta": 5e5} | language_values(values)
    return qwen3_vl.described({"num_experts": language.get("num_local_experts", 60)} | language)
