"""Each process's part of the machine."""

from __future__ import annotations

import os

import torch
from msgspec.structs import replace

from nbinfer.config.engine import EngineConfig
from nbinfer.model.hardware import first_card
from nbinfer.protocol.messages import Load
from nbinfer.system.limits import cpu_threads


def take_place(load: Load) -> Load:
    """Ranks, then replicas, take the GPUs in order from `device`. All share the threads, and a CPU's memory."""
    config = EngineConfig(**load.config)
    processes, place = config.tp * config.dp, load.replica * config.tp + load.rank
    if processes == 1:
        return load
    os.environ["NBINFER_THREADS"] = str(max(1, cpu_threads() // processes))
    kind = config.device.partition(":")[0]
    if kind == "cuda" or (kind == "auto" and config.kernels != "cpu" and torch.cuda.is_available()):
        return replace(load, config=load.config | {"device": f"cuda:{first_card(config) + place}"})
    return replace(load, config=load.config | {"cache_max_entry_count": config.cache_max_entry_count / processes})
