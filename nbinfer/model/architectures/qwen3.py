"""Qwen3: Qwen2 without its biases, and with a norm on each query and key head."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from nbinfer.model.architectures import qwen2
from nbinfer.model.spec import ModelSpec


def describe(values: dict[str, Any]) -> ModelSpec:
    biased = ("qkv", "output") if values.get("attention_bias") else ()
    return replace(qwen2.describe({"head_dim": 128} | values), biased=biased, head_norms=True)
