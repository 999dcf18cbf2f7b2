"""The native backend: a step's chunks through our own decoder."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from itertools import accumulate
from typing import NamedTuple
from weakref import WeakKeyDictionary

from torch import Tensor

from nbinfer.errors import ModelError
from nbinfer.model.cache import CacheSpec
from nbinfer.protocol.messages import Adapter, Task
from nbinfer_engine.backends.native.graphs import DecodeGraphs
from nbinfer_engine.backends.native.inputs import Inputs, pack, unpack
from nbinfer_engine.diagnostics.failures import RowFailed
from nbinfer_engine.distributed.group import LayerInputs, TensorParallelGroup
from nbinfer_engine.models.adapters import Adapters, LoadedAdapter
from nbinfer_engine.models.interface import Embedded, ForwardContext, Model
from nbinfer_engine.sampling.sampler import take_rows
from nbinfer_engine.scheduling.scheduler import Chunk
from nbinfer_engine.scheduling.sequence import Sequence
from nbinfer_kernels.transfers import upload


class StretchedRope(NamedTuple):
    """The patch of a prompt that is longer than the model was trained on, whose length sets all its rotations."""

    model: Model
    length: int
    shift: int = 0

    @property
    def key(self) -> bytes:
        return str(self.length).encode()

    @property
    def bidirectional(self) -> list[range]:
        return []

    def apply(self, start: int, embedded: Embedded, rows: slice) -> None:
        for rope, rotation in zip(self.model.ropes, embedded.rotations, strict=True):
            rotation[rows] = rope.for_prompt(self.length)[start : start + rows.stop - rows.start]


class NativeExecutor:
    def __init__(
        self, model: Model, cache: CacheSpec, caches: list[Tensor], adapters: Adapters, ranks: TensorParallelGroup
    ) -> None:
        self.ranks, self._layout = ranks, cache.layouts[0]
        self.graphs: DecodeGraphs | None = None
        self.admit_images: Callable[[Task], Sequence] | None = None
        self.best, self.logits = model.best, model.logits
        self._model, self._adapters, self._device, self._caches = model, adapters, caches[0].device, caches
        self._held: WeakKeyDictionary[Sequence, LoadedAdapter] = WeakKeyDictionary()

    def admit(self, task: Task) -> Sequence:
        if task.images:
            assert self.admit_images  # the supervisor refuses images for other models
            sequence = self.admit_images(task)
        elif any(rope.stretches(len(task.prompt)) for rope in self._model.ropes):
            sequence = Sequence(task, StretchedRope(self._model, len(task.prompt)))
        else:
            sequence = Sequence(task)
        if task.adapter:
            try:
                self._held[sequence] = self._adapters.load(task.adapter)
            except ModelError as error:
                raise RowFailed("invalid_model", str(error)) from None
        return sequence

    def forward(self, chunks: list[Chunk], eager: bool, tokens: Tensor | None = None) -> Tensor:
        placed = list(zip(chunks, accumulate(chunk.tokens for chunk in chunks), strict=True))
        if self.graphs and not eager and self.graphs.covers(chunks) and all(map(_is_plain, chunks)):
            hidden = self.graphs.run(chunks, tokens)
        else:
            hidden = self._step(placed, tokens)
        return take_rows(hidden, [row for chunk, end in placed for row in range(end - chunk.wanted, end)])

    def plain_step(self, inputs: Inputs) -> Tensor:
        """With no patch and no adapter, so that a graph can hold it."""
        return self.layers(LayerInputs(self._model.embed(inputs.tokens, inputs.positions), inputs.batch, []))

    def layers(self, inputs: LayerInputs) -> Tensor:
        """All that the ranks after the first do."""
        self.ranks.lead(inputs)
        self._adapters.select(inputs.adapted)
        (x, rotations, extras), batches = inputs.embedded, [inputs.batch] * len(self._caches)
        return self._model.forward(x, ForwardContext(rotations, extras, self._caches, batches))

    def _step(self, placed: list[tuple[Chunk, int]], tokens: Tensor | None) -> Tensor:
        packed, shape = pack([chunk for chunk, _ in placed], self._layout)
        inputs = unpack(upload(packed, self._device), shape, on_host=packed)
        if tokens is not None:
            inputs.tokens.copy_(tokens)
        embedded = self._model.embed(inputs.tokens, inputs.positions)
        adapter_rows: dict[Adapter, list[int]] = defaultdict(list)
        for chunk, end in placed:
            sequence, first = chunk.sequence, end - chunk.tokens
            if sequence.patch and (count := _prompt_rows(chunk)):
                sequence.patch.apply(chunk.start, embedded, slice(first, first + count))
            if sequence.task.adapter:
                adapter_rows[sequence.task.adapter] += range(first, end)
        return self.layers(LayerInputs(embedded, inputs.batch, list(adapter_rows.items())))


def _prompt_rows(chunk: Chunk) -> int:
    return max(0, min(chunk.tokens, len(chunk.sequence.task.prompt) - chunk.start))


def _is_plain(chunk: Chunk) -> bool:
    return not (chunk.sequence.task.adapter or (chunk.sequence.patch and _prompt_rows(chunk)))
