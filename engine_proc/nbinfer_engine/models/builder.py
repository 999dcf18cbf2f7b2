"""What layers are built from."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from nbinfer.model.layers.scope import Parameter
from nbinfer.model.projection import Projection
from nbinfer.model.spec import ModelSpec
from nbinfer.model.stored import StoredModel
from nbinfer_engine.models.interface import ForwardContext
from nbinfer_kernels.interface import Best, Grouped, KernelSet, Linear


class TensorReader(Protocol):
    stored: StoredModel
    device: torch.device

    def parameter(self, parameter: Parameter) -> Tensor: ...

    def in_group_order(self, projection: Projection) -> Projection: ...


class Ends(NamedTuple):
    look_up: Linear
    head: Linear
    best: Best | None


class LinearFactory(Protocol):
    """Projections that share an input make one function, in which their outputs lie side by side."""

    def linear(self, *projections: Projection) -> Linear: ...

    def plain(self, *projections: Projection) -> Linear:
        """A linear that takes no adapter."""

    def embedding(self, projection: Projection) -> Linear:
        """From token ids to their rows."""

    def ends(self, embedding: Projection, head: Projection) -> Ends:
        """They share their memory if they are equal."""

    def grouped(self, experts: Sequence[Sequence[Projection]]) -> Grouped: ...


AllReduce = Callable[[Tensor], Tensor]  # gives every rank the same sum of all their tensors


@dataclass(frozen=True)
class Builder:
    tensors: TensorReader
    linears: LinearFactory
    kernels: KernelSet
    all_reduce: AllReduce = lambda x: x

    @property
    def spec(self) -> ModelSpec:
        return self.tensors.stored.spec

    def rms_norm(self, weight: Tensor) -> Linear:
        """For a norm that stands apart from the residual stream."""
        add_norm, eps = self.kernels.add_norm, self.spec.norm_eps
        return lambda x: add_norm(x, torch.zeros_like(x, dtype=torch.float32), weight, eps)

    def row_parallel(self, projection: Projection) -> Linear:
        linear = self.linears.linear(projection)
        return lambda x: self.all_reduce(linear(x))


Module = Callable[[Tensor, ForwardContext], Tensor]
"""A part of a layer. Every rank gets its whole result."""
