"""`quantization="int4"` and `"int8"`: rounding a float checkpoint as it loads."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
import torch.nn.functional as F
from torch import Tensor

from nbinfer.model.packing import take, unpack
from nbinfer.model.parts import Part, padded
from nbinfer.model.projection import Projection
from nbinfer.system.folders import write_atomically
from nbinfer_engine.loading.reader import CheckpointReader
from nbinfer_kernels.weights import FloatWeight, QuantWeight

_GROUP_SIZE = 32
_REFITS = 2
_ROUNDED_AT_ONCE = {"cpu": 1 << 17, "cuda": 1 << 24}  # weights; on a CPU the temporaries then stay in its cache


class QuantizeOnLoad:
    """Keeps its results in `scratch`, if there is one, so that a restart need not round again."""

    def __init__(
        self,
        checkpoint: CheckpointReader[Any],
        bits: int,
        measure: Callable[[], dict[str, Tensor]],
        scratch: Path | None,
    ) -> None:
        """`measure` gives the mean square of each input, by projection. It runs only if it is needed."""
        self._checkpoint, self._bits, self._measure = checkpoint, bits, measure
        self._scratch = scratch

    def __call__(self, projection: Projection) -> list[Part]:
        if projection.stays_float:
            return self._checkpoint.parts(projection)
        # Two projections may each take some rows of one module.
        path = self._scratch and self._scratch / f"{projection.name}-{projection.rows[0]}.safetensors"
        if path and path.exists():
            weight = self._restore(path, projection)
        else:
            weight = self._quantize(projection)
            if path:
                self._keep(path, weight)
        inputs, columns = len(projection.columns), torch.arange(weight.shape[1], device=self._checkpoint.device)
        return [Part(weight, None if inputs == len(columns) else columns.masked_fill(columns >= inputs, -1))]

    def _quantize(self, projection: Projection) -> QuantWeight:
        inputs, importance = len(projection.columns), None
        padding = (0, padded(inputs) - inputs)
        if self._bits == 4:  # in 8 bits the error is too small to be worth a calibration
            even = torch.ones(projection.inputs, device=self._checkpoint.device)
            importance = F.pad(take(self._importance.get(projection.name, even), 0, projection.columns), padding)
        weight = self._checkpoint.float_weight(projection)
        if any(padding):
            weight = FloatWeight(F.pad(weight.values, padding), weight.bias)
        return quantize(weight, self._bits, importance)

    @cached_property
    def _importance(self) -> dict[str, Tensor]:
        return self._measure()

    def _keep(self, path: Path, weight: QuantWeight) -> None:
        codes = weight.codes if self._bits == 8 else weight.codes[:, 0::2] | (weight.codes[:, 1::2] << 4)
        with suppress(OSError):  # it only saves time
            write_atomically(
                path, safetensors.torch.save({"codes": codes, "scales": weight.scales, "zeros": weight.zeros})
            )

    def _restore(self, path: Path, projection: Projection) -> QuantWeight:
        kept = safetensors.torch.load_file(path, device=str(self._checkpoint.device))
        self._checkpoint.count_as_read(projection)
        codes, bias = unpack(kept["codes"], self._bits), self._checkpoint.bias(projection)
        return QuantWeight(codes, kept["scales"], kept["zeros"], self._bits, _GROUP_SIZE, bias)


def quantize(weight: FloatWeight, bits: int, importance: Tensor | None = None) -> QuantWeight:
    """Round to each group's range. With `importance`, `[inputs]`, refit the grid to the columns that matter most."""
    rows = max(1, _ROUNDED_AT_ONCE[weight.values.device.type] // weight.shape[1])
    shares = None
    if importance is not None:
        shares = importance.view(-1, _GROUP_SIZE).nan_to_num(1, 1, 1).clamp_min(1e-20)
        shares = shares / shares.sum(dim=1, keepdim=True)
    parts = [_round(part.float().unflatten(1, (-1, _GROUP_SIZE)), bits, shares) for part in weight.values.split(rows)]
    codes, scales, zeros = (torch.cat(pieces).flatten(1) for pieces in zip(*parts, strict=True))
    return QuantWeight(codes, scales, zeros, bits, _GROUP_SIZE, weight.bias)


def _round(groups: Tensor, bits: int, shares: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    top = 2**bits - 1
    # A range that includes 0 keeps the zero point small enough for float16.
    low, high = groups.amin(dim=2, keepdim=True).clamp_max(0), groups.amax(dim=2, keepdim=True).clamp_min(0)
    scale = ((high - low) / top).clamp_min(2.0**-24)
    zero = -low / scale
    for _ in range(_REFITS):
        if shares is None:
            break
        # Weighted least squares for the line through (code, weight).
        codes = (groups / scale).add_(zero).round_().clamp_(0, top)
        mean_code, mean = (shares * codes).sum(dim=2, keepdim=True), (shares * groups).sum(dim=2, keepdim=True)
        spread = codes.sub_(mean_code) * shares
        slope = (spread * (groups - mean)).sum(dim=2, keepdim=True) / (spread * codes).sum(dim=2, keepdim=True)
        sound = (slope > scale / 2) & (slope < scale * 2)  # not so when all codes are equal
        scale, zero = torch.where(sound, slope, scale), torch.where(sound, mean_code - mean / slope, zero)
    scale, zero = scale.half(), zero.half()
    return (groups / scale.float()).add_(zero).round_().clamp_(0, top).to(torch.uint8), scale, zero
