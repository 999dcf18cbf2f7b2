"""Mistral: Llama with a sliding window in every layer, or in those that `layer_types` names."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import msgspec

from nbinfer.model.architectures import llama
from nbinfer.model.spec import ModelSpec

_DEFAULTS = {"num_key_value_heads": 8, "sliding_window": 4096, "max_position_embeddings": 131072}


def describe(values: dict[str, Any]) -> ModelSpec:
    config = msgspec.convert(_DEFAULTS | values, llama.Config)
    window = config.sliding_window or 0
    windows = llama.listed_windows(config, window) if config.layer_types else (window,) * config.num_hidden_layers
    return replace(llama.plain_spec(config), windows=windows)
