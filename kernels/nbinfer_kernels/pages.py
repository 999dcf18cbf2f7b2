"""The order of bytes in a cache block, for the two kernel sets that are written in torch."""

from __future__ import annotations

import torch
from torch import Tensor

from nbinfer_kernels.paging import PAGE, CacheLayout


def raw_view(cache: Tensor, layout: CacheLayout) -> Tensor:
    """`[blocks, raw_tokens, key or value, kv_heads, head_size]`"""
    used = cache.view(layout.dtype)[..., : layout.raw_tokens * 2 * layout.head_size]
    return used.unflatten(2, (layout.raw_tokens, 2, layout.head_size)).permute(0, 2, 3, 1, 4)


def keys_and_values(qkv: Tensor, layout: CacheLayout) -> Tensor:
    """`[rows, key or value, kv_heads, head_size]`, as the cache keeps them."""
    fresh = qkv[:, layout.heads * layout.head_size :].unflatten(1, (2, layout.kv_heads, layout.head_size))
    return _nan_beyond(fresh, layout.dtype).to(layout.dtype)


def quantize_pages(pages: Tensor, bits: int, sinks: int) -> Tensor:
    """From `[pages, PAGE, key or value, kv_heads, head_size]` to their blocks."""
    keys, values = _nan_beyond(pages.float(), torch.float16).permute(2, 0, 3, 1, 4).contiguous()
    key_parts = _quantize(keys, keys[:, :, sinks:].aminmax(dim=2, keepdim=True), bits)
    value_parts = _quantize(values, values.aminmax(dim=3, keepdim=True), bits)
    return torch.cat(key_parts + value_parts, dim=2)


def dequantize_pages(quantized: Tensor, layout: CacheLayout) -> Tensor:
    """From blocks to `[pages, PAGE, key or value, kv_heads, head_size]` float32."""
    size = layout.head_size
    code_bytes = PAGE * size * layout.bits // 8
    parts = quantized.split([code_bytes, 2 * size, 2 * size, code_bytes, 2 * PAGE, 2 * PAGE], dim=2)

    def dequantize(shared_along: int, codes: Tensor, step: Tensor, low: Tensor) -> Tensor:
        step, low = (part.view(torch.float16).float().unsqueeze(shared_along) for part in (step, low))
        return unpack_codes(codes, layout.bits).unflatten(2, (PAGE, size)) * step + low

    both = torch.stack([dequantize(2, *parts[:3]), dequantize(3, *parts[3:])])
    return both.permute(1, 3, 0, 2, 4)  # from [2, pages, kv_heads, PAGE, head_size]


def pack_codes(codes: Tensor, bits: int) -> Tensor:
    return codes if bits == 8 else codes[..., 0::2] | (codes[..., 1::2] << 4)


def unpack_codes(packed: Tensor, bits: int) -> Tensor:
    return packed if bits == 8 else torch.stack([packed & 15, packed >> 4], dim=-1).flatten(-2)


def _nan_beyond(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x.masked_fill(x.abs() > torch.finfo(dtype).max, torch.nan)


def _quantize(x: Tensor, bounds: tuple[Tensor, Tensor], bits: int) -> list[Tensor]:
    """The bytes of codes, steps and lows, each `[pages, kv_heads, bytes]`."""
    top = 2**bits - 1
    low, high = bounds[0].half(), bounds[1]
    # On CUDA, torch divides by a plain number through its reciprocal, which rounds differently.
    step = ((high - low.float()) / torch.full_like(high, top)).half()
    codes = ((x - low.float()) / step.float()).nan_to_num(0, 0, 0).round().clamp(0, top).to(torch.uint8)
    return [pack_codes(codes, bits).flatten(2), step.flatten(2).view(torch.uint8), low.flatten(2).view(torch.uint8)]
