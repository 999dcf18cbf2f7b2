"""Whole layers from the kernels alone. Their profiles say where a step's time goes on the GPU."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.checkpoint import GROUP_SIZE, SHAPES
from benchmarks.gpu.attention import DecodeCase
from benchmarks.gpu.matmul import CUBLAS, packed_bytes, shapes
from benchmarks.gpu.results import OURS, Row
from benchmarks.gpu.stage import DTYPE, Stage, check
from nbinfer_kernels.interface import Linear
from nbinfer_kernels.paging import PAGE, AttentionParams
from nbinfer_kernels.trials import EPS

_ACTIVE = 2  # experts for each row


def dense(stage: Stage, shape: str) -> Iterator[Row]:
    config, kernels, harness = SHAPES[shape], stage.kernels, stage.harness
    weights = [harness.quant_weight(*size, 4, GROUP_SIZE) for size in shapes(config).values()]
    size = sum(packed_bytes(*weight.shape) for weight in weights)
    layers = [list(map(kernels.linear, weights)) for _ in stage.copies(size)]
    gain, tokens = torch.ones(config["hidden_size"], device=stage.device), PAGE if stage.tiny else 256

    def step(linears: Sequence[Linear], context: DecodeCase, x: Tensor, residual: Tensor, rotation: Tensor) -> None:
        project, output, gate_up, down = linears
        qkv = project(kernels.add_norm(x, residual, gain, EPS))
        kernels.rope(qkv, rotation, context.layout, None, EPS)
        kernels.cache_write(qkv, context.cache, context.layout, context.batch)
        x = output(kernels.attention(qkv, context.cache, context.layout, context.batch, AttentionParams()))
        down(kernels.silu_mul(gate_up(kernels.add_norm(x, residual, gain, EPS))))

    for streams in (1,) if stage.tiny else (1, 64):
        context = DecodeCase(stage, config, 0, streams, tokens)
        x, angles = harness.activations(streams, len(gain)), harness.normal(streams, context.layout.head_size // 2)
        inputs = (context, x, x.float(), torch.cat([angles.cos(), angles.sin()], dim=1))
        work = f"one layer's decode step, {shape}, {streams} x {tokens} tokens"
        row = stage.compare(work, [partial(step, linears, *inputs) for linears in layers], {})
        stage.share_of_bandwidth(row, size + context.size)
        row.notes.append(f"all layers take {row.figures[OURS].median * config['num_hidden_layers'] / 1e3:.2f} ms")
        yield row


def mixtral(stage: Stage) -> Iterator[Row]:
    """The experts of one layer. cuBLAS is handed each expert's rows ready-made, which flatters it."""
    experts, hidden, inner = (3, 64, 32) if stage.tiny else (8, 4096, 14336)
    kernels, harness, sizes = stage.kernels, stage.harness, ((2 * inner, hidden), (hidden, inner))
    weights = [[harness.quant_weight(*size, 4, GROUP_SIZE) for _ in range(experts)] for size in sizes]
    gate_up, down = (kernels.grouped(part, None) for part in weights)
    floats = [[weight.dequantize().to(DTYPE) for weight in pair] for pair in zip(*weights, strict=True)]
    del weights

    def ours(x: Tensor, choice: Tensor) -> Tensor:
        return down(kernels.silu_mul(gate_up(x, choice)), choice)

    def cublas(inputs: dict[int, Tensor]) -> list[Tensor]:
        return [F.linear(kernels.silu_mul(F.linear(x, floats[e][0])), floats[e][1]) for e, x in inputs.items()]

    for count in (1,) if stage.tiny else (1, 16, 64, 2048):
        x, choice = harness.activations(count, hidden), harness.choice(count, experts, _ACTIVE)
        results = {e: (choice.flatten() == e).nonzero()[:, 0] for e in choice.unique().tolist()}
        peer = partial(cublas, {e: x[places // _ACTIVE] for e, places in results.items()})
        work = f"int4 experts of a Mixtral layer, {count} rows"
        row = stage.compare(work, [partial(ours, x, choice)], {CUBLAS: partial(list, [peer])})
        check(row, ours(x, choice)[torch.cat(list(results.values()))], torch.cat(peer()))
        stage.share_of_bandwidth(row, len(results) * sum(packed_bytes(*size) for size in sizes))
        if count != 64:
            stage.aim(row, f"times {CUBLAS}", row.ratio(CUBLAS, OURS), 3 if count <= 16 else 0.9)
        yield row
