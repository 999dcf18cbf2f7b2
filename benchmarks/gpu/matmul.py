"""int4 matmul in groups of 128, at the shapes that the engine multiplies."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.checkpoint import GROUP_SIZE, SHAPES
from benchmarks.gpu.results import OURS, Row
from benchmarks.gpu.stage import DTYPE, Calls, Stage, check
from nbinfer_kernels.weights import QuantWeight

CUBLAS = "cuBLAS float16"
_TARGETS = {1: 3.0, 8: 3.0, 16: 3.0, 2048: 0.9}  # times cuBLAS, by rows
_TINY_TARGETS = {1: 3.0, 257: 0.9}


def shapes(config: dict[str, Any]) -> dict[str, tuple[int, int]]:
    """Outputs and inputs, with the projections fused as the engine fuses them."""
    hidden, inner = config["hidden_size"], config["intermediate_size"]
    keys = hidden // config["num_attention_heads"] * config["num_key_value_heads"]
    return {
        "qkv": (hidden + 2 * keys, hidden),
        "output": (hidden, hidden),
        "gate_up": (2 * inner, hidden),
        "down": (hidden, inner),
    }


def packed_bytes(outputs: int, inputs: int) -> int:
    return outputs * (inputs // 2 + 4 * inputs // GROUP_SIZE)


def rows(stage: Stage, shape: str) -> Iterator[Row]:
    for name, (outputs, inputs) in list(shapes(SHAPES[shape]).items())[: 1 if stage.tiny else None]:
        outputs = 64 if stage.tiny else outputs
        weight, size = stage.harness.quant_weight(outputs, inputs, 4, GROUP_SIZE), packed_bytes(outputs, inputs)
        linears, exact = [stage.kernels.linear(weight) for _ in stage.copies(size)], weight.dequantize()
        for count, least in (_TINY_TARGETS if stage.tiny else _TARGETS).items():
            x = stage.harness.activations(count, inputs)
            row = stage.compare(
                f"int4 matmul, {shape} {name} ({outputs} x {inputs}), {count} rows",
                [partial(linear, x) for linear in linears],
                {CUBLAS: partial(_cublas, stage, x, exact), "torch int4": partial(_torch_int4, stage, x, weight)},
            )
            check(row, linears[0](x), x.float() @ exact.T)
            stage.share_of_bandwidth(row, size)
            stage.aim(row, f"times {CUBLAS}", row.ratio(CUBLAS, OURS), least)
            yield row


def _cublas(stage: Stage, x: Tensor, weight: Tensor) -> Calls:
    return [partial(F.linear, x, weight.to(DTYPE)) for _ in stage.copies(weight.numel() * DTYPE.itemsize)]


def _torch_int4(stage: Stage, x: Tensor, weight: QuantWeight) -> Calls:
    """It takes bfloat16, and a weight is `(code - 8) * scale + offset`."""
    if stage.gpu.capability < 80:
        raise RuntimeError("it needs sm_80")
    # torch has no public name for its int4 kernel.
    pack, multiply = torch._convert_weight_to_int4pack, torch._weight_int4pack_mm  # noqa: SLF001
    packed = pack(weight.codes[:, 0::2] << 4 | weight.codes[:, 1::2], 2)
    groups = torch.stack([weight.scales.T, ((8 - weight.zeros) * weight.scales).T], dim=-1).bfloat16().contiguous()
    x, copies = x.bfloat16(), stage.copies(packed_bytes(*weight.shape))
    return [partial(multiply, x, packed.clone(), GROUP_SIZE, groups.clone()) for _ in copies]
