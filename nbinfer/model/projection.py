"""A linear module of a model, and the part of it that one rank computes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple


class Projection(NamedTuple):
    name: str  # as the checkpoint and PEFT call the module
    outputs: int
    inputs: int
    rows: Sequence[int]  # the module's outputs that this rank computes, in order
    columns: Sequence[int]  # the module's input that each column of this rank's activations holds
    biased: bool = False  # the checkpoint must have a bias
    adds_bias: bool = True  # where the ranks' results are summed, only one of them does
    stays_float: bool = False  # quantization on load leaves it in float,
    is_table: bool = False  # unless it has a row for each token, and the model is to be as small as can be

    @classmethod
    def whole(cls, name: str, outputs: int, inputs: int, *, stays_float: bool = False) -> Projection:
        return cls(name, outputs, inputs, range(outputs), range(inputs), stays_float=stays_float)

    @property
    def share(self) -> float:
        return len(self.rows) * len(self.columns) / (self.outputs * self.inputs)
