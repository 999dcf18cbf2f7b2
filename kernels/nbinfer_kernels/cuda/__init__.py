"""Kernels for NVIDIA cards, in Triton. Importing this package does not import Triton; `kernel_set` does."""

from __future__ import annotations

from functools import partial

import torch

from nbinfer_kernels.cuda.card import Card, find_card
from nbinfer_kernels.interface import KernelSet, KernelsUnavailable

WARM_UP_ROWS = (1, 5, 9, 17, 33, 257)
"""A linear layer that has run with each of these numbers of rows never compiles again."""


def kernel_set(*, dtype: torch.dtype, device: torch.device, deterministic: bool) -> KernelSet:
    """The kernels for `device`, which becomes the current one. A CPU runs them under `TRITON_INTERPRET=1`.

    Without `deterministic`, the last bits of a row's result may depend on the size of its batch.
    """
    kernels = kernel_set_for(find_card(device), dtype, deterministic)
    if dtype == torch.float32:
        torch.set_float32_matmul_precision("highest")  # some containers make TF32 the default for cuBLAS
    return kernels


def kernel_set_for(card: Card, dtype: torch.dtype, deterministic: bool) -> KernelSet:
    """The kernels as configured for `card`, which need not be present: tests interpret and compile them for others."""
    if dtype not in (torch.float16, torch.bfloat16, torch.float32):
        raise KernelsUnavailable(f"The Triton kernels compute in float16, bfloat16 or float32, not in {dtype}.")
    if dtype == torch.bfloat16 and not card.has_bfloat16:
        lacking = "Triton's interpreter" if card.interpreted else f"This GPU ({card.name})"
        raise KernelsUnavailable(f'{lacking} cannot compute in bfloat16. Use dtype="float16" or dtype="float32".')

    from nbinfer_kernels.cuda import attention, cache_write, grouped, linear, rowwise

    uses = "deterministic" if deterministic else "cuBLAS for float weights and large batches"
    return KernelSet(
        f"Triton kernels ({card.name})" if card.interpreted else f"Triton kernels ({card.name}, {uses})",
        dtype,
        partial(linear.linear, card=card, dtype=dtype, deterministic=deterministic),
        rowwise.add_norm,
        rowwise.rope,
        rowwise.silu_mul,
        cache_write.cache_write,
        partial(attention.attention, card=card, deterministic=deterministic),
        partial(grouped.TritonGrouped, card=card, dtype=dtype, deterministic=deterministic),
    )
