"""What the matmul kernels know about a weight."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

MOST_LANES = 128  # in a tile


@dataclass(frozen=True)
class Packed:
    """A *lane* is an output, or padding among the outputs. A *step* of the inputs consists of *slabs*.

    The Triton function `read(step, first, end, inputs, LANES, DTYPE, form, *tensors)` returns a tuple with each slab
    of a step, as `[LANES, slab]` floats from lane `first` on. It reads nothing that is out of bounds if `first` is a
    multiple of `LANES` below `end`, and gives finite numbers for inputs beyond the last.
    """

    read: Any
    tensors: tuple[Tensor, ...]
    form: tuple[int, ...]  # constants
    outputs: int
    inputs: int
    lanes: int
    step: int
    slab: int
    vector: int = 1  # so many outputs lead each run of `vector_lanes` lanes
    vector_lanes: int = 1

    @property
    def steps(self) -> int:
        return -(-self.inputs // self.step)


def concatenate(experts: Sequence[Packed]) -> Packed:
    """Expert `e` then starts at lane `e * lanes`."""
    first = experts[0]
    if len({(one.read, one.form, one.outputs, one.inputs) for one in experts}) > 1 or first.vector_lanes > 1:
        raise ValueError("experts must be weights of one shape and form, and no codebooks")
    return replace(first, tensors=tuple(map(torch.cat, zip(*(one.tensors for one in experts), strict=True))))
