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
from nbinfer.model.spec import ModelSpec
from nbinfer.system.limits import available_memory
from nbinfer_engine.scheduling.blocks import BlockPool
from nbinfer_kernels.paging import CacheLayout

_MAP_NORESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000 if sys.platform == "linux" else 0)
_LEFT_TO_THE_DRIVER = 256 << 20  # for kernels' code and graphs, which torch does not count


class MemoryPlan(Budget):
    def __init__(
        self,
        spec: ModelSpec,
        layout: CacheLayout,
        device: torch.device,
        activations: torch.dtype,
        config: EngineConfig,
        pressure: int,
    ) -> None:
        super().__init__(spec, layout, str(device), activations.itemsize, config, pressure)
        self._torch_device = device

    def make_room(self, weight_bytes: int, ask_for_room: Callable[[torch.device], bool]) -> None:
        """Have the notebook's idle engines freed until the weights and one whole sequence fit. The weights must."""
        while (free := free_memory(self._torch_device)) < self.wanted_bytes(weight_bytes) and ask_for_room(
            self._torch_device
        ):
            pass
        require_room(weight_bytes, free, self._device, self._config, self._spec)

    def allocate_cache(
        self, least: Callable[[int], int] = lambda own: own, reserved: int = 0
    ) -> tuple[Tensor, BlockPool]:
        """The cache, `[layers, blocks, kv_heads, block_bytes]`, and the pool that hands out its blocks.

        `least` gives the smallest of all ranks' numbers. `reserved` bytes are kept for something that loads later.
        """
        blocks, layout, on_gpu = (
            least(self.cache_blocks(max(0, free_memory(self._torch_device) - reserved))),
            self._layout,
            self._device != "cpu",
        )
        self.prefill_tokens = least(self.prefill_tokens)
        # A CPU's memory is shared with the notebook, so most of it is not given to prefixes that nobody uses.
        pool = BlockPool(blocks, layout, blocks if on_gpu else min(blocks, max(blocks // 4, self._longest_blocks)))
        shape = (self._spec.layers, blocks, layout.kv_heads, layout.block_bytes)
        if on_gpu:
            return torch.empty(shape, dtype=torch.uint8, device=self._torch_device), pool
        # The system backs each page of this mapping only when it is first written.
        mapping = mmap.mmap(-1, math.prod(shape), flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE)
        return torch.frombuffer(mapping, dtype=torch.uint8).view(shape), pool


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
