"""C trusts the pointers that it is given, so every tensor is checked on its way there."""

from __future__ import annotations

import torch
from torch import Tensor

from nbinfer_kernels.cpu.library import DTYPES


def address(name: str, tensor: Tensor, dtype: torch.dtype, *shape: int) -> int:
    if tensor.dtype is not dtype or tensor.shape != shape or not tensor.is_cpu or not tensor.is_contiguous():
        raise ValueError(
            f"{name} must be a contiguous {dtype} tensor of shape {list(shape)} on the CPU, not {tensor.dtype} "
            f"of shape {list(tensor.shape)} and strides {list(tensor.stride())} on {tensor.device}."
        )
    return tensor.data_ptr()


def optional_address(name: str, tensor: Tensor | None, dtype: torch.dtype, *shape: int) -> int | None:
    return None if tensor is None else address(name, tensor, dtype, *shape)


def strided_rows(name: str, tensor: Tensor, rows: int, width: int) -> tuple[int, int]:
    """The address and the stride of float32 rows that may lie apart."""
    if (
        tensor.dtype is not torch.float32
        or tensor.shape != (rows, width)
        or not tensor.is_cpu
        or (width > 1 and tensor.stride(1) != 1)
    ):
        raise ValueError(
            f"{name} must be a float32 tensor of shape {[rows, width]} with contiguous rows on the CPU, not "
            f"{tensor.dtype} of shape {list(tensor.shape)} and strides {list(tensor.stride())} on {tensor.device}."
        )
    return tensor.data_ptr(), tensor.stride(0)


def dtype_code(name: str, dtype: torch.dtype) -> int:
    if dtype not in DTYPES:
        raise ValueError(f"{name} must be float16, bfloat16 or float32, not {dtype}.")
    return DTYPES[dtype]
