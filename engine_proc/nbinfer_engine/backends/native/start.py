"""Loads a model on the native backend."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import torch

from nbinfer.model.layers.mlp import Experts
from nbinfer.model.layers.scope import Scope
from nbinfer.model.spec import ModelSpec
from nbinfer.model.stored import StoredModel
from nbinfer.protocol.messages import RECORDING
from nbinfer_engine.backends.interface import Backend, Setup
from nbinfer_engine.backends.native.executor import NativeExecutor
from nbinfer_engine.backends.native.graphs import (
    LARGEST_CPU_BATCH,
    DecodeGraphs,
    Recorder,
    cuda_recorder,
    record_on_cpu,
    without_graphs_notice,
)
from nbinfer_engine.devices import choose_dtype, ensure_triton_cache
from nbinfer_engine.diagnostics.kernel_check import KernelCheck
from nbinfer_engine.diagnostics.kernel_choice import KernelChoice, choose_kernels
from nbinfer_engine.distributed.group import TensorParallelGroup
from nbinfer_engine.loading.load import load_model
from nbinfer_engine.loading.memory import MemoryPlan
from nbinfer_engine.models.adapters import Adapters
from nbinfer_engine.scheduling.scheduler import MOST_DRAFT_TOKENS
from nbinfer_engine.vision.prompts import ImagePrompts

_GRAPH_TOLERANCE = 0.05  # where cuBLAS may choose other kernels under capture


def start_native(setup: Setup, spec: ModelSpec) -> Backend:
    load, config, device, notify = setup.load, setup.config, setup.device, setup.notify
    config.session_len = setup.wanted_length(spec.trained_length)
    dtype = choose_dtype(config, spec, device, notify)
    ranks = TensorParallelGroup(load, config, device, setup.flight_recorder, setup.monitor)
    cache_dtype = torch.float16 if config.quant_policy and dtype == torch.float32 else dtype
    scope = spec.scope(load.rank, config.tp, cache_dtype, config.quant_policy)
    choice = _agree_on_kernels(setup, ranks, dtype)
    kernels = setup.monitor.watch(choice)
    adapters = Adapters(kernels, device, Path(load.adapter_copies) if load.adapter_copies else None)
    # An earlier engine of this pipeline has checked these very kernels, and a restart should be quick.
    if load.checked_for != setup.platform:
        kernels = KernelCheck(kernels, choice, setup.flight_recorder, device, notify).run(spec.trials(scope))

    images = None
    if spec.sees_images and not load.rank:
        images = ImagePrompts(setup.folder, spec, config, device, kernels.dtype, setup.flight_recorder.mark, notify)
    memory = MemoryPlan(spec, scope, device, kernels.dtype, config, load.memory_pressure)
    # On a CPU, all that load now draw on the same memory. Replicas do so together only at the first start.
    sharers = config.tp * (1 if load.session_len else config.dp) if device.type == "cpu" else 1
    model = load_model(
        StoredModel(setup.folder, spec),
        scope,
        config,
        kernels,
        device,
        dtype,
        all_reduce=ranks.all_reduce,
        calibration=load.calibration,
        scratch=Path(load.scratch),
        notify=notify,
        make_room=lambda size: memory.make_room(size * sharers, setup.ask_for_room),
        on_read=setup.note_read,
        wrap=adapters.wrap,
    )
    setup.monitor.synchronize = False
    for text in [*choice.notices, *_speed_notices(setup, spec, choice)]:
        notify(text)

    cache, pool = memory.allocate_cache(ranks.least, images.reserved_bytes if images else 0)
    session_len = setup.fitting_length(config.session_len, pool, " or set quant_policy=8 or 4")
    executor = NativeExecutor(model, cache, adapters, ranks)
    if images:
        executor.admit_images = partial(images.admit, model.ropes[0].table, session_len)
    if recorder := _recorder(setup, spec, scope, choice, pool.has_states):
        executor.graphs = _record_steps(setup, executor, recorder, memory.sequences, session_len)
    if all(map(choice.is_own, ("quant_linear", "float_linear"))):
        torch.set_num_threads(1)  # torch's idle threads spin, and would take the cores from the kernels' pool
    limits, token_bytes = (memory.sequences, memory.prefill_tokens, session_len), memory.token_bytes
    resolved = {"backend": "native", "kernels": choice.family}
    return Backend(executor, pool, *limits, spec.vocab_size, dtype, token_bytes, choice.description, resolved)


def _agree_on_kernels(setup: Setup, ranks: TensorParallelGroup, dtype: torch.dtype) -> KernelChoice:
    if setup.device.type == "cuda":
        ensure_triton_cache(Path(setup.load.scratch))
    platforms = ranks.gather(setup.platform)
    quarantines = [record for record in setup.load.quarantines if record.platform in platforms]
    choice = choose_kernels(setup.config, setup.device, dtype, quarantines, setup.monitor, setup.notify)
    ranks.require_alike(dtype, choice.family)
    return choice


def _speed_notices(setup: Setup, spec: ModelSpec, choice: KernelChoice) -> Iterator[str]:
    config, device = setup.config, setup.device
    is_quantized = (spec.format != "hf" or config.quantization) and choice.implementation("quant_linear") == "own"
    is_old = device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 0)
    if is_old and is_quantized and config.deterministic and config.dtype != "float32":
        yield (
            f"On the {torch.cuda.get_device_name(device)}, a lone request is multiplied as a whole batch would be, so "
            "that its tokens are always the same. For chat, deterministic=False should be much faster."
        )


def _record_steps(
    setup: Setup,
    executor: NativeExecutor,
    recorder: Recorder,
    sequences: int,
    session_len: int,
) -> DecodeGraphs:
    step, cache, config, device = executor.plain_step, executor.cache, setup.config, setup.device
    if device.type != "cuda":
        return DecodeGraphs(step, cache, LARGEST_CPU_BATCH, session_len, device, recorder, setup.injector, padded=False)
    rows = sequences + min(sequences * config.speculative_tokens, MOST_DRAFT_TOKENS)
    tolerance = 0 if config.deterministic else _GRAPH_TOLERANCE
    # A capture that fails leaves torch's allocator unsound, so it ends this engine, and the next does without graphs.
    setup.flight_recorder.enter(RECORDING)
    graphs = DecodeGraphs(
        step, cache, rows, session_len, device, recorder, setup.injector, True, tolerance, setup.notify
    )
    torch.cuda.synchronize()
    setup.flight_recorder.enter("load")
    return graphs


def _recorder(setup: Setup, spec: ModelSpec, scope: Scope, choice: KernelChoice, has_states: bool) -> Recorder | None:
    used = {trial.operation for trial in spec.trials(scope)}
    used |= {"grouped_linear" for part in spec.parts if isinstance(part, Experts)}
    if not choice.can_be_recorded(used) or setup.config.eager_mode or setup.load.synchronous:
        return None
    if setup.config.tp == 1 and choice.family == "cpu":
        return partial(record_on_cpu, has_states=has_states)
    if setup.device.type != "cuda":
        return None
    if setup.load.without_graphs:
        setup.notify(without_graphs_notice("The engine crashed with them; pipe.restart() tries them again."))
        return None
    if setup.config.tp > 1:
        setup.notify("With tp, steps run without CUDA graphs, which slows small batches. eager_mode=True accepts that.")
        return None
    return cuda_recorder()
