"""Rotary position embeddings, as a config describes them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import msgspec

from nbinfer.model.source.config import NotNative

# Each kind of scaling, and the numbers that it cannot do without.
_NEEDED = {
    "default": (),
    "linear": ("factor",),
    "dynamic": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"),
    "yarn": (),
    "longrope": ("original_max_position_embeddings",),
    "proportional": (),
    "divided": (),  # GGUF's form of llama3 scaling, with one of `divisors` for each pair
}


@dataclass(frozen=True)
class Rope:
    parameters: dict[str, Any]  # rope_type, rope_theta and the type's own keys
    head_size: int
    trained_length: int
    interleaved_axes: bool = False  # M-RoPE: time, height and width take turns, where otherwise each has a section
    query_scale_beta: float = 0  # Llama 4's way to sharpen the queries that lie past the original length

    @property
    def kind(self) -> str:
        return str(self.parameters["rope_type"])

    @property
    def pairs(self) -> int:
        """How many pairs of a head's channels turn."""
        return int(self.head_size * self.parameters.get("partial_rotary_factor", 1)) // 2

    @property
    def switch(self) -> int:
        """Long rope gives a sequence of more than so many tokens other frequencies at all its positions."""
        return self.parameters["original_max_position_embeddings"] if self.kind == "longrope" else 0

    def channel_order(self) -> Sequence[int]:
        """The kernels pair channel `i` with `i + head_size / 2`, so a head that turns only in part is reordered.

        Queries and keys get the same order, which leaves their products alone.
        """
        size, pairs = self.head_size, self.pairs
        if self.kind == "proportional" or 2 * pairs == size:
            return range(size)
        return [
            *range(pairs),
            *range(2 * pairs, pairs + size // 2),
            *range(pairs, 2 * pairs),
            *range(pairs + size // 2, size),
        ]

    def axes(self) -> list[int]:
        """M-RoPE: which of time, height and width turns each pair."""
        sections = self.parameters.get("mrope_section", ())
        if self.interleaved_axes:
            axes = [pair % 3 if pair < 3 * sections[pair % 3] else 0 for pair in range(self.pairs)]
        else:
            axes = [axis for axis, count in enumerate(sections) for _ in range(count)]
        return axes + [0] * (self.head_size // 2 - len(axes))

    def validate(self) -> None:
        if self.kind not in _NEEDED:
            known = ", ".join(list(_NEEDED)[1:])
            raise NotNative(f"{self.kind!r} rope scaling, but the native backend has only {known}")
        for key in ("rope_theta", *_NEEDED[self.kind], *{"factor", "partial_rotary_factor"} & set(self.parameters)):
            if not isinstance(value := self.parameters.get(key), int | float) or value <= 0:
                raise ValueError(f"its {self.kind!r} rope has a missing or invalid value: {key!r}")
        if not 0 < 2 * self.pairs <= self.head_size:
            raise ValueError("its partial_rotary_factor must lie above 0 and not above 1")
        for key in ("short_factor", "long_factor") if self.switch else ("divisors",) * (self.kind == "divided"):
            if len(msgspec.convert(self.parameters.get(key), list[float])) != self.pairs:
                raise ValueError(f"its rope's {key} must have {self.pairs} numbers")
