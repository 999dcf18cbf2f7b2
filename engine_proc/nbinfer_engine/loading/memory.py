"""Fitting the weights and the cache into the memory at hand."""

from __future__ import annotations

import math
import mmap
import sys
from collections.abc import Callable

import torch
from torch import Tensor

from nbinfer.config.engine import EngineConfig
from nbinfer.model.budget import Budget, require_room
from nbinfer.model.layers.scope import Scope
from nbinfer.model.spec import ModelSpec
from nbinfer.system.limits import available_memory
from nbinfer_engine.scheduling.blocks import BlockPool

_MAP_NORESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000 if sys.platform == "linux" else 0)
_LEFT_TO_THE_DRIVER = 256 << 20  # for kernels' code and graphs, which torch does not count


class MemoryPlan(Budget):
    def __init__(
        self,
        spec: ModelSpec,
        scope: Scope,
        device: torch.device,
        activations: torch.dtype,
        config: EngineConfig,
        pressure: int,
    ) -> None:
        super().__init__(spec, scope, str(device), activations.itemsize, config, pressure)
        self._torch_device = device

    def make_room(self, weight_bytes: int, ask_for_room: Callable[[torch.device], bool]) -> None:
        """Have the notebook's idle engines freed until the weights and one whole sequence fit. The weights must."""
        while (free := free_memory(self._torch_device)) < self.wanted_bytes(weight_bytes) and ask_for_room(
            self._torch_device
        ):
            pass
        require_room(weight_bytes, free, self._device, self._config, self._spec)

    def allocate_cache(self, least: Callable[[int], int], reserved: int) -> tuple[list[Tensor], BlockPool]:
        """Each layer's cache, `[blocks, kv_heads, block_bytes]`, and the pool that hands out their blocks.

        `least` gives the smallest of all ranks' numbers. `reserved` bytes are kept for something that loads later.
        """
        blocks = least(self.cache_blocks(max(0, free_memory(self._torch_device) - reserved)))
        self.prefill_tokens = least(self.prefill_tokens)
        # A CPU's memory is shared with the notebook, so most of it is not given to prefixes that nobody uses.
        reusable = min(blocks, max(blocks // 4, self._longest_blocks)) if self._device == "cpu" else blocks
        shapes = [(blocks, layout.kv_heads, layout.block_bytes) for layout in self._layouts]
        parts = self._allocate(blocks * self.block_bytes).split([math.prod(shape) for shape in shapes])
        caches = [part.view(shape) for part, shape in zip(parts, shapes, strict=True)]
        return caches, BlockPool(blocks, self._layouts[0], reusable)

    def _allocate(self, size: int) -> Tensor:
        if self._device != "cpu":
            return torch.empty(size, dtype=torch.uint8, device=self._torch_device)
        # The system backs each page of this mapping only when it is first written.
        mapping = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE)
        return torch.frombuffer(mapping, dtype=torch.uint8)


def free_memory(device: torch.device) -> int:
    """On a GPU, torch is also held to that much."""
    if device.type == "cpu":
        return available_memory()
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info(device)
    free = max(0, free - _LEFT_TO_THE_DRIVER)
    # Under WSL an allocation that does not fit succeeds, in main memory, and all then crawls. This makes it fail.
    torch.cuda.set_per_process_memory_fraction(min(1.0, (torch.cuda.memory_reserved(device) + free) / total), device)
    return free
