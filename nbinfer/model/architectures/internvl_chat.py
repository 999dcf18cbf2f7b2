"""InternVL in its original layout: a vision tower, and a whole language model of another type."""

from __future__ import annotations

from typing import Any

from nbinfer.model import spec as specs
from nbinfer.model.multimodal import language_values, with_tower
from nbinfer.model.spec import ModelSpec


def describe(values: dict[str, Any]) -> ModelSpec:
    language = language_values(values)
    if "model_type" not in language:  # InternVL's own code goes by the class
        language["model_type"] = str(language.get("architectures")).lower().strip("[]'").removesuffix("forcausallm")
    return with_tower(specs.describe(language), "vision_model", "mlp1")
