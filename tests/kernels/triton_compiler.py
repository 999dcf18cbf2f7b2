"""Compiles the Triton kernels for a card that is not there, and prints one JSON line for each compiled variant.

    python -m tests.kernels.triton_compiler 89

The real launchers run on tensors without storage, and Triton's own launch path compiles what they ask for, so the
signatures, constants and specializations are those of a real run. It needs a process without `TRITON_INTERPRET`.
"""

from __future__ import annotations

import json
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

import torch
import triton
from torch import Tensor
from triton.backends.compiler import GPUTarget

from nbinfer_kernels.cuda import WARM_UP_ROWS, kernel_set_for
from nbinfer_kernels.cuda.card import Card
from nbinfer_kernels.interface import KernelSet
from nbinfer_kernels.paging import Batch, CacheLayout
from nbinfer_kernels.weights import FloatWeight, QuantWeight

OTHER_ROWS = (2, 3, 8, 16, 31, 48, 64, 65, 128, 300, 4096, 70_000)


@dataclass(frozen=True)
class Variant:
    workload: str
    kernel: str
    shared_bytes: int
    registers: int
    spilled_bytes: int
    tensor_cores: bool
    tf32: bool
    wide_loads: bool
    after_warm_up: bool


class AbsentDriver:
    def __init__(self, capability: int) -> None:
        self._target = GPUTarget("cuda", capability, 32)

    def get_current_target(self) -> GPUTarget:
        return self._target

    def get_current_device(self) -> int:
        return 0

    def get_current_stream(self, device: int) -> int:
        return 0


def empty(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
    return torch.empty(shape, dtype=dtype, device="meta")


def quant_linear(kernels: KernelSet, bits: int, group_size: int, *, rows: int) -> None:
    outputs, inputs = 14336, 4096  # split for some numbers of rows, and not for others
    groups = empty(outputs, inputs // group_size, dtype=torch.float16)
    weight = QuantWeight(empty(outputs, inputs, dtype=torch.uint8), groups, groups, bits, group_size)
    kernels.linear(weight)(empty(rows, inputs, dtype=kernels.dtype))


def float_linear(kernels: KernelSet, stored: torch.dtype, *, rows: int) -> None:
    kernels.linear(FloatWeight(empty(151936, 896, dtype=stored)))(empty(rows, 896, dtype=kernels.dtype))


def rowwise(kernels: KernelSet, *, rows: int) -> None:
    kernels.add_norm(empty(rows, 8192, dtype=kernels.dtype), empty(rows, 8192), empty(8192), 1e-6)
    kernels.silu_mul(empty(rows, 2 * 14336, dtype=kernels.dtype))
    layout = CacheLayout(32, 8, 128, kernels.dtype)
    for norm in (None, empty(40, 128)):
        kernels.rope(empty(rows, layout.qkv_width, dtype=kernels.dtype), empty(rows, 128), layout, norm, 1e-6)


def attention(kernels: KernelSet, heads: int, kv_heads: int, head_size: int, bits: int, *, rows: int) -> None:
    layout = CacheLayout(heads, kv_heads, head_size, kernels.dtype, bits)
    cache = empty(1 << 20, kv_heads, layout.block_bytes, dtype=torch.uint8)
    batch = Batch(empty(rows, 6, dtype=torch.int32), empty(rows, dtype=torch.int32), decodes=rows // 2)
    qkv = empty(rows, layout.qkv_width, dtype=kernels.dtype)
    kernels.cache_write(qkv, cache, layout, batch)
    kernels.attention(qkv, cache, layout, batch, rows - 1)


def workloads(card: Card) -> Iterator[tuple[str, Callable[..., None]]]:
    """Each card takes the common case, and a share of the rest: all of it on every card would take too long."""
    half, brain, exact = torch.float16, torch.bfloat16, torch.float32
    common = [(half, False, quant_linear, 4, 128), (half, False, attention, 14, 2, 64, 4)]
    shares: dict[int, list[tuple[Any, ...]]] = {
        75: [
            (half, False, rowwise),
            (half, False, attention, 32, 8, 128, 0),
            (half, True, quant_linear, 8, 32),
            (exact, False, float_linear, brain),
            (exact, True, attention, 8, 4, 256, 8),
        ],
        80: [
            (brain, False, attention, 32, 8, 128, 8),
            (brain, True, float_linear, brain),
            (exact, True, quant_linear, 4, 32),
            (half, True, attention, 6, 2, 80, 4),
        ],
        89: [
            (brain, False, rowwise),
            (brain, False, quant_linear, 4, 32),
            (half, False, attention, 32, 8, 128, 0),
            (brain, False, attention, 16, 2, 256, 0),
        ],
        90: [
            (brain, False, attention, 32, 8, 128, 4),
            (brain, True, quant_linear, 8, 128),
            (half, True, float_linear, half),
        ],
    }
    for dtype, deterministic, run, *arguments in common + shares[card.capability]:
        words = [run.__name__, *arguments, dtype, "deterministic" if deterministic else "fast"]
        name = " ".join(map(str, words)).replace("torch.", "")
        yield name, partial(run, kernel_set_for(card, dtype, deterministic), *arguments)


def inspect(workload: str, compiled: Any, after_warm_up: bool) -> Variant:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(compiled.asm["cubin"])
        file.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    resources = dict(re.findall(r"(\w+):(\d+)", usage))
    ptx = compiled.asm["ptx"]
    return Variant(
        workload,
        compiled.name,
        shared_bytes=compiled.metadata.shared,
        registers=int(resources["REG"]),
        spilled_bytes=int(resources["STACK"]),
        tensor_cores="mma." in ptx or "wgmma" in ptx,
        tf32=".tf32" in ptx,
        wide_loads=bool(re.search(r"ld\.global\S*\.v4\.b32|cp\.async\.cg", ptx)),
        after_warm_up=after_warm_up,
    )


def compile_instead_of_launching(capability: int) -> dict[str, Any]:
    """Returns a dictionary that gathers the compiled kernels from now on."""
    compiled: dict[str, Any] = {}
    launch = triton.JITFunction.run

    def compile_only(kernel: Any, *arguments: Any, grid: tuple[int, ...], warmup: bool, **options: Any) -> None:
        assert grid[0] < 2**31 and all(size < 2**16 for size in grid[1:]), f"CUDA cannot launch a grid of {grid}"
        variant = launch(kernel, *arguments, grid=grid, warmup=True, **options)
        compiled[variant.hash] = variant

    triton.runtime.driver.set_active(AbsentDriver(capability))
    triton.JITFunction.run = compile_only
    return compiled


def main(capability: int) -> None:
    compiled = compile_instead_of_launching(capability)
    for name, run in workloads(Card(capability, multiprocessors=128)):
        compiled.clear()
        for rows in WARM_UP_ROWS:
            run(rows=rows)
        warm = set(compiled)
        for rows in OTHER_ROWS:
            run(rows=rows)
        for key, variant in compiled.items():
            print(json.dumps(asdict(inspect(name, variant, key not in warm))), flush=True)


if __name__ == "__main__":
    main(int(sys.argv[1]))
