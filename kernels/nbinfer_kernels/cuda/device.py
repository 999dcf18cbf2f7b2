"""What the launchers need to know about the GPU, and whether Triton can run on it at all."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from nbinfer_kernels.interface import KernelsUnavailable

OLDEST_CAPABILITY = 75
_OLDEST_TRITON = (3, 6)
_FALLBACK = 'or use kernels="torch", which is slower'


@dataclass(frozen=True)
class DeviceProperties:
    capability: int  # 89 for sm_89
    multiprocessors: int
    interpreted: bool = False

    @property
    def name(self) -> str:
        return "interpreter" if self.interpreted else f"sm_{self.capability}"

    @property
    def has_bfloat16(self) -> bool:
        return self.capability >= 80 and not self.interpreted

    def has_tensor_cores_for(self, dtype: torch.dtype) -> bool:
        """Triton does not use those of sm_75, and on any GPU they would round float32 to TF32."""
        return self.capability >= 80 and dtype != torch.float32


# The interpreter runs programs one by one, so it poses as the smallest GPU that still splits work.
INTERPRETER = DeviceProperties(capability=80, multiprocessors=1, interpreted=True)


def device_properties(device: torch.device) -> DeviceProperties:
    try:
        import triton
    except ImportError as error:
        raise KernelsUnavailable(
            f"Triton cannot be imported ({error}). Install a CUDA build of torch, which brings it, {_FALLBACK}."
        ) from error

    if tuple(map(int, triton.__version__.split(".")[:2])) < _OLDEST_TRITON:
        raise KernelsUnavailable(
            f"The Triton kernels need Triton 3.6 or newer, not {triton.__version__}. Install torch 2.11 or newer, "
            f"which brings it, {_FALLBACK}."
        )
    if triton.knobs.runtime.interpret:
        return INTERPRETER
    if device.type != "cuda":
        raise KernelsUnavailable(
            f'The Triton kernels need a CUDA device, not {device}. Use kernels="auto", '
            "or set TRITON_INTERPRET=1 to run them, very slowly, in Triton's interpreter."
        )
    if torch.version.hip or not torch.cuda.is_available():
        raise KernelsUnavailable(f'This build of torch sees no NVIDIA GPU. Use device="cpu", {_FALLBACK}.')

    properties = torch.cuda.get_device_properties(device)
    gpu = DeviceProperties(10 * properties.major + properties.minor, properties.multi_processor_count)
    if gpu.capability < OLDEST_CAPABILITY:
        raise KernelsUnavailable(
            f"The {properties.name} is {gpu.name}, and the Triton kernels need sm_{OLDEST_CAPABILITY} or newer. "
            f"Choose a newer GPU, such as a T4, {_FALLBACK}."
        )
    if device.index is not None:
        torch.cuda.set_device(device)  # Triton launches on the current device, wherever the tensors are
    try:
        triton.runtime.driver.active.get_current_target()
    except Exception as error:  # Triton builds a C module here, which fails in many ways
        raise KernelsUnavailable(
            f"Triton cannot start its CUDA driver ({error}). It needs a C compiler and Python's headers: "
            f"install them (build-essential and python3-dev on Debian or Ubuntu), {_FALLBACK}."
        ) from error
    return gpu
