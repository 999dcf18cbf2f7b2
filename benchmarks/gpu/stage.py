"""The GPU, and how work on it is checked, timed and profiled."""

from __future__ import annotations

import gc
import os
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property, partial

import torch
from torch import Tensor

from benchmarks.gpu.parts import Options
from benchmarks.gpu.results import OURS, Row, Target
from nbinfer.tools.bench import interleaved
from nbinfer_kernels import cuda
from nbinfer_kernels.cuda.device import device_properties
from nbinfer_kernels.trials import KernelHarness, relative_error

Calls = Sequence[Callable[[], object]]
"""The same work on several copies of its data, so that none of them is still in the L2 cache at its next turn."""

DTYPE = torch.float16
TOLERANCE = 1e-2
_TIMED_SECONDS = 0.02
_PROFILED_KERNELS = 8


class Stage:
    def __init__(self, options: Options) -> None:
        self.tiny, self.rounds, self.folder = options
        self.on_gpu = torch.cuda.is_available()
        if not (self.on_gpu or self.tiny):
            raise SystemExit("torch finds no CUDA device. With --tiny, the benchmark tries itself out on the CPU.")
        os.environ["TRITON_INTERPRET"] = "0" if self.on_gpu else "1"
        self.device = torch.device("cuda:0" if self.on_gpu else "cpu")
        self.gpu = device_properties(self.device)
        self.kernels = cuda.kernel_set(dtype=DTYPE, device=self.device, deterministic=True)
        self.harness = KernelHarness(self.kernels, self.device)

    @cached_property
    def bandwidth(self) -> float:
        """Bytes a second: the better of reading and of copying."""
        source = torch.ones(1 << (16 if self.tiny else 28), device=self.device)
        reading, copying = (self.timer([work]) for work in (source.sum, source.clone))
        return max(source.nbytes * 1e6 * max(1 / reading(), 2 / copying()) for _ in range(self.rounds))

    def copies(self, size: int) -> range:
        """Of data of so many bytes, for `Calls`."""
        if self.tiny:
            return range(1)
        return range(min(4 * torch.cuda.get_device_properties(self.device).L2_cache_size // size + 1, 512))

    def timer(self, calls: Calls) -> Callable[[], float]:
        """Gives the microseconds of one call. Calls are replayed from a graph, as the engine's decode steps are."""

        def work() -> None:
            for call in calls:
                call()

        if not self.on_gpu:
            return lambda: self._seconds(work, 1) / len(calls) * 1e6
        work()  # compiles
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            work()
        graph.replay()
        repeats = int(_TIMED_SECONDS / self._seconds(graph.replay, 1)) + 1
        return lambda: self._seconds(graph.replay, repeats) / len(calls) * 1e6  # which also keeps their data alive

    def compare(self, work: str, ours: Calls, peers: Mapping[str, Callable[[], Calls]]) -> Row:
        """A peer that cannot run here is left out, with a note."""
        row, timers = Row(work, "us"), {OURS: self.timer(ours)}
        for name, prepare in peers.items():
            try:
                timers[name] = self.timer(prepare())
            except RuntimeError as error:
                row.notes.append(left_out(name, error))
        row.figures = interleaved(timers, self.rounds)
        try:
            row.profile = self._profile(ours)
        except RuntimeError as error:
            row.notes.append(left_out("the profile", error))
        return row

    def share_of_bandwidth(self, row: Row, size: float, seconds: float | None = None) -> float:
        speed = size / (seconds or row.figures[OURS].median / 1e6)
        row.notes.append(f"{OURS} reads {speed / 1e9:.0f} GB/s, {speed / self.bandwidth:.0%} of the bandwidth")
        return speed / self.bandwidth

    def aim(self, row: Row, what: str, value: float | None, least: float) -> None:
        row.targets.append(Target(what, None if self.tiny else value, least))

    def clear(self) -> None:
        gc.collect()
        torch.cuda.empty_cache()

    def _seconds(self, work: Callable[[], object], repeats: int) -> float:
        wait: Callable[[], None] = partial(torch.cuda.synchronize, self.device) if self.on_gpu else lambda: None
        wait()
        start = time.perf_counter()
        for _ in range(repeats):
            work()
        wait()
        return (time.perf_counter() - start) / repeats

    def _profile(self, calls: Calls) -> dict[str, float]:
        kinds, calls = torch.profiler.ProfilerActivity, calls[:16]
        with torch.profiler.profile(activities=[kinds.CUDA if self.on_gpu else kinds.CPU]) as profiler:
            self._seconds(lambda: [call() for call in calls], 1)
        times = {
            event.key: (event.self_device_time_total if self.on_gpu else event.self_cpu_time_total) / len(calls)
            for event in profiler.key_averages()
        }
        longest = sorted(times, key=times.__getitem__, reverse=True)[:_PROFILED_KERNELS]
        return {name: times[name] for name in longest if times[name]}


def check(row: Row, actual: Tensor, expected: Tensor, tolerance: float = TOLERANCE) -> None:
    error = relative_error(actual, expected)
    row.notes.append(f"relative error {error:.1e}")
    if error > tolerance:
        row.failure = f"The result is wrong: {tolerance:g} is allowed."


def left_out(name: str, error: Exception) -> str:
    return f"{name} is left out: {type(error).__name__}: {str(error).strip().partition(chr(10))[0][:160]}"


def describe(stage: Stage) -> Iterator[Row]:
    import triton  # only once the stage has chosen between the interpreter and the GPU

    name = torch.cuda.get_device_name(stage.device) if stage.on_gpu else "No GPU"
    notes = [
        f"{stage.kernels.name}, {stage.gpu.multiprocessors} multiprocessors",
        f"torch {torch.__version__}, Triton {triton.__version__}",
        f"measured bandwidth {stage.bandwidth / 1e9:.0f} GB/s",
        f"figures are the median (least to most) of {stage.rounds} interleaved rounds",
    ]
    yield Row(name, notes=notes + ["These tiny shapes only try the benchmark: no figure means anything."] * stage.tiny)
