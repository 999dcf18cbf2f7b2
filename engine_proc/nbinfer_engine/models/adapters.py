"""LoRA: each row of a step may add its own adapter's low-rank term to the layers' results."""

from __future__ import annotations

from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from weakref import WeakValueDictionary

import torch
import torch.nn.functional as F
from safetensors import safe_open
from torch import Tensor

from nbinfer.model import adapter as files
from nbinfer.model.projection import Projection
from nbinfer.protocol.messages import Adapter
from nbinfer_kernels.interface import KernelSet, Linear
from nbinfer_kernels.transfers import upload
from nbinfer_kernels.weights import FloatWeight

_KEPT_UNUSED = 8
_RANK_MULTIPLE = 16  # the kernels are at their best with whole vectors


@dataclass(eq=False)
class LoadedAdapter:
    terms: dict[int, tuple[Linear, Linear]]  # A and B, by the number of the linear that they adapt


class Adapters:
    """An adapter stays loaded while someone holds it, and the latest few stay anyway."""

    def __init__(self, kernels: KernelSet, device: torch.device, copies: Path | None) -> None:
        """`copies` is a folder that outlasts the engine, and that all ranks and replicas share."""
        self._kernels, self._device, self._copies = kernels, device, copies
        self._linears: list[Sequence[Projection]] = []
        self._loaded: WeakValueDictionary[str, LoadedAdapter] = WeakValueDictionary()
        self._latest: deque[LoadedAdapter] = deque(maxlen=_KEPT_UNUSED)
        self._selected: list[tuple[LoadedAdapter, Tensor]] = []

    def wrap(self, linear: Linear, projections: Sequence[Projection]) -> Linear:
        number = len(self._linears)
        self._linears.append(projections)

        def apply(x: Tensor) -> Tensor:
            y = linear(x)
            for loaded, rows in self._selected:
                if term := loaded.terms.get(number):
                    y.index_add_(0, rows, term[1](term[0](x.index_select(0, rows))))
            return y

        return apply

    def select(self, adapted: list[tuple[Adapter, list[int]]]) -> None:
        """Which rows of the next step use which adapter."""
        self._selected = [(self.load(adapter), upload(rows, self._device)) for adapter, rows in adapted]

    def load(self, adapter: Adapter) -> LoadedAdapter:
        """Raises ModelError."""
        loaded = self._loaded.get(adapter.digest)
        if loaded is None:
            loaded = self._loaded[adapter.digest] = self._read(adapter)
            self._latest.append(loaded)
        return loaded

    def _read(self, adapter: Adapter) -> LoadedAdapter:
        folder = files.unchanged_files(adapter, self._copies)
        pairs = files.read_pairs(folder)
        modules = {files.module_key(one.name): (one.outputs, one.inputs) for some in self._linears for one in some}
        files.require_fit(Path(adapter.folder), pairs, modules)
        terms = {}
        with safe_open(folder / files.WEIGHTS, framework="pt") as tensors:
            for number, projections in enumerate(self._linears):
                a, b = zip(*(_matrices(tensors, pairs, projection) for projection in projections), strict=True)
                if rank := sum(map(len, a)):
                    padding = -rank % _RANK_MULTIPLE
                    fused = F.pad(torch.cat(a), (0, 0, 0, padding)), F.pad(torch.block_diag(*b), (0, padding))
                    terms[number] = self._linear(fused[0]), self._linear(fused[1])
        return LoadedAdapter(terms)

    def _linear(self, values: Tensor) -> Linear:
        return self._kernels.linear(FloatWeight(values.to(self._device, self._kernels.dtype).contiguous()))


def _matrices(tensors: safe_open, pairs: Mapping[str, files.Pair], projection: Projection) -> tuple[Tensor, Tensor]:
    """This rank's part of A and of the scaled B. They have rank 0 where the adapter leaves the module alone."""
    pair = pairs.get(files.module_key(projection.name))
    if pair is None:
        return torch.zeros(0, len(projection.columns)), torch.zeros(len(projection.rows), 0)
    a, b = tensors.get_tensor(pair.a).float(), tensors.get_tensor(pair.b).float()
    return a[:, list(projection.columns)], b[list(projection.rows)] * pair.scale
