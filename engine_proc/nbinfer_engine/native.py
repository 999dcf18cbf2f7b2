"""The native backend: a step's chunks through our own decoder."""

from __future__ import annotations

from itertools import accumulate

from torch import Tensor

from nbinfer.protocol import Task
from nbinfer_engine.graphs import DecodeGraphs
from nbinfer_engine.inputs import Inputs, pack, unpack
from nbinfer_engine.models.llama import Llama
from nbinfer_engine.scheduler import Chunk
from nbinfer_engine.sequence import Sequence


class NativeExecutor:
    def __init__(self, model: Llama, cache: Tensor) -> None:
        self.graphs: DecodeGraphs | None = None
        self.best, self.logits = None, model.logits
        self._model, self._device, self._layer_caches = model, cache.device, list(cache)

    def admit(self, task: Task) -> Sequence:
        return Sequence(task)

    def forward(self, chunks: list[Chunk], eager: bool) -> Tensor:
        if self.graphs and not eager and self.graphs.covers(chunks):
            hidden = self.graphs.run(chunks)
        else:
            packed, shape = pack(chunks, self._model.layout)
            hidden = self.plain_step(unpack(packed.to(self._device), shape))
        ends = accumulate(chunk.tokens for chunk in chunks)
        rows = [row for chunk, end in zip(chunks, ends, strict=True) for row in range(end - chunk.wanted, end)]
        return hidden if len(rows) == len(hidden) else hidden[rows]

    def plain_step(self, inputs: Inputs) -> Tensor:
        return self._model.forward(inputs, self._layer_caches)
