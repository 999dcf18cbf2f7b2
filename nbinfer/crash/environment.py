"""Facts about this machine that bear on a crash, gathered without importing torch."""

from __future__ import annotations

import functools
import platform
import secrets
from collections.abc import Mapping
from contextlib import suppress
from datetime import UTC, datetime
from importlib import metadata
from pathlib import Path
from typing import Any

import psutil

from nbinfer._version import __version__
from nbinfer.crash_report import CrashReport

_PACKAGES = ("torch", "triton", "numpy", "tokenizers", "safetensors", "pyzmq")


def new_report(kind: str, **facts: Any) -> CrashReport:
    now = datetime.now(UTC)
    identity = f"{now:%Y%m%d-%H%M%S}-{secrets.token_hex(3)}"
    time = now.isoformat(timespec="seconds")
    return CrashReport(id=identity, time=time, kind=kind, environment=dict(describe()), **facts)


def processor_name() -> str:
    with suppress(OSError), Path("/proc/cpuinfo").open() as lines:
        for line in lines:
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.machine()


def gpu_used_bytes() -> int | None:
    """Summed over the machine's cards; None without NVIDIA's driver."""
    if nvml := _nvml():
        with suppress(nvml.NVMLError):
            return sum(
                nvml.nvmlDeviceGetMemoryInfo(part).used
                for device in _devices(nvml)
                for part in _instances(nvml, device)
            )
    return None


@functools.cache
def describe() -> Mapping[str, str]:
    facts = {
        "nbinfer": __version__,
        "python": platform.python_version(),
        "system": f"{platform.system()} {platform.release()} {platform.machine()}",
        "processor": processor_name(),
        "memory": f"{psutil.virtual_memory().total / 2**30:.1f} GiB",
    }
    for package in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            facts[package] = metadata.version(package)
    if nvml := _nvml():
        with suppress(nvml.NVMLError):
            facts["driver"] = str(nvml.nvmlSystemGetDriverVersion())
            facts["gpus"] = ", ".join(str(nvml.nvmlDeviceGetName(device)) for device in _devices(nvml))
    return facts


@functools.cache
def _nvml() -> Any:
    import pynvml

    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:
        return None
    return pynvml


def _devices(nvml: Any) -> list[Any]:
    return [nvml.nvmlDeviceGetHandleByIndex(index) for index in range(nvml.nvmlDeviceGetCount())]


def _instances(nvml: Any, device: Any) -> list[Any]:
    """Under MIG, only the instances that we may use tell their memory."""
    instances = []
    with suppress(nvml.NVMLError):
        for index in range(nvml.nvmlDeviceGetMaxMigDeviceCount(device)):
            with suppress(nvml.NVMLError):
                instances.append(nvml.nvmlDeviceGetMigDeviceHandleByIndex(device, index))
    return instances or [device]
