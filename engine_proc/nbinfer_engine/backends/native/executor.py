"""The native backend: a step's chunks through our own decoder."""

from __future__ import annotations

from collections.abc import Callable
from itertools import accumulate
from typing import NamedTuple
from weakref import WeakKeyDictionary

from torch import Tensor

from nbinfer.errors import ModelError
from nbinfer.protocol.messages import Adapter, Task
from nbinfer_engine.backends.native.graphs import DecodeGraphs
from nbinfer_engine.backends.native.inputs import Inputs, Shape, pack, unpack
from nbinfer_engine.diagnostics.failures import RowFailed
from nbinfer_engine.distributed.group import LayerInputs, StepMessage, TensorParallelGroup
from nbinfer_engine.loading.memory import Cache
from nbinfer_engine.models.adapters import AdaptedRows, Adapters, LoadedAdapter
from nbinfer_engine.models.interface import Embedded, ForwardContext, Head, Model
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
    def __init__(self, model: Model, cache: Cache, adapters: Adapters, ranks: TensorParallelGroup) -> None:
        self.ranks, self.cache = ranks, cache
        self.graphs: DecodeGraphs | None = None
        self.admit_images: Callable[[Task], Sequence] | None = None
        self._model, self._adapters, self._device = model, adapters, cache.layers[0].device
        self._held: WeakKeyDictionary[Sequence, LoadedAdapter] = WeakKeyDictionary()

    def admit(self, task: Task) -> Sequence:
        if task.images:
            assert self.admit_images  # the supervisor refuses images for other models
            sequence = self.admit_images(task)
        elif any(rope.stretches(len(task.prompt)) for rope in self._model.ropes):
            sequence = Sequence(task, StretchedRope(self._model, len(task.prompt)))
        else:
            sequence = Sequence(task)
        sequence.rope_switch = self._model.rope_switch
        if task.adapter:
            try:
                self._held[sequence] = self._adapters.load(task.adapter)
            except ModelError as error:
                raise RowFailed("invalid_model", str(error)) from None
        return sequence

    def forward(self, chunks: list[Chunk], eager: bool, tokens: Tensor | None = None) -> Tensor:
        placed = list(zip(chunks, accumulate(chunk.tokens for chunk in chunks), strict=True))
        rows, adapted = placed[-1][1], _adapted_rows(placed)
        if self.graphs and not eager and self.graphs.covers(chunks) and not any(map(_is_patched, chunks)):
            hidden = self.graphs.run(chunks, tokens, self._adapters.select_for_recording(adapted, rows))
        else:
            self._adapters.select(adapted, rows)
            hidden = self._step(placed, tokens, adapted)
        return take_rows(hidden, [row for chunk, end in placed for row in range(end - chunk.wanted, end)])

    def head_for(self, sequence: Sequence) -> Head:
        adapter = self._held.get(sequence)
        return adapter.ends if adapter and adapter.ends else self._model

    def recordable_step(self, inputs: Inputs) -> Tensor:
        """With no patch, so that a graph can hold it."""
        return self._layers(self._embed(inputs), inputs)

    def follow(self, step: StepMessage) -> Tensor:
        """All that the ranks after the first do."""
        embedded, packed, shape, adapted = self.ranks.follow(step)
        self._adapters.select(adapted, len(embedded.x))
        return self._layers(embedded, unpack(upload(packed, self._device), Shape(*shape), on_host=packed))

    def _embed(self, inputs: Inputs) -> Embedded:
        embedded = self._model.embed(inputs.tokens, inputs.positions)
        return embedded._replace(x=self._adapters.embed(embedded.x, inputs.tokens))

    def _layers(self, embedded: Embedded, inputs: Inputs) -> Tensor:
        (x, rotations, extras), cache = embedded, self.cache
        batches = [inputs.batches[group] for group in cache.groups]
        image_batches = [inputs.image_batches[group] for group in cache.groups if inputs.image_batches]
        context = ForwardContext(rotations, extras, cache.layers, batches, image_batches, cache.states, inputs.segments)
        return self._model.forward(x, context)

    def _step(self, placed: list[tuple[Chunk, int]], tokens: Tensor | None, adapted: AdaptedRows) -> Tensor:
        packed, shape = pack([chunk for chunk, _ in placed], self.cache.layout)
        inputs = unpack(upload(packed, self._device), shape, on_host=packed)
        if tokens is not None:
            inputs.tokens.copy_(tokens)
        embedded = self._embed(inputs)
        for chunk, end in placed:
            if (patch := chunk.sequence.patch) and (count := _prompt_rows(chunk)):
                patch.apply(chunk.start, embedded, slice(end - chunk.tokens, end - chunk.tokens + count))
        self.ranks.lead(LayerInputs(embedded, packed, shape, adapted))
        return self._layers(embedded, inputs)


def _adapted_rows(placed: list[tuple[Chunk, int]]) -> AdaptedRows:
    """One adapter may have been loaded from two folders."""
    found: dict[str, tuple[Adapter, list[int]]] = {}
    for chunk, end in placed:
        if adapter := chunk.sequence.task.adapter:
            found.setdefault(adapter.digest, (adapter, []))[1].extend(range(end - chunk.tokens, end))
    return list(found.values())


def _prompt_rows(chunk: Chunk) -> int:
    return max(0, min(chunk.tokens, len(chunk.sequence.task.prompt) - chunk.start))


def _is_patched(chunk: Chunk) -> bool:
    return bool(chunk.sequence.patch and _prompt_rows(chunk))
