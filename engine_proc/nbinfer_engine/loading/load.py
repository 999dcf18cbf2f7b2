"""From a model's folder to one rank's decoder."""

from __future__ import annotations

import shutil
from collections.abc import Callable
from pathlib import Path

import torch

from nbinfer.config.engine import EngineConfig
from nbinfer.model.parts import Part
from nbinfer.model.plan import heads_of
from nbinfer.model.projection import Projection
from nbinfer.model.spec import ModelSpec
from nbinfer.model.stored import StoredModel
from nbinfer_engine.loading.linears import LinearLoader, Wrap
from nbinfer_engine.loading.on_load import QuantizeOnLoad
from nbinfer_engine.loading.reader import Checkpoint
from nbinfer_engine.models.decoder import Decoder
from nbinfer_engine.models.shard import Shard
from nbinfer_kernels.interface import KernelSet
from nbinfer_kernels.paging import CacheLayout


def cache_layout(spec: ModelSpec, dtype: torch.dtype, quant_policy: int, shard: Shard) -> CacheLayout:
    queries, keys = heads_of(spec, shard.rank, shard.ranks)
    raw_dtype = torch.float16 if quant_policy and dtype == torch.float32 else dtype
    return CacheLayout(len(queries), len(keys), spec.head_size, raw_dtype, quant_policy)


def load_model(
    folder: Path,
    spec: ModelSpec,
    config: EngineConfig,
    kernels: KernelSet,
    device: torch.device,
    dtype: torch.dtype,
    shard: Shard,
    *,
    calibration: list[int],
    scratch: Path,
    notify: Callable[[str], None],
    make_room: Callable[[int], None] = lambda weight_bytes: None,
    on_read: Callable[[int, int], None] = lambda done, total: None,
    wrap: Wrap = lambda linear, projections: linear,
) -> Decoder:
    """`wrap` sees each linear of the layers but the routed experts. `on_read` gets bytes done, and in all."""
    stored, done = StoredModel(folder, spec), 0
    weight_bytes = stored.weight_bytes(
        dtype.itemsize, config.quantization, shard.rank, shard.ranks, kernels.dtype.itemsize
    )
    make_room(weight_bytes)

    def count(size: int) -> None:
        nonlocal done
        done += size
        on_read(min(done // passes, total), total)

    checkpoint = Checkpoint(stored, device, dtype, kernels.dtype, count)
    passes = 2 if config.quantization == "int4" else 1  # calibration reads the weights too
    total = sum(map(checkpoint.stored_bytes, stored.projections(shard.rank, shard.ranks)))
    read: Callable[[Projection], list[Part]] = checkpoint.parts
    if config.quantization:
        has_room = shutil.disk_usage(scratch.parent).free > 4 * weight_bytes * shard.ranks * config.dp
        bits = int(config.quantization.removeprefix("int"))
        read = QuantizeOnLoad(checkpoint, bits, calibration, scratch if has_room else None)
    layout, max_length = (
        cache_layout(spec, dtype, config.quant_policy, shard),
        config.session_len or spec.trained_length,
    )
    model = Decoder(checkpoint, kernels, LinearLoader(kernels, read, wrap), layout, max_length, shard)
    for notice in stored.notices() if shard.rank == 0 else ():
        notify(notice)
    return model
