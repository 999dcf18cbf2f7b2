"""What the executor needs from a model, and what it gives the model at each step."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

from torch import Tensor

from nbinfer_engine.models.layers.rope import RotaryEmbedding
from nbinfer_kernels.interface import Best
from nbinfer_kernels.paging import Batch


class Embedded(NamedTuple):
    """A step's rows as they enter the layers. Rank 0 makes them, and every rank gets them."""

    x: Tensor
    rotations: list[Tensor]  # for each of the model's ropes, `[rows, head_size]`
    extras: dict[str, Tensor]  # whatever else the model's layers read, with a row for each of `x`


class ForwardContext(NamedTuple):
    """All that a step gives the layers beside the hidden states."""

    rotations: Sequence[Tensor]
    extras: Mapping[str, Tensor]
    caches: Sequence[Tensor]  # for each of `CacheSpec.layouts`
    batches: Sequence[Batch]  # likewise: where the step's rows are in that cache
    image_batches: Sequence[Batch] = ()  # likewise, if the step has images whose tokens see each other
    states: Sequence[Tensor] = ()  # for each of `CacheSpec.state_sizes`: `[slots, size]` float32
    segments: Tensor | None = None  # which rows go from which slot of `states` to which
    residual: Tensor | None = None  # the stream itself, in float32, for parts that float16 would not hold it for


class Head(Protocol):
    @property
    def best(self) -> Best | None:
        """The largest logits of hidden rows, where those are quicker to find than all."""

    def logits(self, hidden: Tensor) -> Tensor:
        """float32, `[rows, vocabulary]`."""


class Model(Head, Protocol):
    @property
    def ropes(self) -> Sequence[RotaryEmbedding]: ...

    @property
    def rope_switch(self) -> int:
        """A sequence of more tokens than this has all its positions shifted by as much; 0 for never."""

    def embed(self, tokens: Tensor, positions: Tensor) -> Embedded: ...

    def forward(self, x: Tensor, context: ForwardContext) -> Tensor:
        """The normed hidden state of each row: `[rows, hidden_size]`."""
