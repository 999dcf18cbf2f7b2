"""python -m nbinfer_engine.diagnostics.doctor: the throwaway process in which `nbinfer doctor` tries kernels."""

from __future__ import annotations

import faulthandler
import os
import sys
from collections.abc import Callable

import msgspec
import torch

from nbinfer.config.engine import EngineConfig
from nbinfer.crash.flight_recorder import FlightRecorder
from nbinfer.errors import ConfigError
from nbinfer.system.processes import anonymous_file, answer_parent, forbid_core_dumps, make_disposable
from nbinfer.tools.doctor import DoctorRequest, Event, KernelResult, KernelsLoaded, TrialStarted
from nbinfer_engine.devices import choose_device, describe_platform, kernel_family
from nbinfer_engine.diagnostics.failures import BrokenKernel
from nbinfer_engine.diagnostics.injector import Injector
from nbinfer_engine.diagnostics.kernel_choice import choose_kernels
from nbinfer_engine.diagnostics.kernel_monitor import KernelMonitor
from nbinfer_kernels import reference
from nbinfer_kernels.interface import KernelSet
from nbinfer_kernels.operations import OPERATIONS, Trial
from nbinfer_kernels.paging import CacheLayout, DeltaShape
from nbinfer_kernels.trials import KernelHarness, error_limit, largest_error


def main() -> None:
    request = msgspec.json.decode(sys.argv[1], type=DoctorRequest)
    make_disposable(request.parent_pid)
    forbid_core_dumps()
    faulthandler.enable(all_threads=False)
    _examine(request)
    os._exit(0)  # tearing down in order can hang on a poisoned CUDA context


def _tell(event: Event) -> None:
    answer_parent(msgspec.to_builtins(event))


@torch.inference_mode()
def _examine(request: DoctorRequest) -> None:
    notices: list[str] = []
    try:
        device, facts, sets = _load_kernels(request, notices.append)
    except (ConfigError, BrokenKernel) as error:
        _tell(KernelsLoaded({}, [*notices, str(error)]))
        for name in request.kernels:
            _tell(KernelResult(name, "unavailable", "see the notices"))
        return
    _tell(KernelsLoaded(facts, notices))
    for name in request.kernels:
        _tell(result := _try_kernel(name, sets, device))
        if result.status != "ok":  # it may have damaged the process, so the next kernel gets a new one
            return


def _load_kernels(
    request: DoctorRequest, notify: Callable[[str], None]
) -> tuple[torch.device, dict[str, str], dict[torch.dtype, KernelSet]]:
    config = EngineConfig(device=request.device, kernels=request.family)
    device = choose_device(config, notify)
    config.kernels = kernel_family(config, device)  # "auto" would fall back on plain torch, and pass
    with anonymous_file() as file:
        flight_recorder = FlightRecorder(file.fileno())
    injector = Injector(flight_recorder, request.faults)
    injector.device = str(device)
    injector.reach("load")
    monitor = KernelMonitor(flight_recorder, injector, device)
    dtypes = [torch.float16, torch.float32]
    if device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0):
        dtypes.append(torch.bfloat16)
    sets = {dtype: monitor.watch(choose_kernels(config, device, dtype, [], monitor, notify)) for dtype in dtypes}
    return device, describe_platform(config, device).facts | {"kernels": sets[torch.float16].name}, sets


def _try_kernel(name: str, sets: dict[torch.dtype, KernelSet], device: torch.device) -> KernelResult:
    errors = []
    for dtype, kernels in sets.items():
        for variant, bits in OPERATIONS[name].variants.items():
            trial = _sample_trial(name, dtype, bits)
            limit = error_limit(kernels, trial)
            case = ", ".join(filter(None, [str(dtype).removeprefix("torch."), variant]))
            _tell(TrialStarted(name, case))
            try:
                results = KernelHarness(kernels, device).run(trial)
                expected = KernelHarness(reference.kernel_set(kernels.dtype), device, thorough=False).run(trial)[0]
                errors.append(largest_error(results, expected))
            except Exception as error:
                cause = str(error) if isinstance(error, BrokenKernel) else f"{type(error).__name__}: {error}"
                return KernelResult(name, "error", f"{cause.splitlines()[0]} ({case})")
            if errors[-1] > limit:
                return KernelResult(name, "wrong", f"off by {errors[-1]:.2g}, where {limit} is allowed ({case})")
    return KernelResult(name, "ok", f"{len(errors)} trials, largest relative error {max(errors):.1e}")


def _sample_trial(name: str, dtype: torch.dtype, bits: int) -> Trial:
    """No model is at hand, so the shapes are made up."""
    layout = CacheLayout(4, 2, 64, torch.float16 if bits and dtype == torch.float32 else dtype, bits)
    delta = DeltaShape(1, 2, 32, 32)
    return Trial(name, width=256, layout=layout, normed=True, bits=bits, taps=4, bias=True, silu=True, delta=delta)


if __name__ == "__main__":
    main()
