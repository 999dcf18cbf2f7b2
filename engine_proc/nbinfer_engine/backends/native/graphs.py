"""Decode steps that are recorded once and then replayed: as CUDA graphs, or on the CPU as a `RecordedStep`."""

from __future__ import annotations

from bisect import bisect_left
from collections import Counter, OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from nbinfer_engine.backends.native.inputs import Inputs, Shape, pack, unpack
from nbinfer_engine.diagnostics.injector import Injector
from nbinfer_engine.loading.memory import Cache
from nbinfer_engine.models.adapters import MOST_RECORDED_ROWS, RecordedAdapters
from nbinfer_engine.scheduling.scheduler import Chunk
from nbinfer_kernels.cpu.recorded_step import RecordedStep
from nbinfer_kernels.paging import PAGE
from nbinfer_kernels.transfers import upload
from nbinfer_kernels.trials import relative_error

Step = Callable[[], Tensor]
Recorder = Callable[[Step], Step]

LARGEST_CPU_BATCH = 16  # beyond this, calls are a small part of a step, and on a CPU padding is not free
_MOST_ADAPTED = 48  # graphs with adapters


def cuda_recorder() -> Recorder:
    pool = torch.cuda.graph_pool_handle()

    def record(step: Step) -> Step:
        step()  # compiling and cuBLAS's set-up cannot be captured
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, pool=pool):
            result = step()

        def replay() -> Tensor:
            graph.replay()
            return result

        return replay

    return record


def record_on_cpu(step: Step, has_states: bool = False) -> Step:
    """Recording costs a whole step, so it waits for the first real one."""
    recorded: RecordedStep | None = None

    def replay() -> Tensor:
        nonlocal recorded
        if recorded is None:
            recorded = RecordedStep(step)
            return recorded.result
        if recorded.replayable and recorded.replay():
            return recorded.result
        result = step()  # a replay that has failed runs again, so as to report its failure in the usual way
        if recorded.replayable and has_states:
            raise RuntimeError("A kernel failed in a recorded step, which left the recurrent states half updated.")
        return result

    return replay


@dataclass
class _Graph:
    replay: Step
    launches: Counter[str]  # of each kernel in a step
    is_unverified: bool


class DecodeGraphs:
    """A graph for each of a few batch sizes, all reading one buffer. A step is padded to the next size.

    Unless `padded`, every size has its own. With a `tolerance`, each is compared with the eager step at its first use,
    and after one that differs, none is used. Graphs with adapters are recorded when they are first needed.
    """

    def __init__(
        self,
        forward: Callable[[Inputs], Tensor],
        cache: Cache,
        max_sequences: int,
        max_length: int,
        device: torch.device,
        record: Recorder,
        injector: Injector,
        padded: bool = True,
        tolerance: float | None = None,
        notify: Callable[[str], None] = lambda text: None,
    ) -> None:
        largest = min(max_sequences, MOST_RECORDED_ROWS)
        self._cache, groups = cache, len(set(cache.groups))
        sizes = (1, 2, 3, 4, 8, *range(16, largest, 16), largest) if padded else range(1, largest + 1)
        self._sizes = sorted({size for size in sizes if size <= largest})
        entries = groups * largest * (-(-max_length // PAGE) + PAGE // cache.layout.raw_tokens)
        shapes = {size: Shape.padded(size, groups, bool(cache.states)) for size in self._sizes}
        # All zeros is a step of nothing but padding, so recording leaves the cache alone.
        self._buffer = torch.zeros(shapes[largest].offsets()[-1] + entries, dtype=torch.int32, device=device)
        self._forward, self._injector, self._tolerance, self._notify = forward, injector, tolerance, notify
        self._inputs = {size: unpack(self._buffer, shape) for size, shape in shapes.items()}
        self._record = record
        # The largest first, so that the others fit in its memory.
        self._plain = {size: self._new_graph(size) for size in reversed(self._sizes)}
        self._adapted: OrderedDict[tuple[int, RecordedAdapters], _Graph] = OrderedDict()

    def covers(self, chunks: list[Chunk]) -> bool:
        fits = bool(self._sizes) and sum(chunk.tokens for chunk in chunks) <= self._sizes[-1]
        return fits and all(chunk.decodes for chunk in chunks)

    def run(self, chunks: list[Chunk], tokens: Tensor | None = None, adapters: RecordedAdapters = ()) -> Tensor:
        """The result is valid until the next run. `adapters` stands for what the step does beside the plain model."""
        rows = sum(chunk.tokens for chunk in chunks)
        size = self._sizes[bisect_left(self._sizes, rows)]
        graph = self._adapted_graph(size, adapters) if adapters else self._plain[size]
        packed, _ = pack(chunks, self._cache.layout, padded_rows=size)
        self._buffer[: len(packed)].copy_(upload(packed, self._buffer.device))
        if tokens is not None:
            self._buffer[:rows].copy_(tokens)
        rewind = self._save_states(chunks if graph.is_unverified or self._injector.faults else [])
        result = graph.replay()[:rows]
        if graph.is_unverified:
            rewind()
            graph.is_unverified, result = False, self._verify(size, graph, result)
        # A replay has no fault hooks, so the one step in which a kernel's fault is due runs again, eagerly.
        if self._injector.faults and not self._injector.pass_over(graph.launches):
            rewind()
            return self._forward(self._inputs[size])[:rows]
        return result

    def _new_graph(self, size: int) -> _Graph:
        launches: Counter[str] = Counter()
        replay = self._record(partial(self._step_without_faults, size, launches))
        return _Graph(replay, launches, is_unverified=self._tolerance is not None)

    def _adapted_graph(self, size: int, adapters: RecordedAdapters) -> _Graph:
        if (size, adapters) not in self._adapted:
            for key in [key for key in self._adapted if not all(loaded() for loaded in key[1])]:
                del self._adapted[key]  # one of its adapters has been unloaded
            if len(self._adapted) >= _MOST_ADAPTED:
                self._adapted.popitem(last=False)
            self._buffer.zero_()
            self._adapted[size, adapters] = self._new_graph(size)
        self._adapted.move_to_end((size, adapters))
        return self._adapted[size, adapters]

    def _save_states(self, chunks: list[Chunk]) -> Callable[[], None]:
        """Returns what restores them, for a step that may run twice. The device has no room for the copies."""
        tables = (chunk.sequence.table.state for chunk in chunks)
        slots = [table.source.blocks[0] for table in tables if table and table.source]
        saved = [(states[slot], states[slot].to("cpu", copy=True)) for slot in slots for states in self._cache.states]

        def rewind() -> None:
            for state, copy in saved:
                state.copy_(copy)

        return rewind

    def _step_without_faults(self, size: int, launches: Counter[str]) -> Tensor:
        with self._injector.only_counting() as counted:
            result = self._forward(self._inputs[size])
        launches |= counted
        return result

    def _verify(self, size: int, graph: _Graph, replayed: Tensor) -> Tensor:
        """The graph has run first, so that the eager step's cache writes cannot stand in for any that it lacks."""
        expected = self._step_without_faults(size, graph.launches)[: len(replayed)]
        if relative_error(replayed.nan_to_num(), expected.nan_to_num()) > (self._tolerance or 0):
            self._sizes = []
            self._notify(without_graphs_notice(f"The one for {size} rows gave another result than the eager step."))
        return expected


def without_graphs_notice(cause: str) -> str:
    return f"Steps run without CUDA graphs, which slows small batches. {cause}"
