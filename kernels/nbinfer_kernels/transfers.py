"""Copies between the host and a device. The plain ways to make them wait for all that a GPU has yet to do."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


def upload(values: Tensor | Sequence[Any], device: torch.device | str, dtype: torch.dtype | None = None) -> Tensor:
    tensor = torch.as_tensor(values, dtype=dtype)
    return tensor if torch.device(device).type == "cpu" else tensor.pin_memory().to(device, non_blocking=True)


class Download:
    """Starts copying at once. Work that is launched afterwards does not delay it."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._copies = [tensor.to("cpu", non_blocking=True) for tensor in tensors]
        self._arrived = None
        if any(tensor.is_cuda for tensor in tensors):
            self._arrived = torch.cuda.Event()
            self._arrived.record()

    def wait(self) -> list[Any]:
        """Each tensor as a list."""
        if self._arrived:
            self._arrived.synchronize()
        return [copy.tolist() for copy in self._copies]
