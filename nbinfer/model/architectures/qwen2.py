"""Qwen2 and 2.5: Llama with biases on Q, K and V, and an optional sliding window in the later layers."""

from __future__ import annotations

from typing import Any

import msgspec

from nbinfer.model.decoder_config import Count, DecoderConfig, Size, pre_norm_layer
from nbinfer.model.layers.attention import Attention
from nbinfer.model.spec import ModelSpec


class Config(DecoderConfig, kw_only=True):
    max_position_embeddings: Size = 32768
    sliding_window: Count | None = 4096
    use_sliding_window: bool | None = False
    max_window_layers: int | None = 28

    def slides_by_default(self, layer: int) -> bool:
        return layer >= (self.max_window_layers or 0)

    def attentions(self, **fields: Any) -> list[Attention]:
        window = (self.sliding_window or 0) if self.use_sliding_window else 0
        sliding = self.sliding(map(self.slides_by_default, range(self.num_hidden_layers)))
        return [self.attention(window=window * slides, **fields) for slides in sliding]


def describe(values: dict[str, Any]) -> ModelSpec:
    config = msgspec.convert(values, Config)
    return config.model(pre_norm_layer(attention, config.mlp()) for attention in config.attentions(qkv_bias=True))
