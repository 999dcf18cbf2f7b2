"""From a Load message to an engine that is ready to step."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import torch

from nbinfer.config.engine import EngineConfig
from nbinfer.crash.last_words import LastWords
from nbinfer.model.spec import read_spec
from nbinfer.protocol import Load, Ready, Settings, Task
from nbinfer.system.limits import cpu_threads
from nbinfer_engine.adapters import Adapters
from nbinfer_engine.checkpoints.load import cache_layout, load_model
from nbinfer_engine.devices import choose_device, choose_dtype, describe_platform, ensure_triton_cache
from nbinfer_engine.graphs import LARGEST_TAPE, DecodeGraphs, cuda_recorder, tape_recorder
from nbinfer_engine.injector import Injector
from nbinfer_engine.kernel_check import KernelCheck
from nbinfer_engine.kernel_choice import choose_kernels
from nbinfer_engine.kernel_monitor import KernelMonitor
from nbinfer_engine.logit_rules import LogitRules
from nbinfer_engine.memory import MemoryPlan
from nbinfer_engine.native import NativeExecutor
from nbinfer_engine.ranks.group import Ranks
from nbinfer_engine.runner import Runner
from nbinfer_engine.scheduler import Scheduler
from nbinfer_engine.sequence import Sequence
from nbinfer_kernels.paging import PAGE


@dataclass
class Engine:
    scheduler: Scheduler
    runner: Runner
    monitor: KernelMonitor
    ready: Ready
    shares_prefixes: bool
    settings: dict[int, Settings] = field(default_factory=dict)  # by the keys that Run gives them

    def add(self, task: Task) -> Sequence:
        """Raises RowFailed."""
        sequence = self.runner.executor.admit(task)
        if not (self.shares_prefixes or task.shares_prefix):
            sequence.table.salt = None
        self.scheduler.add(sequence)
        return sequence


def start(
    load: Load,
    words: LastWords,
    injector: Injector,
    notify: Callable[[str], None],
    ask_for_room: Callable[[torch.device], bool],
) -> Engine:
    config = EngineConfig(**load.config)
    spec = read_spec(Path(load.folder), config.hf_overrides)
    config.session_len = session_len = load.session_len or config.session_len or spec.trained_length
    torch.set_num_threads(cpu_threads())
    device = choose_device(config, notify)
    dtype = choose_dtype(config, spec, device, notify)
    platform = describe_platform(config, device)
    words.platform.set(platform)
    injector.device, injector.settings = str(device), load.config
    injector.reach("load")

    if device.type == "cuda":
        ensure_triton_cache(Path(load.scratch))
    monitor = KernelMonitor(words, injector, device)
    ranks = Ranks(load, config, device, words, monitor)
    layout = cache_layout(spec, dtype, config.quant_policy, ranks.shard)
    platforms = ranks.gather(platform.key)
    quarantines = [record for record in load.quarantines if record.platform in platforms]
    choice = choose_kernels(config, device, dtype, quarantines, monitor, notify)
    ranks.require_alike(dtype, choice.family)
    kernels = monitor.watch(choice)
    adapters = Adapters(kernels, device)
    # An earlier engine of this pipeline has checked these very kernels, and a restart should be quick.
    if load.checked_for != platform.key:
        kernels = KernelCheck(kernels, choice, words, device).run(spec, layout)

    def on_read(done: int, total: int) -> None:
        words.loaded.set((min(done, total), total))
        words.mark()

    memory = MemoryPlan(spec, layout, device, kernels.dtype, config, load.memory_pressure)
    model = load_model(
        Path(load.folder),
        spec,
        config,
        kernels,
        device,
        dtype,
        ranks.shard,
        calibration=load.calibration,
        scratch=Path(load.scratch),
        notify=notify,
        make_room=lambda size: memory.make_room(size * (config.tp if device.type == "cpu" else 1), ask_for_room),
        on_read=on_read,
        wrap=adapters.wrap,
    )
    monitor.synchronize = False

    cache, pool = memory.allocate_cache(ranks.least)
    if pool.longest_sequence < session_len and not load.session_len:
        session_len = pool.longest_sequence
        notify(
            f"The cache has room for {session_len} tokens, so session_len is cut to that. For more, raise "
            "cache_max_entry_count or set quant_policy=8 or 4."
        )
    executor, rules = (
        NativeExecutor(model, cache, adapters, ranks),
        LogitRules(words, Path(load.folder), spec.vocab_size, config.trust_remote_code),
    )
    runner = Runner(executor, rules, sample_rows_apart=device.type == "cpu" or config.deterministic)
    # The reference attention reads its tables on the host, which a graph cannot do.
    records = "attention" in choice.own and not (config.eager_mode or load.synchronous)
    if records and config.tp == 1 and (device.type == "cuda" or choice.family == "cpu"):
        on_gpu = device.type == "cuda"
        rows, recorder = (memory.sequences, cuda_recorder()) if on_gpu else (LARGEST_TAPE, tape_recorder(injector))
        executor.graphs = DecodeGraphs(executor.plain_step, layout, rows, session_len, device, recorder)
    elif records and device.type == "cuda":
        notify("With tp, steps run without CUDA graphs, which slows small batches. eager_mode=True ends this notice.")
    if {"quant_linear", "float_linear"} <= choice.own:
        torch.set_num_threads(1)  # torch's idle threads spin, and would take the cores from the kernels' pool

    resolved = {
        "device": str(device),
        "dtype": str(dtype).removeprefix("torch."),
        "backend": "native",
        "kernels": choice.family,
        "session_len": session_len,
        "max_batch_size": memory.sequences,
    }
    token_bytes = cache[:, 0].nbytes // PAGE
    ready = Ready(resolved, platform.key, choice.description, token_bytes, pool.longest_sequence)
    scheduler = Scheduler(pool, memory.sequences, memory.prefill_tokens, config.speculative_tokens)
    return Engine(scheduler, runner, monitor, ready, config.enable_prefix_caching)
