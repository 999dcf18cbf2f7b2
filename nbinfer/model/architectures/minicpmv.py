"""MiniCPM-V in its original layout: a vision tower and a resampler, and a language model that its version tells."""

from __future__ import annotations

from typing import Any

from nbinfer.model.architectures import llama, qwen2, qwen3
from nbinfer.model.multimodal import with_tower
from nbinfer.model.source.config import NotNative
from nbinfer.model.spec import ModelSpec

_LANGUAGE_MODELS = {"2.5": llama, "2.6": qwen2, "4.0": llama, "4.5": qwen3}


def describe(values: dict[str, Any]) -> ModelSpec:
    # Those before 2.6 state no version. Only 2.5 has Llama, which scales no embeddings.
    version = str(values.get("version") or ("2.0" if "scale_emb" in values else "2.5"))
    if version not in _LANGUAGE_MODELS:
        raise NotNative(f"MiniCPM-V {version}, but the native backend runs only {', '.join(_LANGUAGE_MODELS)}")
    return with_tower(_LANGUAGE_MODELS[version].describe(values), "vpm", "resampler", wrapper="llm")
