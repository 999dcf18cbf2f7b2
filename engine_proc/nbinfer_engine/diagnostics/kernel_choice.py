"""Which kernels run. Each takes the highest rung of the ladder that has it and that no quarantine bars."""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import torch

from nbinfer.config.engine import EngineConfig
from nbinfer.errors import ConfigError
from nbinfer.model.hardware import slower_kernels_notice
from nbinfer.protocol.quarantine import FALLBACKS, KERNELS, RUNGS, WHOLE_LIBRARY, Quarantine
from nbinfer.system.limits import cpu_threads
from nbinfer_engine.devices import kernel_family
from nbinfer_kernels import cpu, cuda, plain, reference
from nbinfer_kernels.interface import KernelSet, KernelsUnavailable

if TYPE_CHECKING:
    from nbinfer_engine.diagnostics.kernel_monitor import KernelMonitor

# The fields of a kernel set that each name stands for. `linear` goes by the name that its weight gives.
FIELDS = {
    "grouped_linear": ("grouped",),
    "best_outputs": ("best",),
    "add_norm": ("add_norm",),
    "rope": ("rope",),
    "silu_mul": ("silu_mul",),
    "attention": ("cache_write", "attention"),
}
_UNTILED = ("best_outputs", "add_norm", "rope", "silu_mul")
_OWN_RUNGS = ("own", "spare")


@dataclass(frozen=True)
class KernelChoice:
    family: str  # "triton", "cpu", "torch" or "reference"
    sets: dict[str, KernelSet]  # by rung, the highest first
    quarantines: list[Quarantine]

    def rung(self, name: str) -> str:
        return self._rungs(name)[0]

    def fallback(self, name: str) -> str:
        """The rung below the kernel's own; empty under the last."""
        return [*self._rungs(name), ""][1]

    def set_of(self, name: str) -> KernelSet:
        return self.sets[self.rung(name)]

    def is_own(self, name: str) -> bool:
        return self.rung(name) in _OWN_RUNGS

    @property
    def kernels(self) -> KernelSet:
        fields = {field: getattr(self.set_of(name), field) for name, names in FIELDS.items() for field in names}
        if self.rung("float_linear") != self.rung("best_outputs"):  # they must agree to the bit
            fields["best"] = None
        first = next(iter(self.sets.values()))
        return replace(first, linear=lambda weight: self.set_of(weight.kernel).linear(weight), **fields)

    @property
    def description(self) -> str:
        first, *lower = self.sets
        replaced = {rung: [name for name in KERNELS if self.rung(name) == rung] for rung in lower}
        exceptions = [f"{FALLBACKS[rung]} for {', '.join(names)}" for rung, names in replaced.items() if names]
        return "; ".join([self.sets[first].name, *exceptions])

    @property
    def notices(self) -> list[str]:
        """One for each kernel in quarantine, however many rungs it has fallen. One on trial has no reason yet."""
        ranked = sorted(self.quarantines, key=lambda record: RUNGS.index(record.fallback))
        return [record.notice() for record in {record.kernel: record for record in ranked if record.reason}.values()]

    def _rungs(self, name: str) -> list[str]:
        fallen = max((RUNGS.index(record.fallback) for record in self.quarantines if record.kernel == name), default=0)
        return [rung for rung in RUNGS[fallen:] if rung in self.sets and not (rung == "spare" and name in _UNTILED)]


def choose_kernels(
    config: EngineConfig,
    device: torch.device,
    dtype: torch.dtype,
    quarantines: list[Quarantine],
    monitor: KernelMonitor,
    notify: Callable[[str], None],
) -> KernelChoice:
    family, own = kernel_family(config, device), {}
    if family == "reference":
        return KernelChoice(family, {"reference": reference.kernel_set(_computed_in(dtype, device))}, [])
    if family == "torch":
        quarantines = [record for record in quarantines if record.fallback == "reference"]
    elif WHOLE_LIBRARY not in {record.kernel for record in quarantines}:
        try:
            with monitor.loading_library():
                own = _own_kernels(family, config, device, dtype, notify)
        except KernelsUnavailable as error:
            if config.kernels != "auto":
                raise ConfigError(f"kernels={config.kernels!r} cannot run here. {error}") from None
            notify(slower_kernels_notice(str(error)))
    dtype = own["own"].dtype if own else _computed_in(dtype, device)
    deterministic = config.deterministic or device.type == "cpu"
    lower = {
        "torch": plain.kernel_set(dtype=dtype, device=device, deterministic=deterministic),
        "reference": reference.kernel_set(dtype),
    }
    return KernelChoice(family if own else "torch", own | lower, quarantines)


def _computed_in(dtype: torch.dtype, device: torch.device) -> torch.dtype:
    return dtype if device.type == "cuda" else torch.float32


def _own_kernels(
    family: str, config: EngineConfig, device: torch.device, dtype: torch.dtype, notify: Callable[[str], None]
) -> dict[str, KernelSet]:
    if family == "cpu":
        return {"own": cpu.kernel_set(exact=dtype == torch.float32, threads=cpu_threads())}
    if device.type == "cpu":
        os.environ["TRITON_INTERPRET"] = "1"
        notify("Without a GPU, kernels='triton' runs in Triton's interpreter, which is only fit for tiny test models.")
    return {
        rung: cuda.kernel_set(dtype=dtype, device=device, deterministic=config.deterministic, spare=rung == "spare")
        for rung in _OWN_RUNGS
    }
