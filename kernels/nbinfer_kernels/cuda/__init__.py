"""Kernels for NVIDIA GPUs, in Triton. Importing this package does not import Triton; `kernel_set` does."""

from __future__ import annotations

import os
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from nbinfer_kernels import reference
from nbinfer_kernels.cuda.device import DeviceProperties, device_properties
from nbinfer_kernels.interface import KernelSet, KernelsUnavailable
from nbinfer_kernels.plain import keep_full_precision

WARM_UP_ROWS = (1, 5, 9, 17, 33, 257)
"""A linear layer that has run with each of these numbers of rows never compiles again."""


def kernel_set(*, dtype: torch.dtype, device: torch.device, deterministic: bool, spare: bool = False) -> KernelSet:
    """The kernels for `device`, which becomes the current one. A CPU runs them under `TRITON_INTERPRET=1`.

    The `spare` set has one simple tile for each operation, for when the usual ones fail.
    """
    return kernel_set_for(device_properties(device), dtype, deterministic, spare)


def kernel_set_for(gpu: DeviceProperties, dtype: torch.dtype, deterministic: bool, spare: bool = False) -> KernelSet:
    """The kernels as configured for `gpu`, which need not be present: tests interpret and compile them for others."""
    if dtype not in (torch.float16, torch.bfloat16, torch.float32):
        raise KernelsUnavailable(f"The Triton kernels compute in float16, bfloat16 or float32, not in {dtype}.")
    if dtype == torch.bfloat16 and not gpu.has_bfloat16:
        lacking = "Triton's interpreter" if gpu.interpreted else f"This GPU ({gpu.name})"
        raise KernelsUnavailable(f'{lacking} cannot compute in bfloat16. Use dtype="float16" or dtype="float32".')

    from nbinfer_kernels.cuda import activations, attention, cache_write, grouped, linear, recurrent, rowwise

    # From sm_90 on, Triton would give wide tiles asynchronous products. With those, Triton 3.6 overwrites registers of
    # dequantized weights that a product still reads; and tiles of different widths would add in different orders.
    os.environ.update(DISABLE_MMA_V3="1", DISABLE_MMA_V5="1")
    keep_full_precision()
    options: dict[str, Any] = {"gpu": gpu, "dtype": dtype, "deterministic": deterministic or spare, "spare": spare}
    functions: dict[str, Callable[..., Any]] = {
        "linear": partial(linear.linear, **options),
        "grouped": partial(grouped.TritonGrouped, **options),
        "embedding": reference.embedding,  # the matmul reads the same tensors in place
        "add_norm": partial(rowwise.add_norm, dtype=dtype),
        "rope": rowwise.rope,
        "cache_write": cache_write.cache_write,
        "attention": partial(attention.attention, gpu=gpu, spare=spare),
        "causal_conv": recurrent.causal_conv,
        "gated_delta_rule": recurrent.gated_delta_rule,
        **{name: partial(activations.activate, name) for name in activations.GATE_FUNCTIONS},
    }
    name = f"Triton kernels ({gpu.name}{'' if deterministic else ', not deterministic'})"
    return KernelSet(name, dtype, functions, (1, 33) if spare else WARM_UP_ROWS, deterministic)
