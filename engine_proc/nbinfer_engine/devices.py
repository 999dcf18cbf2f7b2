"""Choosing the device and the float type."""

from __future__ import annotations

import hashlib
import os
import re
import shutil
from collections.abc import Callable
from contextlib import suppress
from importlib import metadata
from pathlib import Path

import torch

import nbinfer_kernels
from nbinfer._version import __version__
from nbinfer.config.engine import EngineConfig
from nbinfer.crash.environment import gpu_used_bytes, processor_name
from nbinfer.crash.flight_recorder import Platform
from nbinfer.errors import ConfigError
from nbinfer.model import hardware
from nbinfer.model.spec import ModelSpec

_TRITON_CACHE_BYTES = 100 << 20


def choose_device(config: EngineConfig, notify: Callable[[str], None]) -> torch.device:
    if hardware.wants_cpu(config):
        return torch.device("cpu")
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if config.device == "auto" and not gpus:
        if gpu_used_bytes() is not None:
            notify(
                f"This machine has an NVIDIA driver, but torch {torch.__version__} finds no GPU, so the model runs on "
                "the CPU, which is slower. Install a CUDA build of torch and check CUDA_VISIBLE_DEVICES, or set "
                "device='cpu'."
            )
        return torch.device("cpu")
    index = hardware.first_card(config)
    if index >= gpus:
        raise ConfigError(
            f"device={config.device!r} does not exist: torch {torch.__version__} finds {gpus} CUDA devices. "
            "Choose another, or device='auto'."
        )
    if not _is_built_for(*torch.cuda.get_device_capability(index)):
        problem = (
            f"This build of torch {torch.__version__} has no code for the {torch.cuda.get_device_name(index)}. Choose "
            "another GPU, or install a build for an older CUDA."
        )
        if config.device != "auto":
            raise ConfigError(problem)
        notify(f"The model runs on the CPU, which is slower. {problem}")
        return torch.device("cpu")
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


def _is_built_for(major: int, minor: int) -> bool:
    """Machine code runs on later GPUs of its generation, and PTX on all later ones. AMD's have other names."""
    built = re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(torch.cuda.get_arch_list()))
    usable = ((int(a), int(b)) <= (major, minor) and (kind == "compute" or int(a) == major) for kind, a, b in built)
    return not built or any(usable)


def choose_dtype(
    config: EngineConfig, spec: ModelSpec, device: torch.device, notify: Callable[[str], None]
) -> torch.dtype:
    model, capability = "CPU", None
    if device.type == "cuda":
        model, capability = torch.cuda.get_device_name(device), torch.cuda.get_device_capability(device)
    return getattr(torch, hardware.choose_dtype(config, spec.dtype, model, capability, notify))


def kernel_family(config: EngineConfig, device: torch.device) -> str:
    return hardware.kernel_family(config, device.type == "cuda")


def describe_platform(config: EngineConfig, device: torch.device) -> Platform:
    """The key changes with anything that could cure a kernel: the device, a version, or the kernels' own files."""
    family = kernel_family(config, device)
    facts = {"device": processor_name()}
    versions = f"nbinfer {__version__}, torch {torch.__version__}"
    if device.type == "cuda":
        capability = "sm_{}{}".format(*torch.cuda.get_device_capability(device))
        facts = {"device": f"{torch.cuda.get_device_name(device)} ({capability})", "cuda": str(torch.version.cuda)}
    if family == "triton":
        versions += "".join(f", Triton {found.version}" for found in metadata.distributions(name="triton"))
    digest = hashlib.sha256()
    for path in sorted(Path(nbinfer_kernels.__file__).parent.rglob("*")):
        if path.suffix in (".py", ".so"):
            digest.update(path.read_bytes())
    return Platform(f"{facts['device']}; {versions}; {family} kernels, build {digest.hexdigest()[:8]}", facts)


def ensure_triton_cache(scratch: Path) -> None:
    """Triton cannot run a kernel that it cannot store, so a full or read-only home sends it to `scratch`."""
    usual = Path(os.environ.get("TRITON_HOME") or Path.home()) / ".triton" / "cache"
    folder = Path(os.environ.get("TRITON_CACHE_DIR") or usual)
    with suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
        if os.access(folder, os.W_OK) and shutil.disk_usage(folder).free > _TRITON_CACHE_BYTES:
            return
    os.environ["TRITON_CACHE_DIR"] = str(scratch / "triton")
