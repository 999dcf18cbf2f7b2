"""Checks for launchers. A kernel trusts its pointers, and a stray access would poison the CUDA context."""

from __future__ import annotations

import torch
from torch import Tensor

from nbinfer_kernels.paging import Batch, CacheLayout, Segment, Span


def require(name: str, tensor: Tensor | None, shape: tuple[int, ...], dtype: torch.dtype) -> None:
    if tensor is not None and (tensor.shape != shape or tensor.dtype != dtype or not tensor.is_contiguous()):
        raise ValueError(
            f"{name} must be a contiguous {dtype} tensor of shape {shape}, "
            f"not {tensor.dtype} of shape {tuple(tensor.shape)} with strides {tensor.stride()}"
        )


def require_rows(name: str, tensor: Tensor, shape: tuple[int, int], dtype: torch.dtype) -> None:
    """The rows may lie apart."""
    if tensor.shape != shape or tensor.dtype != dtype or (shape[1] > 1 and tensor.stride(1) != 1):
        raise ValueError(
            f"{name} must be a {dtype} tensor of shape {shape} with contiguous rows, "
            f"not {tensor.dtype} of shape {tuple(tensor.shape)} with strides {tensor.stride()}"
        )


def require_recurrent(states: Tensor, size: int, segments: Tensor) -> None:
    require_rows("states", states, (len(states), size), torch.float32)
    require("segments", segments, (len(segments), len(Segment._fields)), torch.int32)


def require_paged(qkv: Tensor, cache: Tensor, layout: CacheLayout, batch: Batch) -> None:
    layout.require_supported()
    if layout.dtype != qkv.dtype and (qkv.dtype, layout.dtype) != (torch.float32, torch.float16):
        raise ValueError(f"{qkv.dtype} activations cannot use a {layout.dtype} cache")
    if not 0 <= batch.decodes <= len(batch.spans):
        raise ValueError(f"a batch of {len(batch.spans)} spans cannot hold {batch.decodes} decodes")
    require("qkv", qkv, (len(qkv), layout.qkv_width), qkv.dtype)
    require("cache", cache, (len(cache), layout.kv_heads, layout.block_bytes), torch.uint8)
    require("spans", batch.spans, (len(batch.spans), len(Span._fields)), torch.int32)
    require("lookahead", batch.lookahead, (len(batch.spans),), torch.int32)
    require("blocks", batch.blocks, (len(batch.blocks),), torch.int32)
