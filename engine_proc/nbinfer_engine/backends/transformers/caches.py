"""Joining transformers' caches into one batch that is padded on the left. Only this file looks inside them."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

_ATTENTION_LAYERS = ("DummyLayer", "DynamicLayer", "DynamicSlidingWindowLayer")
_KNOWN_LAYERS = (
    *_ATTENTION_LAYERS,
    "LinearAttentionLayer",
    "LinearAttentionAndFullAttentionLayer",
    "LinearAttentionAndSlidingWindowAttentionLayer",
)


def is_joinable(cache: Any) -> bool:
    """A subclass may hold more than is known here."""
    return type(cache).__name__ == "DynamicCache" and all(type(each).__name__ in _KNOWN_LAYERS for each in cache.layers)


def has_only_keys_and_values(output: Any) -> bool:
    """Of the cache in a model's output."""
    cache = next(filter(is_joinable, output.values()), None)
    return cache is not None and all(type(each).__name__ in _ATTENTION_LAYERS for each in cache.layers)


def resized(padded: Tensor, width: int, dim: int = -1) -> Tensor:
    """With zeros added on the left, or columns cut from there."""
    missing = width - padded.shape[dim]
    return pad(padded, (0, 0) * (-1 - dim) + (missing, 0)) if missing else padded


def join(caches: list[Any], width: int) -> None:
    """Make the first hold the rows of all, as if each had seen `width` tokens. Any that it cuts must be padding."""
    for layers in zip(*(cache.layers for cache in caches), strict=True):
        first = layers[0]
        if _has_tokens(first):
            kept = min(width, first.sliding_window - 1) if first.is_sliding else width
            for name in ("keys", "values"):
                setattr(first, name, torch.cat([resized(getattr(layer, name), kept, dim=-2) for layer in layers]))
                for layer in layers[1:]:  # so that the copy takes no more than one layer's memory
                    setattr(layer, name, None)
            if first.is_sliding:
                first.cumulative_length = width
        for name in ("conv_states", "recurrent_states"):
            states = getattr(first, name, {})
            for key in [key for key, state in states.items() if state is not None]:
                states[key] = torch.cat([getattr(layer, name)[key] for layer in layers])
        if hasattr(first, "cumulative_length_linear"):
            first.cumulative_length_linear.fill_(width)


def token_bytes(cache: Any) -> int:
    """Of the keys and values of one token; 0 for a model that keeps only a state of fixed size."""
    layers = filter(_has_tokens, getattr(cache, "layers", ()))
    return sum(part[0].nbytes // part.shape[-2] for layer in layers for part in (layer.keys, layer.values))


def _has_tokens(layer: Any) -> bool:
    keys = getattr(layer, "keys", None)
    return isinstance(keys, Tensor) and keys.dim() == 4 and keys.numel() > 0
