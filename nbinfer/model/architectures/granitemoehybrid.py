"""Granite 4, in the releases that have neither Mamba layers nor experts: Granite with a fused MLP."""

from __future__ import annotations

from typing import Any

import msgspec

from nbinfer.model.architectures import granite
from nbinfer.model.decoder_config import Count, Size
from nbinfer.model.source.config import NotNative
from nbinfer.model.spec import ModelSpec

_SPELLING = {"mlp.gate_up_proj": "shared_mlp.input_linear", "mlp.down_proj": "shared_mlp.output_linear"}


class Config(granite.Config, kw_only=True):
    shared_intermediate_size: Size = 1024
    num_local_experts: Count = 8
    position_embedding_type: str | None = None


def describe(values: dict[str, Any]) -> ModelSpec:
    config = msgspec.convert(values, Config)
    has_mamba = any(config.layers_of_type("mamba", [True]))
    if has_mamba or config.num_local_experts or config.position_embedding_type != "rope":
        raise NotNative("Mamba layers, experts or no rope, which the native backend lacks for Granite")
    return config.with_mlp(config.mlp(config.shared_intermediate_size, fused=True), spellings=(_SPELLING,))
