"""Gemma 3 with its vision tower. transformers caps no logits in this model."""

from __future__ import annotations

from typing import Any

from nbinfer.model.architectures import gemma3_text
from nbinfer.model.multimodal import language_values, with_tower
from nbinfer.model.spec import ModelSpec


def describe(values: dict[str, Any]) -> ModelSpec:
    spec = gemma3_text.describe(language_values(values, tied=True) | {"final_logit_softcapping": None}, True)
    return with_tower(spec, "vision_tower", "multi_modal_projector")
