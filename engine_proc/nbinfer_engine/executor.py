"""What the runner needs from a backend."""

from __future__ import annotations

from typing import Protocol

from torch import Tensor

from nbinfer.protocol import Task
from nbinfer_engine.scheduler import Chunk
from nbinfer_engine.sequence import Sequence
from nbinfer_kernels.interface import Best


class Executor(Protocol):
    @property
    def best(self) -> Best | None:
        """The largest logits of hidden rows, where those are quicker to find than all."""

    def admit(self, task: Task) -> Sequence:
        """The sequence may have a longer prompt than the task, as images take many tokens. Raises RowFailed."""

    def forward(self, chunks: list[Chunk], eager: bool) -> Tensor:
        """The hidden rows that the chunks want, in order. Chunks of one token come first."""

    def logits(self, hidden: Tensor) -> Tensor:
        """float32, `[rows, vocabulary]`."""
