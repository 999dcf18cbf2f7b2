"""Rotary position angles, and the ways of scaling them."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from nbinfer.errors import ModelError
from nbinfer.model.layers.rope import Rope


class RotaryEmbedding:
    def __init__(self, rope: Rope, max_length: int, device: torch.device) -> None:
        self._rope = rope
        self.table = _table(rope, max_length).to(device)
        self._last_prompt = self.table[:0]  # each chunk of a prompt asks again

    def stretches(self, length: int) -> bool:
        """Whether a prompt of this length has other rotations than those of `table`, as under dynamic scaling."""
        return self._rope.kind == "dynamic" and length > self._rope.trained_length

    def for_prompt(self, length: int) -> Tensor:
        if not self.stretches(length):
            return self.table
        if len(self._last_prompt) != length:
            self._last_prompt = _table(self._rope, length, at_once=True).to(self.table.device)
        return self._last_prompt


def _table(rope: Rope, length: int, *, at_once: bool = False) -> Tensor:
    """`[length, head_size]` float32: each position's cosines, then its sines.

    Dynamic scaling depends on how long the sequence is when a row is computed. Each row is taken to be the last,
    unless all come `at_once`.
    """
    kind, size, base = rope.kind, rope.head_size, rope.parameters["rope_theta"]
    if kind == "dynamic":
        lengths = torch.tensor([[length]]) if at_once else torch.arange(1, length + 1)[:, None]
        stretch = rope.parameters["factor"] * (lengths.double() / rope.trained_length - 1).clamp_min(0) + 1
        base = (base * stretch ** (size / (size - 2))).float()
    try:
        frequencies = 1.0 / base ** (torch.arange(0, size, 2).float() / size)
        frequencies, gain = _SCALINGS[kind](frequencies, rope.parameters) if kind in _SCALINGS else (frequencies, 1.0)
    except (TypeError, ValueError, ZeroDivisionError) as error:
        raise ModelError(f"config.json's {kind!r} rope scaling has an invalid value: {error}.") from None
    # float32, as in training: the models have learnt these very roundings.
    angles = torch.arange(length).float()[:, None] * frequencies
    return torch.cat([angles.cos(), angles.sin()], dim=1) * gain


def _blend(frequencies: Tensor, factor: float, kept: Tensor) -> Tensor:
    kept = kept.clamp(0, 1)
    return frequencies * kept + frequencies / factor * (1 - kept)


def _llama3(frequencies: Tensor, rope: dict[str, Any]) -> tuple[Tensor, float]:
    turns = frequencies * rope["original_max_position_embeddings"] / (2 * math.pi)
    low, high = rope["low_freq_factor"], rope["high_freq_factor"]
    return _blend(frequencies, rope["factor"], (turns - low) / (high - low)), 1.0


def _yarn(frequencies: Tensor, rope: dict[str, Any]) -> tuple[Tensor, float]:
    original, factor = rope["original_max_position_embeddings"], rope["factor"]

    def pair_that_turns(times: float) -> float:
        return len(frequencies) * math.log(original / (2 * math.pi * times), rope["rope_theta"])

    def gain(strength: float) -> float:
        return 1 + 0.1 * strength * math.log(max(factor, 1))

    first, last = pair_that_turns(rope.get("beta_fast") or 32), pair_that_turns(rope.get("beta_slow") or 1)
    if rope.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * len(frequencies) - 1)
    kept = 1 - (torch.arange(len(frequencies)) - first) / (last - first or 1e-3)
    has_both = rope.get("mscale") and rope.get("mscale_all_dim")
    default_gain = gain(rope["mscale"]) / gain(rope["mscale_all_dim"]) if has_both else gain(1)
    return _blend(frequencies, factor, kept), rope.get("attention_factor", default_gain)


_SCALINGS: dict[str, Any] = {
    "linear": lambda frequencies, rope: (frequencies / rope["factor"], 1.0),
    "llama3": _llama3,
    "yarn": _yarn,
}
