"""Sizing the batch and the cache to the memory at hand."""

from __future__ import annotations

import math
import mmap
import sys
from collections.abc import Callable

import torch
from torch import Tensor

from nbinfer.config.engine import EngineConfig
from nbinfer.errors import ModelError
from nbinfer.model.spec import ModelSpec
from nbinfer.system.limits import available_memory
from nbinfer_engine.blocks import BlockPool
from nbinfer_engine.sampler import DRAWN_AT_ONCE
from nbinfer_kernels.paging import PAGE, CacheLayout

_DEFAULT_SEQUENCES = {"cpu": 64, "cuda": 128}
_SHORT_PREFILL = 512  # tokens; on a CPU a longer step is no faster, but takes memory and delays a cancel
_LARGEST_WORKING_SHARE = 0.25
_CACHE_KEPT_PER_HALVING = 0.8
_MAP_NORESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000 if sys.platform == "linux" else 0)


class MemoryPlan:
    """`pressure` is the number of times that earlier engines ran out of memory. Each halves the step."""

    def __init__(
        self,
        spec: ModelSpec,
        layout: CacheLayout,
        device: torch.device,
        activations: torch.dtype,
        config: EngineConfig,
        pressure: int,
    ) -> None:
        self._spec, self._layout, self._device, self._activations = spec, layout, device, activations
        self._config, self._pressure = config, pressure
        self._block_bytes = spec.layers * layout.kv_heads * layout.block_bytes
        self._longest_blocks = (config.session_len or spec.trained_length) // PAGE + 2 + PAGE // layout.raw_tokens
        tokens = (
            config.max_prefill_token_num if device.type == "cuda" else min(config.max_prefill_token_num, _SHORT_PREFILL)
        )
        self.prefill_tokens = max(min(tokens, PAGE), tokens >> pressure)
        self.sequences = max(1, (config.max_batch_size or _DEFAULT_SEQUENCES[device.type]) >> pressure)

    def make_room(self, weight_bytes: int, ask_for_room: Callable[[torch.device], bool]) -> None:
        """Have the notebook's idle engines freed until the weights and one whole sequence fit. The weights must."""
        cache = self._longest_blocks * self._block_bytes / self._config.cache_max_entry_count
        while (free := self._free()) < weight_bytes + self._working_bytes() + cache and ask_for_room(self._device):
            pass
        if weight_bytes > free:
            way_out = "" if self._config.quantization or self._spec.format != "hf" else ", set quantization='int4'"
            raise ModelError(
                f"The weights need {_gib(weight_bytes)}, but only {_gib(free)} is free on {self._device}. "
                f"Close other pipelines and programs{way_out}, or use a smaller model."
            )

    def allocate_cache(self) -> tuple[Tensor, BlockPool]:
        """The cache, `[layers, blocks, kv_heads, block_bytes]`, and the pool that hands out its blocks."""
        free, share, layout = self._free(), self._config.cache_max_entry_count, self._layout
        # Where the weights nearly fill the device, shorter prefill steps leave room for a useful cache.
        while self.prefill_tokens >= 2 * _SHORT_PREFILL and self._working_bytes() > free * _LARGEST_WORKING_SHARE:
            self.prefill_tokens //= 2
        blocks = int(max(0, free - self._working_bytes()) * share) // self._block_bytes
        # Pressure shrinks the cache, but not below the one sequence that was promised to fit.
        blocks = min(blocks, max(self._longest_blocks, int(blocks * _CACHE_KEPT_PER_HALVING**self._pressure)))
        # A CPU's memory is shared with the notebook, so most of it is not given to prefixes that nobody uses.
        reusable = blocks if self._device.type == "cuda" else min(blocks, max(blocks // 4, self._longest_blocks))
        pool = BlockPool(blocks, layout, reusable * self._config.enable_prefix_caching)
        if not pool.longest_sequence:
            raise ModelError(
                f"No room is left for the KV cache: {_gib(free)} is free on {self._device} beside the weights, and "
                f"cache_max_entry_count is {share}. Raise that, free some memory, or lower max_batch_size."
            )
        shape = (self._spec.layers, blocks, layout.kv_heads, layout.block_bytes)
        if self._device.type == "cuda":
            return torch.empty(shape, dtype=torch.uint8, device=self._device), pool
        # The system backs each page of this mapping only when it is first written.
        mapping = mmap.mmap(-1, math.prod(shape), flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE)
        return torch.frombuffer(mapping, dtype=torch.uint8).view(shape), pool

    def _free(self) -> int:
        if self._device.type == "cpu":
            return available_memory()
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info(self._device)[0]

    def _working_bytes(self) -> int:
        """An estimate for the largest step: activations, logits, the sampler's copies, and one widened weight."""
        spec = self._spec
        row = (
            3 * spec.intermediate_size + 6 * spec.hidden_size + 2 * self._layout.qkv_width
        ) * self._activations.itemsize
        logits = (self.sequences * 10 + min(self.sequences, DRAWN_AT_ONCE) * 64) * spec.vocab_size
        widened = min(2 * spec.intermediate_size * spec.hidden_size, 1 << 25) * self._activations.itemsize
        return (self.prefill_tokens + self.sequences) * row + logits + widened


def _gib(count: int) -> str:
    return f"{count / 2**30:.2f} GiB"
