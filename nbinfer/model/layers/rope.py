"""Rotary position embeddings, as a config describes them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from nbinfer.model.source.config import NotNative

# Each kind of scaling, and the numbers that it cannot do without.
_NEEDED = {
    "default": (),
    "linear": ("factor",),
    "dynamic": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"),
    "yarn": (),
}


@dataclass(frozen=True)
class Rope:
    parameters: dict[str, Any]  # rope_type, rope_theta and the type's own keys
    head_size: int
    trained_length: int

    @property
    def kind(self) -> str:
        return str(self.parameters["rope_type"])

    def validate(self) -> None:
        if self.kind not in _NEEDED:
            known = ", ".join(list(_NEEDED)[1:])
            raise NotNative(f"{self.kind!r} rope scaling, but the native backend has only {known}")
        if self.parameters.get("partial_rotary_factor", 1) != 1:
            raise NotNative("a partial_rotary_factor, but the native backend rotates only whole heads")
        for key in ("rope_theta", *_NEEDED[self.kind], *{"factor"} & set(self.parameters)):
            if not isinstance(value := self.parameters.get(key), int | float) or value <= 0:
                raise ValueError(f"its {self.kind!r} rope has a missing or invalid value: {key!r}")
