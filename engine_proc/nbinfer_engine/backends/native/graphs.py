"""Decode steps that are recorded once and then replayed: as CUDA graphs, or on the CPU as tapes."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable

import torch
from torch import Tensor

from nbinfer_engine.backends.native.inputs import Inputs, Shape, pack, unpack
from nbinfer_engine.diagnostics.injector import Injector
from nbinfer_engine.scheduling.scheduler import Chunk
from nbinfer_kernels.cpu.recorded_step import RecordedStep
from nbinfer_kernels.paging import PAGE, CacheLayout
from nbinfer_kernels.transfers import upload
from nbinfer_kernels.trials import relative_error

Step = Callable[[], Tensor]
Recorder = Callable[[Step], Step]

_LARGEST_BATCH = 256  # beyond this, launches are a small part of a step
LARGEST_TAPE = 16  # the same for the CPU, where padding is not free either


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


def tape_recorder(injector: Injector) -> Recorder:
    """Recording costs a whole step, so it waits for the first real one."""

    def record(step: Step) -> Step:
        tape: RecordedStep | None = None

        def replay() -> Tensor:
            nonlocal tape
            if injector.faults:  # they strike from the monitor's code, which a tape leaves out
                return step()
            if tape is None:
                tape = RecordedStep(step)
                return tape.result
            # A step can be run twice, and then reports its failure in the usual way.
            return tape.result if tape.replayable and tape.replay() else step()

        return replay

    return record


class DecodeGraphs:
    """A graph for each of a few batch sizes, all reading one buffer. A step is padded to the next size.

    Unless `padded`, every size has its own. With a `tolerance`, each is compared with the eager step at its first use,
    and after one that differs, none is used.
    """

    def __init__(
        self,
        forward: Callable[[Inputs], Tensor],
        layout: CacheLayout,
        max_sequences: int,
        max_length: int,
        device: torch.device,
        record: Recorder,
        padded: bool = True,
        tolerance: float | None = None,
        notify: Callable[[str], None] = lambda text: None,
    ) -> None:
        largest = min(max_sequences, _LARGEST_BATCH)
        self._layout = layout
        sizes = (1, 2, 3, 4, 8, *range(16, largest, 16), largest) if padded else range(1, largest + 1)
        self._sizes = sorted({size for size in sizes if size <= largest})
        entries = largest * (-(-max_length // PAGE) + PAGE // layout.raw_tokens)
        # All zeros is a step of nothing but padding, so recording leaves the cache alone.
        self._buffer = torch.zeros(Shape(*[largest] * 3).offsets()[-1] + entries, dtype=torch.int32, device=device)

        def step(size: int) -> Step:
            inputs = unpack(self._buffer, Shape(size, size, size))
            return lambda: forward(inputs)

        # The largest first, so that the others fit in its memory.
        steps = {size: step(size) for size in reversed(self._sizes)}
        self._replays = {size: record(eager) for size, eager in steps.items()}
        self._unverified, self._tolerance, self._notify = {} if tolerance is None else steps, tolerance, notify

    def covers(self, chunks: list[Chunk]) -> bool:
        fits = bool(self._sizes) and sum(chunk.tokens for chunk in chunks) <= self._sizes[-1]
        return fits and all(chunk.decodes for chunk in chunks)

    def run(self, chunks: list[Chunk], tokens: Tensor | None = None) -> Tensor:
        """The result is valid until the next run."""
        rows = sum(chunk.tokens for chunk in chunks)
        size = self._sizes[bisect_left(self._sizes, rows)]
        packed, _ = pack(chunks, self._layout, padded_rows=size)
        self._buffer[: len(packed)].copy_(upload(packed, self._buffer.device))
        if tokens is not None:
            self._buffer[:rows].copy_(tokens)
        result = self._replays[size]()[:rows]
        if not (eager := self._unverified.pop(size, None)):
            return result
        # The graph runs first, so that the eager step's cache writes cannot stand in for any that it lacks.
        expected = eager()[:rows]
        if relative_error(result.nan_to_num(), expected.nan_to_num()) > (self._tolerance or 0):
            self._sizes = []
            self._notify(without_graphs_notice(f"The one for {size} rows gave another result than the eager step."))
        return expected


def without_graphs_notice(cause: str) -> str:
    return f"Steps run without CUDA graphs, which slows small batches. {cause}"
