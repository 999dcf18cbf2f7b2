"""Rotary position angles, with the kinds of scaling that depend on nothing but the config."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from nbinfer.errors import ModelError
from nbinfer.model.spec import ModelSpec


def rotation_table(spec: ModelSpec, length: int) -> Tensor:
    """`[length, head_size]` float32: each position's cosines, then its sines."""
    kind = spec.rope["rope_type"]
    if kind == "dynamic" and length <= spec.trained_length:
        kind = "default"  # it sets in only beyond the trained length
    if kind not in _SCALINGS:
        way_out = f"Keep session_len within {spec.trained_length}." if kind == "dynamic" else "Use another model."
        raise ModelError(f"config.json asks for {kind!r} rope scaling, which nbinfer does not support. {way_out}")
    try:
        frequencies = 1.0 / spec.rope["rope_theta"] ** (torch.arange(0, spec.head_size, 2).float() / spec.head_size)
        frequencies, gain = _SCALINGS[kind](frequencies, spec.rope, spec)
    except (KeyError, TypeError, ValueError, ZeroDivisionError) as error:
        raise ModelError(f"config.json's {kind!r} rope scaling has a missing or invalid value: {error}.") from None
    # float32, as in training: the models have learnt these very roundings.
    angles = torch.arange(length).float()[:, None] * frequencies
    return torch.cat([angles.cos(), angles.sin()], dim=1) * gain


def _blend(frequencies: Tensor, factor: float, kept: Tensor) -> Tensor:
    kept = kept.clamp(0, 1)
    return frequencies * kept + frequencies / factor * (1 - kept)


def _llama3(frequencies: Tensor, rope: dict[str, Any], spec: ModelSpec) -> tuple[Tensor, float]:
    turns = frequencies * rope["original_max_position_embeddings"] / (2 * math.pi)
    low, high = rope["low_freq_factor"], rope["high_freq_factor"]
    return _blend(frequencies, rope["factor"], (turns - low) / (high - low)), 1.0


def _yarn(frequencies: Tensor, rope: dict[str, Any], spec: ModelSpec) -> tuple[Tensor, float]:
    original = rope.get("original_max_position_embeddings", spec.trained_length)
    factor = rope.get("factor", spec.trained_length / original)

    def pair_that_turns(times: float) -> float:
        return spec.head_size / 2 * math.log(original / (2 * math.pi * times), rope["rope_theta"])

    def gain(strength: float) -> float:
        return 1 + 0.1 * strength * math.log(max(factor, 1))

    first, last = pair_that_turns(rope.get("beta_fast") or 32), pair_that_turns(rope.get("beta_slow") or 1)
    if rope.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, spec.head_size - 1)
    kept = 1 - (torch.arange(len(frequencies)) - first) / (last - first or 1e-3)
    has_both = rope.get("mscale") and rope.get("mscale_all_dim")
    default_gain = gain(rope["mscale"]) / gain(rope["mscale_all_dim"]) if has_both else gain(1)
    return _blend(frequencies, factor, kept), rope.get("attention_factor", default_gain)


_SCALINGS: dict[str, Any] = {
    "default": lambda frequencies, rope, spec: (frequencies, 1.0),
    "linear": lambda frequencies, rope, spec: (frequencies / rope["factor"], 1.0),
    "llama3": _llama3,
    "yarn": _yarn,
}
