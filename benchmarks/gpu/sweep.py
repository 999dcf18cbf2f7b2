"""Looks for better kernel configurations on this GPU, changing one field of the shipped one at a time."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor
from triton.errors import TritonError

from benchmarks.checkpoint import GROUP_SIZE, SHAPES
from benchmarks.gpu.attention import TOLERANCES, DecodeCase, cases
from benchmarks.gpu.matmul import packed_bytes, shapes
from benchmarks.gpu.results import Row
from benchmarks.gpu.stage import DTYPE, TOLERANCE, Stage, left_out
from nbinfer.tools.bench import interleaved
from nbinfer_kernels.cuda import tiles
from nbinfer_kernels.cuda.attention import choose_tile
from nbinfer_kernels.cuda.linear import TritonLinear
from nbinfer_kernels.trials import relative_error

Cases = list[tuple[Sequence[Callable[[], Tensor]], Tensor]]
"""Calls that should each give the tensor. A configuration is judged by the sum of their times."""

_WORTH_KEEPING = 1.02
_MATMUL_FIELDS = {"warps": (2, 4, 8), "lanes": (64, 128), "stages": (2, 3, 4, 6), "splits": (4, 16), "fill": (2, 4, 8)}
_ATTENTION_FIELDS = {"warps": (1, 2, 4, 8), "stages": (1, 3, 5, 7), "fill": (0, 1, 3, 8)}


def matmul(stage: Stage, shape: str) -> Iterator[Row]:
    """A tile of None stands for cuBLAS on dequantized weights."""
    sizes = list(shapes(SHAPES[shape]).values())[: 1 if stage.tiny else None]
    weights = [stage.harness.quant_weight(*size, 4, GROUP_SIZE) for size in sizes]
    linears = [
        [TritonLinear(weight, stage.gpu, DTYPE, False) for _ in stage.copies(packed_bytes(*weight.shape))]
        for weight in weights
    ]
    tensor_cores = stage.gpu.has_tensor_cores_for(DTYPE)
    table = tiles.tile_table(tensor_cores, deterministic=False)
    largest = tiles.LARGE_TENSOR_CORES if tensor_cores else tiles.LARGE_PLAIN_CORES

    def prepare(inputs: list[Tensor], expected: list[Tensor], tile: tiles.Tile | None) -> Cases:
        calls = [[partial(one.multiply, x, tile) for one in some] for x, some in zip(inputs, linears, strict=True)]
        return list(zip(calls, expected, strict=True))

    for count in (1,) if stage.tiny else (1, 8, 16, 32, 64, 256, 2048):
        inputs = [stage.harness.activations(count, weight.shape[1]) for weight in weights]
        expected = [x.float() @ weight.dequantize().T for x, weight in zip(inputs, weights, strict=True)]
        others = [tile for tile in (*table.values(), largest) if count / 16 <= tile.rows <= 8 * count]
        search = TileSearch(stage, partial(prepare, inputs, expected), tiles.choose(table, count), TOLERANCE)
        for tile in (*others, None):
            search.consider(tile)
        yield search.finish(f"int4 matmul, {shape}, {count} rows (cuda/tiles.py)", _MATMUL_FIELDS)


def attention(stage: Stage, shape: str) -> Iterator[Row]:
    def prepare(contexts: list[DecodeCase], tile: Any) -> Cases:
        attend = partial(stage.kernels.attention, decode_tile=tile)  # type: ignore[call-arg]
        return [(context.ours(attend, stage.copies(context.size)), context.expected()) for context in contexts]

    for bits in (4,) if stage.tiny else TOLERANCES:
        contexts = [DecodeCase(stage, SHAPES[shape], bits, *case) for case in cases(stage)]
        shipped = choose_tile(contexts[0].layout, stage.gpu.has_tensor_cores_for(DTYPE), rows=1)
        search = TileSearch(stage, partial(prepare, contexts), shipped, TOLERANCES[bits])
        yield search.finish(f"decode attention, {shape}, {bits or 16} bits (cuda/attention.py)", _ATTENTION_FIELDS)
        del search, contexts


class TileSearch:
    def __init__(self, stage: Stage, prepare: Callable[[Any], Cases], shipped: Any, tolerance: float) -> None:
        self._stage, self._prepare, self._tolerance = stage, prepare, tolerance
        self._shipped, self._best, self._tried, self._row = shipped, shipped, {shipped}, Row("", "us")
        self._best_time = self._timer(shipped)()

    def consider(self, configuration: Any) -> None:
        if configuration in self._tried:
            return
        self._tried.add(configuration)
        try:
            time = self._timer(configuration)()
        except (TritonError, ValueError) as error:  # too much shared memory, say
            self._row.notes.append(left_out(str(configuration), error))
            return
        if time * _WORTH_KEEPING < self._best_time:
            self._best, self._best_time = configuration, time

    def finish(self, work: str, fields: Mapping[str, tuple[int, ...]]) -> Row:
        changes = [{name: value} for name, values in fields.items() for value in values]
        for change in changes[: 0 if self._best is None else 2 if self._stage.tiny else None]:
            self.consider(replace(self._best, **change))
        timers = {"shipped": self._timer(self._shipped), "best": self._timer(self._best)}
        row = replace(self._row, work=work, figures=interleaved(timers, self._stage.rounds))
        row.notes.append(f"shipped: {self._shipped}")
        row.notes.append(f"best of {len(self._tried)}: {self._best}, {row.ratio('shipped', 'best'):.2f} times as fast")
        return row

    def _timer(self, configuration: Any) -> Callable[[], float]:
        timers = []
        for calls, expected in self._prepare(configuration):
            if (error := relative_error(calls[0](), expected)) > self._tolerance:
                raise ValueError(f"its result is wrong, by {error:.2g}")
            timers.append(self._stage.timer(calls))
        return lambda: sum(timer() for timer in timers)
