"""How `quantization=` rounds each of a float model's matrices. Loading and the memory plan both follow this."""

from __future__ import annotations

import re
from typing import NamedTuple

from nbinfer.model.projection import Projection
from nbinfer_kernels.planes import BLOCK

_VALUES = re.compile(r"\.v_proj$")
_MLP_OUTPUT = re.compile(r"\.(down_proj|w2|output_linear|fc2|dense_4h_to_h|mlp\.c_proj)$")
_NARROW = 1024  # a model of a smaller hidden size loses the most to rounding, and is small anyway


class Rounding(NamedTuple):
    bits: int
    group_size: int = BLOCK

    @property
    def in_blocks(self) -> bool:
        """Its scales and mins are then rounded to a byte each. Otherwise they are float16."""
        return self.bits not in (4, 8)

    def bytes_for(self, weights: int) -> float:
        return weights * (self.bits + (16 if self.in_blocks else 32) / self.group_size) / 8


def rounding_for(projection: Projection, quantization: str | None, hidden_size: int) -> Rounding | None:
    """None if it stays in float. "int4" spends more bits on the few matrices whose errors cost the most."""
    if projection.is_table and quantization == "int4" and not projection.inputs % BLOCK:
        return Rounding(6)
    if projection.stays_float or not quantization:
        return None
    if quantization == "int8":
        return Rounding(8)
    is_narrow = hidden_size < _NARROW
    if _VALUES.search(projection.name):
        return Rounding(6)
    if _MLP_OUTPUT.search(projection.name):
        return Rounding(6 if is_narrow else 5)
    return Rounding(4, BLOCK if is_narrow else 2 * BLOCK)
