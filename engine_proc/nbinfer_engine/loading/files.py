"""Tensors as views of their files."""

from __future__ import annotations

import pickle
import zipfile
from collections.abc import Callable
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor

from nbinfer.errors import ModelError

_REMAPPED_AFTER = 64 << 20  # bytes; pages read through a mapping count as the engine's memory until it is closed


class TensorFiles:
    def __init__(self) -> None:
        self._mapped: dict[Path, Callable[[str], Tensor]] = {}
        self._loaded: dict[Path, Callable[[str], Tensor]] = {}  # the last of the files that cannot be mapped
        self._mapped_bytes = 0

    def read(self, file: Path, name: str, index: tuple[int | slice, ...] = ()) -> Tensor:
        """Callers copy the result, so that rewriting the file cannot crash the engine."""
        if self._mapped_bytes > _REMAPPED_AFTER:
            self._mapped.clear()
            self._mapped_bytes = 0
        tensor = (self._mapped.get(file) or self._loaded.get(file) or self._open(file))(name).detach()[index]
        self._mapped_bytes += tensor.nbytes
        return tensor

    def _open(self, file: Path) -> Callable[[str], Tensor]:
        if file.suffix == ".safetensors":
            return self._mapped.setdefault(file, safe_open(file, framework="pt").get_tensor)
        maps = zipfile.is_zipfile(file)
        self._loaded.clear()
        try:
            tensors = torch.load(file, map_location="cpu", weights_only=True, mmap=maps)
        except (pickle.UnpicklingError, RuntimeError, EOFError) as error:
            raise ModelError(f"{file} is damaged, or holds more than tensors. Download it again.\n{error}") from None
        return (self._mapped if maps else self._loaded).setdefault(file, tensors.__getitem__)
