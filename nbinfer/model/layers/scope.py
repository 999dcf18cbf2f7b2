"""How a part of a layer names its tensors, and finds its rank's share of them under tensor parallelism."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from nbinfer.model.projection import Projection

Spelling = dict[str, str]
"""From Llama's names to a checkpoint's: regular expressions and their replacements, applied in order."""


class Parameter(NamedTuple):
    """A small float tensor that every rank reads whole."""

    name: str
    shape: tuple[int, ...]
    offset: float = 0  # added to what is stored


Declared = Projection | Parameter


@dataclass(frozen=True)
class Scope:
    """A place in a model, as one rank sees it."""

    hidden_size: int
    norm_offset: float
    spelling: Spelling
    rank: int = 0
    ranks: int = 1
    cache_dtype: Any = None  # of the keys and values that are not quantized
    cache_bits: int = 0
    prefix: str = ""

    def within(self, module: str) -> Scope:
        return replace(self, prefix=f"{self.prefix}{module}.")

    def name(self, name: str) -> str:
        name = self.prefix + name
        for pattern, replacement in self.spelling.items():
            name = re.sub(pattern, replacement, name)
        return name

    def norm(self, module: str, size: int = 0) -> Parameter:
        return Parameter(f"{self.name(module)}.weight", (size or self.hidden_size,), self.norm_offset)

    def parameter(self, name: str, *shape: int) -> Parameter:
        return Parameter(self.name(name), shape)

    def replicated(self, module: str, outputs: int, biased: bool = False) -> Projection:
        """Whole on each rank that has it, and left in float by quantization on load."""
        return Projection.whole(self.name(module), outputs, self.hidden_size, stays_float=True)._replace(biased=biased)

    def column_parallel(self, module: str, outputs: int, own: Sequence[int], biased: bool) -> Projection:
        """Each rank computes its `own` outputs from the whole hidden state."""
        return Projection(self.name(module), outputs, self.hidden_size, own, range(self.hidden_size), biased)

    def row_parallel(self, module: str, inputs: int, own: Sequence[int], biased: bool) -> Projection:
        """Each rank multiplies its `own` inputs, and the ranks' results are summed."""
        hidden = self.hidden_size
        return Projection(self.name(module), hidden, inputs, range(hidden), own, biased, adds_bias=self.rank == 0)


def portion(count: int, place: int, places: int) -> range:
    """The later places get the larger portions, since rank 0 also holds the embedding and the head."""
    return range(count * place // places, count * (place + 1) // places)


def channels(heads: Sequence[int], size: int) -> Sequence[int]:
    """All channels of those heads. A range stays one, since it is read from a file without a copy."""
    if isinstance(heads, range):
        return range(heads.start * size, heads.stop * size)
    return [channel for head in heads for channel in range(head * size, (head + 1) * size)]
