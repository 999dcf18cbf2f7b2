"""Qwen3.5 with its vision tower."""

from __future__ import annotations

from typing import Any

from nbinfer.model.architectures import qwen3_5_text
from nbinfer.model.multimodal import language_values, with_tower
from nbinfer.model.spec import ModelSpec


def describe(values: dict[str, Any]) -> ModelSpec:
    return with_tower(qwen3_5_text.describe(language_values(values)), "visual")
