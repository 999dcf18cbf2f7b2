"""From a checkpoint's layers, in whichever format, to the functions that a model calls."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from nbinfer.errors import ModelError
from nbinfer_engine.checkpoints import awq, gptq
from nbinfer_engine.checkpoints.reader import Checkpoint, Projection, Stored
from nbinfer_kernels.interface import KernelSet, Linear
from nbinfer_kernels.weights import FloatWeight

WeightSource = Callable[[Projection], Stored]

FORMATS: dict[str, Callable[[Checkpoint, Projection], Stored]] = {"gptq": gptq.read, "awq": awq.read}


def read_weights(checkpoint: Checkpoint) -> WeightSource:
    method = checkpoint.spec.format
    if method != "hf" and method not in FORMATS:
        raise ModelError(
            f"{checkpoint.folder / 'config.json'} has quant_method={method!r}, but nbinfer reads only "
            f"{' and '.join(FORMATS)}. Use such a release, or the float model with quantization='int4'."
        )

    def read(projection: Projection) -> Stored:
        # Quantizers leave some layers in float, and do not always say which.
        if method == "hf" or f"{projection.name}.weight" in checkpoint:
            return Stored(checkpoint.float_weight(projection))
        return FORMATS[method](checkpoint, projection)

    return read


class LinearLoader:
    """Makes one function of projections that share an input; their outputs lie side by side."""

    def __init__(self, kernels: KernelSet, source: WeightSource) -> None:
        self._kernels, self._source = kernels, source

    def __call__(self, *projections: Projection) -> Linear:
        parts = [self._source(projection) for projection in projections]
        if all(_alike(parts[0], part) for part in parts[1:]):
            return self._linear(_fuse(parts))
        linears = [self._linear(part) for part in parts]
        return lambda x: torch.cat([linear(x) for linear in linears], dim=1)

    def _linear(self, stored: Stored) -> Linear:
        linear, columns = self._kernels.linear(stored.weight), stored.columns
        return linear if columns is None else lambda x: linear(x.index_select(1, columns))


def _alike(first: Stored, other: Stored) -> bool:
    def form(stored: Stored) -> tuple[object, ...]:
        weight = stored.weight
        kind = weight.values.dtype if isinstance(weight, FloatWeight) else (weight.bits, weight.group_size)
        return kind, None if stored.columns is None else stored.columns.tolist()

    return form(first) == form(other)


def _fuse(parts: list[Stored]) -> Stored:
    if len(parts) == 1:
        return parts[0]
    weights = [part.weight for part in parts]
    names = ("values",) if isinstance(weights[0], FloatWeight) else ("codes", "scales", "zeros")
    fused: dict[str, Any] = {name: torch.cat([getattr(weight, name) for weight in weights]) for name in names}
    if any(weight.bias is not None for weight in weights):
        device = fused[names[0]].device
        biases = [torch.zeros(w.shape[0], device=device) if w.bias is None else w.bias for w in weights]
        fused["bias"] = torch.cat(biases)
    return Stored(replace(weights[0], **fused), parts[0].columns)
