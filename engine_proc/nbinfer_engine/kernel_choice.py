"""Which kernels run: our own for the device, less those in quarantine."""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import torch

from nbinfer.config.engine import EngineConfig
from nbinfer.crash.quarantine import KERNELS, WHOLE_LIBRARY, Quarantine
from nbinfer.errors import ConfigError
from nbinfer.system.limits import cpu_threads
from nbinfer_engine.devices import kernel_family
from nbinfer_kernels import cpu, cuda, reference
from nbinfer_kernels.interface import KernelSet, KernelsUnavailable, Linear
from nbinfer_kernels.weights import Weight

if TYPE_CHECKING:
    from nbinfer_engine.kernel_monitor import KernelMonitor


@dataclass(frozen=True)
class KernelChoice:
    kernels: KernelSet
    family: str  # "triton", "cpu" or "reference"
    own: frozenset[str]  # the names in KERNELS that are not on the reference
    exact: bool  # float32 throughout

    @property
    def description(self) -> str:
        replaced = [name for name in KERNELS if name not in self.own]
        return self.kernels.name + (f"; reference for {', '.join(replaced)}" if self.own and replaced else "")


# The fields of a kernel set that each name stands for. `linear` goes by the name that its weight gives.
FIELDS = {
    "grouped_linear": ("grouped",),
    "best_outputs": ("best",),
    "add_norm": ("add_norm",),
    "rope": ("rope",),
    "silu_mul": ("silu_mul",),
    "attention": ("cache_write", "attention"),
}


def choose_kernels(
    config: EngineConfig,
    device: torch.device,
    dtype: torch.dtype,
    quarantines: list[Quarantine],
    monitor: KernelMonitor,
    notify: Callable[[str], None],
) -> KernelChoice:
    family, exact = kernel_family(config, device), dtype == torch.float32
    plain = reference.kernel_set(dtype if device.type == "cuda" else torch.float32)
    fallback = KernelChoice(plain, "reference", frozenset(), exact)
    if family == "reference":
        return fallback
    for record in quarantines:
        if record.reason:  # one without a reason is only on trial
            notify(record.notice())
    barred = {record.kernel for record in quarantines}
    if WHOLE_LIBRARY in barred:
        return fallback
    try:
        with monitor.loading_library():
            own = _own_kernels(family, config, device, dtype, notify)
    except KernelsUnavailable as error:
        if config.kernels != "auto":
            raise ConfigError(f"kernels={config.kernels!r} cannot run here. {error}") from None
        notify(f"The model runs on the reference kernels, which are many times slower. {error}")
        return fallback
    return KernelChoice(_mix(own, plain, barred), family, frozenset(KERNELS) - barred, exact)


def _own_kernels(
    family: str, config: EngineConfig, device: torch.device, dtype: torch.dtype, notify: Callable[[str], None]
) -> KernelSet:
    if family == "cpu":
        return cpu.kernel_set(exact=dtype == torch.float32, threads=cpu_threads())
    if device.type == "cpu":
        os.environ["TRITON_INTERPRET"] = "1"
        notify("Without a GPU, kernels='triton' runs in Triton's interpreter, which is only fit for tiny test models.")
    return cuda.kernel_set(dtype=dtype, device=device, deterministic=config.deterministic)


def _mix(own: KernelSet, plain: KernelSet, barred: set[str]) -> KernelSet:
    def linear(weight: Weight) -> Linear:
        return (plain if weight.kernel in barred else own).linear(weight)

    fields = [field for name in barred for field in FIELDS.get(name, ())]
    if "float_linear" in barred:
        fields.append("best")  # it must agree with `linear` to the bit
    return replace(own, linear=linear, **{field: getattr(plain, field) for field in fields})
