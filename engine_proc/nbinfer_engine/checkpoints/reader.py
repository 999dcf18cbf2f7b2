"""A model's tensors, each checked against the shape that its config implies."""

from __future__ import annotations

import math
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import safe_open
from torch import Tensor

from nbinfer.errors import ModelError
from nbinfer.model.files import tensor_headers
from nbinfer.model.projection import Projection
from nbinfer.model.spec import ModelSpec
from nbinfer_kernels.weights import FloatWeight, Weight

_FLOAT_BYTES = {"F16": 2, "BF16": 2, "F32": 4}
_REMAPPED_AFTER = 64 << 20  # bytes; pages read through a mapping count as the engine's memory until it is closed


class Stored(NamedTuple):
    """A linear layer, as the checkpoint has it."""

    weight: Weight
    columns: Tensor | None = None  # the input that each of the weight's columns belongs to, if they are not in order


class Checkpoint:
    def __init__(
        self,
        folder: Path,
        spec: ModelSpec,
        device: torch.device,
        dtype: torch.dtype,
        activation_dtype: torch.dtype,
        on_read: Callable[[int, int], None],
    ) -> None:
        self.folder, self.spec, self.device = folder, spec, device
        self._dtype, self._activation_dtype, self._on_read = dtype, activation_dtype, on_read
        self._headers = tensor_headers(folder)
        self._unused = {name for name in self._headers if not name.endswith("rotary_emb.inv_freq")}
        self._open: dict[Path, safe_open] = {}
        self._mapped_bytes = self._read_bytes = 0
        self._total_bytes = sum(file.stat().st_size for file in {info.file for info in self._headers.values()})

    def __contains__(self, name: str) -> bool:
        return name in self._headers

    def floats(self, name: str, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return self._read(name, shape, tuple(_FLOAT_BYTES)).to(self.device, dtype, copy=True)

    def integers(self, name: str, *shape: int) -> Tensor:
        return self._read(name, shape, ("I32",)).to(self.device, copy=True)

    def matrix(self, name: str, *shape: int) -> Tensor:
        """A float weight. Kernels that compute in float32 widen 16-bit weights as they read them."""
        values = self._read(name, shape, tuple(_FLOAT_BYTES))
        as_stored = self._activation_dtype == torch.float32 and values.dtype != torch.float32
        return values.to(self.device, values.dtype if as_stored else self._dtype, copy=True)

    def bias(self, projection: Projection) -> Tensor | None:
        name = f"{projection.name}.bias"
        if not projection.biased and name not in self:
            return None
        bias = self.floats(name, projection.outputs)
        return bias if projection.biased or bias.any() else None  # auto-gptq gives every layer a bias, of zeros

    def float_weight(self, projection: Projection) -> FloatWeight:
        values = self.matrix(f"{projection.name}.weight", projection.outputs, projection.inputs)
        return FloatWeight(values, self.bias(projection))

    def mark_used(self, projection: Projection) -> None:
        self._unused -= {f"{projection.name}.weight", f"{projection.name}.bias"}

    def loaded_bytes(self, quantization: str | None) -> int:
        """About what the weights will take in memory."""
        total = 0.0
        for name, info in self._headers.items():
            size: float = min(_FLOAT_BYTES[info.dtype], self._dtype.itemsize) if info.dtype in _FLOAT_BYTES else 4
            if quantization and ".layers." in name:
                size = (
                    int(quantization.removeprefix("int")) + 1
                ) / 8  # a scale and a zero point add a bit to each weight
            total += math.prod(info.shape) * size
        return int(total)

    def report_unused(self, notify: Callable[[str], None]) -> None:
        self._open.clear()
        if names := sorted(self._unused):
            listed = ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
            notify(
                f"The checkpoint has tensors that a {self.spec.architecture} model of this config does not use: "
                f"{listed}. If they matter, the answers will be wrong."
            )

    def _read(self, name: str, shape: tuple[int, ...], dtypes: tuple[str, ...]) -> Tensor:
        """A view of the file's mapping. Callers copy it, so that rewriting the file cannot crash the engine."""
        info = self._headers.get(name)
        if info is None:
            raise ModelError(
                f"The checkpoint in {self.folder} has no tensor {name}. Its config.json does not match its weights, "
                "or a shard is missing: download the model again."
            )
        if info.shape != shape or info.dtype not in dtypes:
            raise ModelError(
                f"{name} in {info.file} is {info.dtype} {list(info.shape)}, but config.json implies "
                f"{' or '.join(dtypes)} {list(shape)}. Check that the config belongs to these weights."
            )
        if self._mapped_bytes > _REMAPPED_AFTER:
            self._open.clear()
            self._mapped_bytes = 0
        if info.file not in self._open:
            self._open[info.file] = safe_open(info.file, framework="pt")
        tensor: Tensor = self._open[info.file].get_tensor(name)
        self._mapped_bytes += tensor.nbytes
        self._unused.discard(name)
        self._read_bytes += tensor.nbytes
        self._on_read(self._read_bytes, self._total_bytes)
        return tensor
