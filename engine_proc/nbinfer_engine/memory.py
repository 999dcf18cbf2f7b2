"""Sizing the batch and the cache to the memory at hand."""

from __future__ import annotations

import math
import mmap
import sys
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from nbinfer.config.engine import EngineConfig
from nbinfer.errors import ModelError
from nbinfer.model.spec import ModelSpec
from nbinfer.system.limits import available_memory
from nbinfer_engine.blocks import BlockPool
from nbinfer_engine.checkpoints.reader import Checkpoint
from nbinfer_kernels.paging import PAGE, CacheLayout

AskForRoom = Callable[[torch.device], bool]  # True if an engine was freed

_DEFAULT_SEQUENCES = {"cpu": 64, "cuda": 128}
_CPU_PREFILL_TOKENS = 512  # a longer step is no faster there, but takes memory and delays a cancel
_CACHE_KEPT_PER_HALVING = 0.8
_MAP_NORESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000 if sys.platform == "linux" else 0)


class Limits(NamedTuple):
    sequences: int
    prefill_tokens: int


def plan_limits(config: EngineConfig, device: torch.device, pressure: int) -> Limits:
    sequences = config.max_batch_size or _DEFAULT_SEQUENCES[device.type]
    tokens = config.max_prefill_token_num
    if device.type == "cpu":
        tokens = min(tokens, _CPU_PREFILL_TOKENS)
    return Limits(max(1, sequences >> pressure), max(min(tokens, PAGE), tokens >> pressure))


def free_memory(device: torch.device) -> int:
    if device.type == "cpu":
        return available_memory()
    torch.cuda.empty_cache()
    return torch.cuda.mem_get_info(device)[0]


def make_room(
    checkpoint: Checkpoint, layout: CacheLayout, config: EngineConfig, limits: Limits, ask_for_room: AskForRoom
) -> None:
    """Have the notebook's idle engines freed until the weights and one whole sequence fit. The weights must."""
    spec, device = checkpoint.spec, checkpoint.device
    needed = checkpoint.loaded_bytes(int(config.quantization[3:]) if config.quantization else None)
    cache = _one_sequence(spec, layout, config) * spec.layers * layout.kv_heads * layout.block_bytes
    wanted = needed + _working_bytes(spec, layout, limits, device) + cache / config.cache_max_entry_count
    while (free := free_memory(device)) < wanted and ask_for_room(device):
        pass
    if needed > free:
        way_out = "" if config.quantization or checkpoint.spec.format != "hf" else ", set quantization='int4'"
        raise ModelError(
            f"The weights need {_gib(needed)}, but only {_gib(free)} is free on {checkpoint.device}. "
            f"Close other pipelines and programs{way_out}, or use a smaller model."
        )


def allocate_cache(
    spec: ModelSpec, layout: CacheLayout, device: torch.device, config: EngineConfig, limits: Limits, pressure: int
) -> tuple[Tensor, BlockPool]:
    """The cache, `[layers, blocks, kv_heads, block_bytes]`, and the pool that hands out its blocks."""
    free = free_memory(device)
    spare = max(0, free - _working_bytes(spec, layout, limits, device))
    block_bytes = spec.layers * layout.kv_heads * layout.block_bytes
    blocks = int(spare * config.cache_max_entry_count) // block_bytes
    # Memory pressure shrinks the cache, but not below the one sequence that was promised to fit.
    one_sequence = _one_sequence(spec, layout, config)
    blocks = min(blocks, max(one_sequence, int(blocks * _CACHE_KEPT_PER_HALVING**pressure)))
    # A CPU's memory is shared with the notebook, so most of it is not given to prefixes that nobody uses.
    reusable = blocks if device.type == "cuda" else min(blocks, max(blocks // 4, one_sequence))
    pool = BlockPool(blocks, layout, reusable * config.enable_prefix_caching)
    if not pool.longest_sequence:
        raise ModelError(
            f"No room is left for the KV cache: {_gib(free)} is free on {device} beside the weights, and "
            f"cache_max_entry_count is {config.cache_max_entry_count}. Raise that, free some memory, or lower "
            "max_prefill_token_num and max_batch_size."
        )
    shape = (spec.layers, blocks, layout.kv_heads, layout.block_bytes)
    if device.type == "cuda":
        return torch.empty(shape, dtype=torch.uint8, device=device), pool
    # The system backs each page of this mapping only when it is first written.
    mapping = mmap.mmap(-1, math.prod(shape), flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE)
    return torch.frombuffer(mapping, dtype=torch.uint8).view(shape), pool


def _one_sequence(spec: ModelSpec, layout: CacheLayout, config: EngineConfig) -> int:
    """The blocks that a sequence of the greatest length takes."""
    return (config.session_len or spec.trained_length) // PAGE + 2 + PAGE // layout.raw_tokens


def _working_bytes(spec: ModelSpec, layout: CacheLayout, limits: Limits, device: torch.device) -> int:
    """An estimate for the largest step: activations, logits with the sampler's copies, and one widened weight."""
    itemsize = 2 if device.type == "cuda" else 4
    row = (3 * spec.intermediate_size + 6 * spec.hidden_size + 2 * layout.qkv_width) * itemsize
    logits = limits.sequences * spec.vocab_size * 12
    widened = 2 * spec.intermediate_size * spec.hidden_size * 2
    return (limits.prefill_tokens + limits.sequences) * row + logits + widened


def _gib(count: int) -> str:
    return f"{count / 2**30:.2f} GiB"
