"""Loads a model on the transformers backend."""

from __future__ import annotations

from functools import partial
from pathlib import Path
from typing import Any

import torch

from nbinfer.errors import ModelError
from nbinfer.model import hardware
from nbinfer.model.budget import in_units, require_room
from nbinfer.model.support import choose_backend
from nbinfer_engine.backends.interface import Backend, Setup
from nbinfer_engine.loading.memory import free_memory
from nbinfer_engine.scheduling.blocks import BlockPool
from nbinfer_engine.vision.admission import mark_layers, marking_imports
from nbinfer_kernels.paging import PAGE, CacheLayout

_INSTALL = "pip install 'nbinfer[transformers]'"
_OLDEST = (5, 15)
_DEFAULT_SEQUENCES = 32
_LONGEST_PREFILL = 2048  # tokens; scoring holds the logits of all


def start_transformers(setup: Setup) -> Backend:
    load, config, device, flight_recorder, notify = (
        setup.load,
        setup.config,
        setup.device,
        setup.flight_recorder,
        setup.notify,
    )
    folder = setup.folder
    support = choose_backend(folder, config)
    gpu = _describe(device)
    dtype = getattr(torch, support.choose_dtype(config, gpu, notify))
    total = support.weight_bytes(config, gpu, dtype.itemsize, 0)
    while (free := free_memory(device)) < total / config.cache_max_entry_count and setup.ask_for_room(device):
        pass
    require_room(total, free, str(device), config, None)

    with marking_imports(flight_recorder.mark):
        try:
            import transformers

            from nbinfer_engine.backends.transformers.executor import PADDING_FACTOR, TransformersExecutor
            from nbinfer_engine.backends.transformers.images import ImageProcessor
            from nbinfer_engine.backends.transformers.loading import load_pretrained
            from nbinfer_engine.backends.transformers.trial import try_out
        except ImportError as error:
            raise ModelError(f"transformers cannot be imported ({error}). Run `{_INSTALL}`.") from None
        if tuple(map(int, transformers.__version__.split(".")[:2])) < _OLDEST:
            raise ModelError(f"transformers {transformers.__version__} is too old for this backend. Run `{_INSTALL}`.")
        model = load_pretrained(
            folder, config, device, dtype, Path(load.scratch), partial(setup.note_read, total=total), notify
        )
    mark_layers(model, flight_recorder.mark)
    abilities = try_out(model)

    sequences = max(1, (config.max_batch_size or _DEFAULT_SEQUENCES) >> load.memory_pressure)
    if not abilities.batches and sequences > 1:
        notify("This model answers differently in a padded batch, so its prompts run one after another.")
        sequences = 1
    session_len = setup.wanted_length(support.trained_length)
    # On a CPU the weights may still be mapped from their files, and then count as free.
    free = min(free_memory(device), free - total)
    affordable = int(free * config.cache_max_entry_count) // max(1, abilities.token_bytes * PADDING_FACTOR * PAGE)
    blocks = min(affordable, sequences * (session_len // PAGE + 2))
    pool = BlockPool(blocks, CacheLayout(1, 1, 1, dtype))
    if not blocks:
        raise ModelError(f"No room is left for the cache: {in_units(free)} is free on {device} beside the weights.")
    session_len = setup.fitting_length(session_len, pool)

    prefill_tokens = max(1, min(config.max_prefill_token_num, _LONGEST_PREFILL) >> load.memory_pressure)
    images = ImageProcessor(folder, model, config.trust_remote_code, flight_recorder.mark)
    switch = _rope_switch(model.config.get_text_config()) or session_len
    executor = TransformersExecutor(model, images, abilities.joins, session_len, switch, prefill_tokens)
    return Backend(
        executor,
        pool,
        sequences,
        prefill_tokens,
        session_len,
        abilities.vocab_size,
        dtype,
        abilities.token_bytes,
        f"transformers {transformers.__version__} on torch",
        {"backend": "transformers"},
    )


def _describe(device: torch.device) -> hardware.Device:
    if device.type == "cpu":
        return hardware.Device("cpu", 0, 0)
    name, capability = torch.cuda.get_device_name(device), torch.cuda.get_device_capability(device)
    return hardware.Device(str(device), 0, 0, name, capability)


def _rope_switch(settings: Any) -> int | None:
    """The length past which dynamic and long rope change their frequencies."""
    rope = getattr(settings, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":
        return rope.get("original_max_position_embeddings") or settings.max_position_embeddings
    return settings.max_position_embeddings if rope.get("rope_type") == "dynamic" else None
