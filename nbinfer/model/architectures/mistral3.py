"""Mistral 3, as which Ministral 3 is published: Pixtral's vision tower, and a language model of another type."""

from __future__ import annotations

from typing import Any

from nbinfer.model import spec as specs
from nbinfer.model.multimodal import language_values, with_tower
from nbinfer.model.spec import ModelSpec


def describe(values: dict[str, Any]) -> ModelSpec:
    spec = specs.describe({"model_type": "mistral"} | language_values(values, tied=True))
    return with_tower(spec, "vision_tower", "multi_modal_projector")
