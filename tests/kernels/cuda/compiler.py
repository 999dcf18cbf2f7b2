"""Compiles the Triton kernels for a GPU that is not there, and prints one JSON line for each compiled variant.

    python -m tests.kernels.cuda.compiler 89 [--all]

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
from dataclasses import asdict, dataclass, replace
from functools import partial
from itertools import chain
from typing import Any

import torch
import triton
from torch import Tensor
from triton.backends.compiler import GPUTarget

from nbinfer_kernels.cuda import WARM_UP_ROWS, kernel_set_for
from nbinfer_kernels.cuda.device import DeviceProperties
from nbinfer_kernels.interface import DeltaParams, KernelSet
from nbinfer_kernels.operations import ACTIVATIONS
from nbinfer_kernels.paging import AttentionParams, Batch, CacheLayout, DeltaShape
from nbinfer_kernels.weights import BlockWeight, CodebookWeight, FloatWeight, Fp8Weight, QuantWeight, Weight

OTHER_ROWS = (2, 3, 8, 16, 31, 48, 64, 65, 128, 300, 4096, 70_000)
Run = Callable[[int], object]  # with so many rows


@dataclass(frozen=True)
class Variant:
    workload: str
    kernel: str
    tile_rows: int | None
    shared_bytes: int
    registers: int
    spilled_bytes: int
    tensor_cores: bool
    asynchronous_products: bool
    operand_widths: list[int]
    tf32: bool
    wide_loads: bool
    early_loads: bool
    instructions_per_weight: float | None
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


def weight_of(kind: str, dtype: torch.dtype) -> Weight:
    outputs, inputs = 4096, 14336
    if kind == "float":
        return FloatWeight(empty(outputs, inputs, dtype=torch.bfloat16 if dtype == torch.float32 else dtype))
    if kind == "fp8":
        return Fp8Weight(empty(outputs, inputs, dtype=torch.float8_e4m3fn), empty(outputs, 1), inputs)
    if kind == "codebook":
        codes, books = empty(-(-outputs // 12), inputs, dtype=torch.int32), (empty(65536, 12), empty(4096, 12))
        return CodebookWeight(codes, *books, empty(inputs), empty(inputs), outputs)
    if kind.startswith("blocks"):
        planes, spans = empty(outputs, inputs // 32, int(kind[6]), dtype=torch.int32), empty(outputs, inputs // 256)
        group_size = int(kind[8:10])
        small = empty(outputs, inputs // group_size, dtype=torch.int8)
        if kind.endswith("levels"):
            return BlockWeight(planes, spans, 256, small, group_size, levels=empty(16))
        return BlockWeight(planes, spans, 256, small, group_size, small, spans)
    bits, group_size = map(int, kind.removeprefix("int").split("/"))
    groups = empty(outputs, inputs // group_size, dtype=torch.float16)
    return QuantWeight(empty(outputs, inputs, dtype=torch.uint8), groups, groups, bits, group_size)


def linear(kernels: KernelSet, kind: str) -> Run:
    weight = weight_of(kind, kernels.dtype)
    apply = kernels.linear(weight)
    return lambda rows: apply(empty(rows, weight.shape[1], dtype=kernels.dtype))


def grouped(kernels: KernelSet, kind: str) -> Run:
    weight = weight_of(kind, kernels.dtype)
    apply = kernels.grouped([weight] * 8, empty(8, weight.shape[1], dtype=torch.int32))
    return lambda rows: apply(empty(rows, 4096, dtype=kernels.dtype), empty(rows, 8, dtype=torch.int32))


def rowwise(kernels: KernelSet) -> Run:
    layout = CacheLayout(32, 8, 128, kernels.dtype)

    def run(rows: int) -> None:
        kernels.add_norm(empty(rows, 8192, dtype=kernels.dtype), empty(rows, 8192), empty(8192), 1e-6)
        kernels.add_norm(empty(rows, 1152), empty(rows, 1152), None, 1e-6, empty(1152), 0.5)
        for name in ACTIVATIONS:
            kernels.functions[name](empty(rows, 2 * 14336, dtype=kernels.dtype))
        kernels.rope(empty(rows, layout.qkv_width, dtype=kernels.dtype), empty(rows, 128), layout, empty(48, 128), 1e-6)

    return run


def recurrent(kernels: KernelSet) -> Run:
    shape, dtype = DeltaShape(16, 32, 128, 128), kernels.dtype
    width, params = shape.qkv_width, DeltaParams(*shape, empty(32), empty(32), empty(128), 1e-6)

    def run(rows: int) -> None:
        x, gates = empty(rows, width + shape.gates_width, dtype=dtype).split([width, shape.gates_width], dim=1)
        segments = empty(rows, 4, dtype=torch.int32)
        qkv = kernels.causal_conv(x, empty(4, width), empty(width), empty(1 << 16, 3 * width), segments, True)
        kernels.gated_delta_rule(qkv, gates, params, empty(1 << 16, shape.state_size), segments)

    return run


def attention(kernels: KernelSet, heads: int, kv_heads: int, head_size: int, bits: int, *extras: str) -> Run:
    layout = CacheLayout(heads, kv_heads, head_size, kernels.dtype, bits)
    cache = empty(1 << 20, kv_heads, layout.block_bytes, dtype=torch.uint8)

    def run(rows: int) -> None:
        batch = Batch(empty(rows, 6, dtype=torch.int32), empty(rows, dtype=torch.int32), decodes=rows - 1)
        qkv = empty(rows, layout.qkv_width, dtype=kernels.dtype)
        kernels.cache_write(qkv, cache, layout, batch)
        params = AttentionParams(rows - 1, softcap=50.0 if "capped" in extras else 0.0)
        batch = replace(batch, lookahead=empty(rows, dtype=torch.int32)) if rows in OTHER_ROWS else batch
        kernels.attention(qkv, cache, layout, batch, params, empty(heads) if "sinks" in extras else None)

    return run


def workloads(gpu: DeviceProperties, everything: bool) -> Iterator[tuple[str, Callable[[], Run]]]:
    """Each GPU takes a share, since everything on every GPU is too slow for a test."""
    half, brain, exact = torch.float16, torch.bfloat16, torch.float32
    shares: dict[int, list[tuple[Any, ...]]] = {
        75: [
            (half, "fast", rowwise),
            (half, "fast", recurrent),
            (half, "fast", linear, "int4/128"),
            (half, "deterministic", grouped, "fp8"),
            (half, "deterministic", grouped, "blocks4/32 levels"),
            (half, "deterministic", attention, 14, 2, 64, 4),
            (half, "deterministic", attention, 32, 8, 128, 0),
            (exact, "spare", attention, 8, 4, 256, 8),
            (half, "deterministic", attention, 8, 1, 512, 0),
        ],
        80: [
            (half, "fast", linear, "int4/128"),
            (brain, "spare", linear, "float"),
            (exact, "deterministic", linear, "int4/32"),
            (brain, "deterministic", attention, 32, 8, 128, 8),
        ],
        86: [
            (half, "deterministic", linear, "int4/32"),
            (brain, "deterministic", linear, "blocks6/16"),
            (half, "deterministic", attention, 32, 8, 128, 0),
        ],
        89: [
            (brain, "fast", grouped, "int4/64"),
            (half, "spare", attention, 6, 2, 80, 4),
            (brain, "deterministic", attention, 16, 2, 256, 0),
            (brain, "deterministic", attention, 8, 1, 512, 0, "capped", "sinks"),
        ],
        90: [
            (half, "fast", linear, "int4/128"),
            (brain, "deterministic", linear, "codebook"),
            (brain, "deterministic", attention, 32, 8, 128, 4),
        ],
        100: [(brain, "deterministic", linear, "int4/128"), (half, "deterministic", attention, 14, 2, 64, 0)],
        120: [
            (half, "deterministic", grouped, "float"),
            (brain, "spare", linear, "int8/128"),
            (brain, "spare", attention, 32, 8, 128, 0),
        ],
    }
    cases = dict.fromkeys(chain(*shares.values())) if everything else shares[gpu.capability]
    for dtype, mode, prepare, *arguments in cases:
        dtype = half if dtype == brain and not gpu.has_bfloat16 else dtype
        name = " ".join(map(str, [prepare.__name__, *arguments, dtype, mode])).replace("torch.", "")
        yield name, partial(prepare, kernel_set_for(gpu, dtype, mode != "fast", mode == "spare"), *arguments)


def inspect(workload: str, compiled: Any, after_warm_up: bool) -> Variant:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(compiled.asm["cubin"])
        file.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
        # Disassembling is slow, and only here is every instruction scarce.
        counted = workload.startswith("linear int4/128") and compiled.name == "_matmul_kernel"
        command = [triton.knobs.nvidia.nvdisasm.path, "-c", file.name]
        code = subprocess.check_output(command, stderr=subprocess.DEVNULL, text=True) if counted else ""
    resources = dict(re.findall(r"(\w+):(\d+)", usage))
    ptx = compiled.asm["ptx"]
    constants = {compiled.src.fn.arg_names[path[0]]: value for path, value in compiled.src.constants.items()}
    weights = constants["LANES"] * constants["STEP"] / (32 * compiled.metadata.num_warps) if counted else 1
    return Variant(
        workload,
        compiled.name,
        tile_rows=constants.get("TILE_ROWS", constants.get("QUERIES")),
        shared_bytes=compiled.metadata.shared,
        registers=int(resources["REG"]),
        spilled_bytes=int(resources["STACK"]),
        tensor_cores="mma.sync" in ptx,
        asynchronous_products="wgmma" in ptx or "tcgen05" in ptx,
        operand_widths=[int(width) for width in re.findall(r"tt\.dot .*?kWidth = (\d+)", compiled.asm["ttgir"])],
        tf32=".tf32" in ptx,
        wide_loads=bool(re.search(r"ld\.global\S*\.v4\.b32|cp\.async\.cg", ptx)),
        early_loads="cp.async" in ptx,
        instructions_per_weight=round(longest_loop(code) / weights, 2) if counted else None,
        after_warm_up=after_warm_up,
    )


def longest_loop(code: str) -> int:
    """The most instructions between a label and a jump back to it."""
    labels, instructions, longest = {}, 0, 0
    for line in code.splitlines():
        if label := re.match(r"(\.L\w+):", line):
            labels[label[1]] = instructions
        instructions += bool(re.match(r"\s+/\*[0-9a-f]+\*/", line))
        if jump := re.search(r"BRA.*\((\.L\w+)\)", line):
            longest = max(longest, instructions - labels.get(jump[1], instructions))
    return longest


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


def main(capability: int, everything: bool) -> None:
    compiled = compile_instead_of_launching(capability)
    for name, prepare in workloads(DeviceProperties(capability, multiprocessors=128), everything):
        compiled.clear()
        run = prepare()
        for rows in WARM_UP_ROWS:
            run(rows)
        warm = set(compiled)
        for rows in OTHER_ROWS:
            run(rows)
        for key, variant in compiled.items():
            print(json.dumps(asdict(inspect(name, variant, key not in warm))), flush=True)


if __name__ == "__main__":
    main(int(sys.argv[1]), everything="--all" in sys.argv)
