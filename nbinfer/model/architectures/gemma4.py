"""Gemma 4 with its vision and audio towers."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import msgspec

from nbinfer.model.architectures import gemma4_text
from nbinfer.model.decoder_config import Count
from nbinfer.model.multimodal import language_values, with_tower
from nbinfer.model.spec import ModelSpec

_MEDIA_TOKENS = {"image_token_id": 258880, "audio_token_id": 258881, "video_token_id": 258884}


def describe(values: dict[str, Any]) -> ModelSpec:
    tokens = (msgspec.convert(values.get(key, usual), Count | None) for key, usual in _MEDIA_TOKENS.items())
    spec = gemma4_text.describe(language_values(values, tied=True), tuple(filter(None, tokens)))
    return with_tower(
        replace(spec, spare=(*spec.spare, r"\b(audio_tower|embed_audio)\.")), "vision_tower", "embed_vision"
    )
