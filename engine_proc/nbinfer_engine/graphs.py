"""Decode steps that are recorded once and then replayed: as CUDA graphs, or on the CPU as tapes."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable

import torch
from torch import Tensor

from nbinfer_engine.injector import Injector
from nbinfer_engine.inputs import Inputs, Shape, pack, unpack
from nbinfer_engine.scheduler import Chunk
from nbinfer_kernels.cpu.tape import Tape
from nbinfer_kernels.paging import PAGE, CacheLayout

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
        tape: Tape | None = None

        def replay() -> Tensor:
            nonlocal tape
            if injector.faults:  # they strike from the monitor's code, which a tape leaves out
                return step()
            if tape is None:
                tape = Tape(step)
                return tape.result
            # A step can be run twice, and then reports its failure in the usual way.
            return tape.result if tape.replayable and tape.replay() else step()

        return replay

    return record


class DecodeGraphs:
    """A graph for each of a few batch sizes, all reading one buffer. A step is padded to the next size.

    Unless `padded`, every size has its own.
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
        self._replays = {size: record(step(size)) for size in reversed(self._sizes)}

    def covers(self, chunks: list[Chunk]) -> bool:
        return sum(chunk.tokens for chunk in chunks) <= self._sizes[-1] and all(chunk.decodes for chunk in chunks)

    def run(self, chunks: list[Chunk]) -> Tensor:
        """The result is valid until the next run."""
        rows = sum(chunk.tokens for chunk in chunks)
        size = self._sizes[bisect_left(self._sizes, rows)]
        packed, _ = pack(chunks, self._layout, padded_rows=size)
        self._buffer[: len(packed)].copy_(packed)
        return self._replays[size]()[:rows]
