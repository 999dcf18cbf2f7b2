"""The kernels in plain torch, from parts that are in wide use: they stand in for one of our own that fails."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from nbinfer_kernels import reference
from nbinfer_kernels.interface import KernelSet
from nbinfer_kernels.operations import ACTIVATIONS
from nbinfer_kernels.plain import attention, linear

_TENSOR_CORE_ROWS, _PLAIN_ROWS = 128, 16  # about as many as can be multiplied while the weights are read


def kernel_set(*, dtype: torch.dtype, device: torch.device, deterministic: bool) -> KernelSet:
    """With `deterministic`, every product has one shape, whatever the batch."""
    keep_full_precision()
    has_tensor_cores = device.type == "cuda" and torch.cuda.get_device_capability(device) >= (7, 0)
    block = block_rows(dtype, has_tensor_cores)
    multiply = partial(linear.linear, dtype=dtype, block=block if deterministic else 0)
    functions: dict[str, Callable[..., Any]] = {
        "linear": multiply,
        "grouped": partial(linear.grouped, linear=multiply),
        "embedding": reference.embedding,
        "add_norm": partial(reference.add_norm, dtype=dtype, rms_norm=_row_norm),
        "rope": partial(reference.rope, rms_norm=_head_norm),
        "cache_write": attention.cache_write,
        "attention": partial(attention.attention, deterministic=deterministic),
        # In float64 for the reason given in `_activate`. The loop over tokens has one shape, and stays in float32.
        "causal_conv": partial(reference.causal_conv, computed_in=torch.float64),
        "gated_delta_rule": partial(reference.gated_delta_rule, computed_in=torch.float64),
        **{name: partial(_activate, name) for name in ACTIVATIONS},
    }
    return KernelSet("plain torch kernels", dtype, functions, (1, 5, block + 1), deterministic)


def keep_full_precision() -> None:
    """cuBLAS may otherwise add partial sums in 16 bits, and some containers make it round float32 to TF32."""
    torch.set_float32_matmul_precision("highest")
    torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = False
    torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False


def block_rows(dtype: torch.dtype, has_tensor_cores: bool = True) -> int:
    return _TENSOR_CORE_ROWS if has_tensor_cores and dtype != torch.float32 else _PLAIN_ROWS


def _row_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """Unlike `mean`, `rms_norm` gives each row to the same number of threads whatever the batch."""
    return F.rms_norm(x, weight.shape, weight, eps)


def _head_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return F.rms_norm(x, x.shape[-1:], eps=eps) * weight


def _activate(name: str, gate_up: Tensor) -> Tensor:
    # A CPU's vector code and its scalar tails round differently. In float64 that does not reach the result.
    return reference.activate(name, gate_up, gate_up.dtype if gate_up.is_cuda else torch.float64)
