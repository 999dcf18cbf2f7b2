"""Qwen2 and 2.5: Llama with biases on Q, K and V, and an optional sliding window in the later layers."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import msgspec

from nbinfer.model.architectures import llama
from nbinfer.model.architectures.llama import Count, Size
from nbinfer.model.spec import ModelSpec


class Config(llama.Config, kw_only=True):
    max_position_embeddings: Size = 32768
    sliding_window: Count | None = 4096
    use_sliding_window: bool | None = False
    max_window_layers: int | None = 28


def describe(values: dict[str, Any]) -> ModelSpec:
    config = msgspec.convert(values, Config)
    return replace(llama.plain_spec(config), biased=("qkv",), windows=windows(config))


def windows(config: Config, by_default: Sequence[bool] = ()) -> tuple[int, ...]:
    """`by_default` says which layers slide where the config has no `layer_types`."""
    window = (config.sliding_window or 0) if config.use_sliding_window else 0
    if config.layer_types is not None:
        return llama.listed_windows(config, window)
    sliding = by_default or [layer >= (config.max_window_layers or 0) for layer in range(config.num_hidden_layers)]
    return tuple(window if slides else 0 for slides in sliding)
