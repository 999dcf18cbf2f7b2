"""Rotary position angles, and the ways of scaling them."""

from __future__ import annotations

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from nbinfer.errors import ModelError
from nbinfer.model.layers.rope import Rope


class RotaryEmbedding:
    """`table` has each position's cosines, then its sines: `[positions, head_size]` float32.

    Under long rope, the rows from `switch` on are those of a sequence that is longer than that, from its start.
    """

    def __init__(self, rope: Rope, max_length: int, device: torch.device) -> None:
        self._rope = rope
        self.switch = rope.switch if max_length > rope.switch else 0
        tables = (
            [_table(rope, self.switch), _table(rope, max_length, long=True)]
            if self.switch
            else [_table(rope, max_length)]
        )
        self.table = torch.cat(tables).to(device)
        self.axes = torch.tensor(rope.axes() * 2)  # for each column of the table
        self.query_scales = None
        if rope.query_scale_beta and max_length > (original := rope.parameters["original_max_position_embeddings"]):
            lengths = torch.arange(max_length)[:, None] // original
            self.query_scales = (1 + rope.query_scale_beta * lengths.log1p()).to(device)
        self._last_prompt = self.table[:0]  # each chunk of a prompt asks again

    def stretches(self, length: int) -> bool:
        """Whether a prompt of this length has other rotations than those of `table`, as under dynamic scaling."""
        return self._rope.kind == "dynamic" and length > self._rope.trained_length

    def for_prompt(self, length: int) -> Tensor:
        if not self.stretches(length):
            return self.table
        if len(self._last_prompt) != length:
            self._last_prompt = _table(self._rope, length, long=True).to(self.table.device)
        return self._last_prompt


def _table(rope: Rope, length: int, *, long: bool = False) -> Tensor:
    """With `long`, the frequencies are those of one prompt of this length, which is past the original one.

    Otherwise dynamic scaling takes each row to be the last of its sequence, as it is while tokens are generated.
    """
    kind, parameters, base = rope.kind, rope.parameters, rope.parameters["rope_theta"]
    size = rope.head_size if kind == "proportional" else 2 * rope.pairs
    if kind == "dynamic":
        lengths = torch.tensor([[length]]) if long else torch.arange(1, length + 1)[:, None]
        stretch = parameters["factor"] * (lengths.double() / rope.trained_length - 1).clamp_min(0) + 1
        base = (base * stretch ** (size / (size - 2))).float()
    try:
        frequencies, gain = 1.0 / base ** (torch.arange(0, 2 * rope.pairs, 2).float() / size), 1.0
        if kind == "longrope":
            frequencies, gain = _longrope(frequencies, rope, long)
        elif kind in _SCALINGS:
            frequencies, gain = _SCALINGS[kind](frequencies, parameters)
        # float32, as in training: the models have learnt these very roundings.
        angles = torch.arange(length).float()[:, None] * frequencies
        still = (0, rope.head_size // 2 - rope.pairs)
        return torch.cat([F.pad(angles.cos() * gain, still, value=1), F.pad(angles.sin() * gain, still)], dim=1)
    except (TypeError, ValueError, ZeroDivisionError) as error:
        raise ModelError(f"config.json's {kind!r} rope scaling has an invalid value: {error}.") from None


def _longrope(frequencies: Tensor, rope: Rope, long: bool) -> tuple[Tensor, float]:
    factor = rope.parameters.get("factor", rope.trained_length / rope.switch)
    gain = rope.parameters.get("attention_factor", math.sqrt(1 + math.log(max(factor, 1), rope.switch)))
    return frequencies / torch.tensor(rope.parameters["long_factor" if long else "short_factor"]), gain


def _linear(frequencies: Tensor, rope: dict[str, Any]) -> tuple[Tensor, float]:
    return frequencies / rope.get("factor", 1), 1.0


def _divided(frequencies: Tensor, rope: dict[str, Any]) -> tuple[Tensor, float]:
    return frequencies / torch.tensor(rope["divisors"]) / rope.get("factor", 1), 1.0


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


_SCALINGS = {"linear": _linear, "proportional": _linear, "divided": _divided, "llama3": _llama3, "yarn": _yarn}
