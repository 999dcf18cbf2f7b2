"""From a model's folder to one rank's decoder."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from pathlib import Path

import torch

from nbinfer.config.engine import EngineConfig
from nbinfer.model.projection import Projection
from nbinfer.model.spec import ModelSpec
from nbinfer_engine.checkpoints.linears import LinearLoader, read_weights
from nbinfer_engine.checkpoints.on_load import QuantizeOnLoad
from nbinfer_engine.checkpoints.reader import Checkpoint
from nbinfer_engine.models.decoder import Decoder
from nbinfer_engine.models.shard import Shard
from nbinfer_kernels.interface import KernelSet, Linear
from nbinfer_kernels.paging import CacheLayout

Wrap = Callable[[Linear, Sequence[Projection]], Linear]


def cache_layout(spec: ModelSpec, dtype: torch.dtype, quant_policy: int, shard: Shard) -> CacheLayout:
    raw_dtype = torch.float16 if quant_policy and dtype == torch.float32 else dtype
    return CacheLayout(spec.heads, spec.kv_heads, spec.head_size, raw_dtype, quant_policy)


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
    checkpoint = Checkpoint(folder, spec, device, dtype, kernels.dtype, on_read)
    make_room(checkpoint.loaded_bytes(config.quantization))
    weights = read_weights(checkpoint)
    if config.quantization:
        weights = QuantizeOnLoad(checkpoint, config.quantization, calibration, scratch, notify)
    loader = LinearLoader(kernels, weights)

    def load_linear(*projections: Projection) -> Linear:
        linear = loader(*projections)
        return linear if projections[0].name == "lm_head" else wrap(linear, projections)

    layout = cache_layout(spec, dtype, config.quant_policy, shard)
    model = Decoder(checkpoint, kernels, load_linear, layout, config.session_len or spec.trained_length)
    checkpoint.report_unused(notify)
    return model
