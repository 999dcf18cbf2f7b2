"""python -m nbinfer_engine.diagnostics.doctor: the throwaway process in which `nbinfer doctor` tries kernels."""

from __future__ import annotations

import faulthandler
import os
import sys
from collections.abc import Callable, Iterator
from operator import methodcaller

import msgspec
import torch
from torch import Tensor

from nbinfer.config.engine import EngineConfig
from nbinfer.crash.flight_recorder import FlightRecorder
from nbinfer.errors import ConfigError
from nbinfer.system.processes import anonymous_file, forbid_core_dumps, make_disposable
from nbinfer.tools.doctor import Event, KernelResult, Prepared, TrialOrder, Trying
from nbinfer_engine.devices import choose_device, describe_platform, kernel_family
from nbinfer_engine.diagnostics.failures import BrokenKernel
from nbinfer_engine.diagnostics.injector import Injector
from nbinfer_engine.diagnostics.kernel_check import ATTENTION_STEPS, error_limit
from nbinfer_engine.diagnostics.kernel_choice import choose_kernels
from nbinfer_engine.diagnostics.kernel_monitor import KernelMonitor
from nbinfer_kernels import reference
from nbinfer_kernels.interface import KernelSet
from nbinfer_kernels.paging import CacheLayout
from nbinfer_kernels.trials import KernelHarness, relative_error

_WIDTH = 256
_ROW_COUNTS = (1, 5, 40)  # one row, a few and many are multiplied in different ways


def main() -> None:
    order = msgspec.json.decode(sys.argv[1], type=TrialOrder)
    make_disposable(order.parent_pid)
    forbid_core_dumps()
    faulthandler.enable(all_threads=False)
    with torch.inference_mode(), open(order.events, "wb") as pipe:
        for event in _examine(order):
            pipe.write(msgspec.json.encode(event) + b"\n")
            pipe.flush()
    os._exit(0)  # tearing down in order can hang on a poisoned CUDA context


def _examine(order: TrialOrder) -> Iterator[Event]:
    notices: list[str] = []
    try:
        device, facts, sets = _load_kernels(order, notices.append)
    except (ConfigError, BrokenKernel) as error:
        yield Prepared({}, [*notices, str(error)])
        yield from (KernelResult(name, "unavailable", "see the notices") for name in order.kernels)
        return
    yield Prepared(facts, notices)
    for name in order.kernels:
        for event in _try_kernel(name, sets, device):
            yield event
            # A failed kernel may have damaged the process, so the next one gets a new one.
            if isinstance(event, KernelResult) and event.status != "ok":
                return


def _load_kernels(
    order: TrialOrder, notify: Callable[[str], None]
) -> tuple[torch.device, dict[str, str], dict[torch.dtype, KernelSet]]:
    config = EngineConfig(device=order.device, kernels=order.family)
    device = choose_device(config, notify)
    config.kernels = kernel_family(config, device)  # "auto" would fall back on plain torch, and pass
    with anonymous_file() as file:
        words = FlightRecorder(file.fileno())
    injector = Injector(words, order.faults)
    injector.device = str(device)
    injector.reach("load")
    monitor = KernelMonitor(words, injector, device)
    dtypes = [torch.float16, torch.float32]
    if device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0):
        dtypes.append(torch.bfloat16)
    sets = {dtype: monitor.watch(choose_kernels(config, device, dtype, [], monitor, notify)) for dtype in dtypes}
    return device, describe_platform(config, device).facts | {"kernels": sets[torch.float16].name}, sets


def _try_kernel(name: str, sets: dict[torch.dtype, KernelSet], device: torch.device) -> Iterator[Event]:
    errors = []
    for dtype, kernels in sets.items():
        for variant, trial in _trials(name, dtype).items():
            limit = error_limit(kernels, _layout(dtype, 4) if variant == "quant_policy=4" else None)
            case = ", ".join(filter(None, [str(dtype).removeprefix("torch."), variant]))
            yield Trying(name, case)
            try:
                actual = trial(KernelHarness(kernels, device))
                errors.append(relative_error(actual, trial(KernelHarness(reference.kernel_set(kernels.dtype), device))))
            except Exception as error:
                cause = str(error) if isinstance(error, BrokenKernel) else f"{type(error).__name__}: {error}"
                yield KernelResult(name, "error", f"{cause.splitlines()[0]} ({case})")
                return
            if errors[-1] > limit:
                yield KernelResult(name, "wrong", f"off by {errors[-1]:.2g}, where {limit} is allowed ({case})")
                return
    yield KernelResult(name, "ok", f"{len(errors)} trials, largest relative error {max(errors):.1e}")


def _layout(dtype: torch.dtype, bits: int) -> CacheLayout:
    return CacheLayout(4, 2, 64, torch.float16 if bits and dtype == torch.float32 else dtype, bits)


def _trials(name: str, dtype: torch.dtype) -> dict[str, Callable[[KernelHarness], Tensor]]:
    def multiply(draw: str, *form: object) -> Callable[[KernelHarness], Tensor]:
        return lambda trials: trials.linear(getattr(trials, draw)(_WIDTH, _WIDTH, *form, bias=True), _ROW_COUNTS)

    by_kernel: dict[str, dict[str, Callable[[KernelHarness], Tensor]]] = {
        "quant_linear": {f"int{bits} weights": multiply("quant_weight", bits, 128) for bits in (4, 8)},
        "float_linear": {"": multiply("float_weight", dtype)},
        "fp8_linear": {"": multiply("fp8_weight", 128)},
        "codebook_linear": {"": multiply("codebook_weight", 8, 256, 16)},
        "grouped_linear": {
            "": methodcaller("grouped", methodcaller("quant_weight", 64, _WIDTH, 4, 128), 4, _ROW_COUNTS, 2)
        },
        "best_outputs": {"": lambda trials: trials.best(trials.float_weight(2048, _WIDTH, dtype), 3, 4)},
        "add_norm": {"": methodcaller("add_norm", 3, _WIDTH)},
        "rope": {"": methodcaller("rope", 3, _layout(dtype, 0), normed=True)},
        "silu_mul": {"": methodcaller("silu_mul", 3, _WIDTH)},
        "attention": {
            f"quant_policy={bits}": methodcaller("attention", _layout(dtype, bits), ATTENTION_STEPS)
            for bits in (0, 8, 4)
        },
    }
    return by_kernel[name]


if __name__ == "__main__":
    main()
