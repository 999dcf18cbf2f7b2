"""One launcher for each C kernel. C trusts the pointers that it is given, so every tensor is checked here."""

from __future__ import annotations

from functools import cache

import torch
from torch import Tensor, float16, float32, int32, uint8

from nbinfer_kernels.cpu.library import DTYPES, CContext, CLayout, CStep, CWeight, failure, load
from nbinfer_kernels.interface import Linear
from nbinfer_kernels.paging import HEAD_SIZE_MULTIPLE, MAX_HEAD_SIZE, Batch, CacheLayout, Span
from nbinfer_kernels.weights import GROUP_MULTIPLE, FloatWeight, QuantWeight, Weight

_SPAN_FIELDS = len(Span._fields)


class Launchers:
    """The operations of `reference`, on one instruction set and number of threads."""

    def __init__(self, context: CContext) -> None:
        self._library = load()
        self._context = context

    def linear(self, weight: Weight) -> Linear:
        outputs, inputs = weight.shape
        if not outputs or not inputs:
            raise ValueError(f"A weight of shape {[outputs, inputs]} is empty.")
        bias = None if weight.bias is None else weight.bias.contiguous()
        described = CWeight(outputs=outputs, inputs=inputs)
        if bias is not None:
            described.bias = _address("bias", bias, float32, outputs)
        data = _adopt(weight, described) if isinstance(weight, FloatWeight) else self._pack(weight, described)
        described.tensors = data, bias  # they must live as long as the pointers to them
        launch, context = self._library.nb_linear, self._context

        def apply(x: Tensor) -> Tensor:
            rows = x.shape[0]
            y = x.new_empty(rows, outputs)
            if status := launch(context, described, _address("x", x, float32, rows, inputs), y.data_ptr(), rows):
                raise failure(status)
            return y

        return apply

    def add_norm(self, x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> Tensor:
        rows, width = x.shape
        normed = torch.empty_like(x)
        if status := self._library.nb_add_norm(
            self._context,
            _address("x", x, float32, rows, width),
            _address("residual", residual, float32, rows, width),
            _address("weight", weight, float32, width),
            normed.data_ptr(),
            rows,
            width,
            eps,
        ):
            raise failure(status)
        return normed

    def rope(self, qkv: Tensor, rotation: Tensor, layout: CacheLayout, norm: Tensor | None, eps: float) -> None:
        rows, size = qkv.shape[0], layout.head_size
        if status := self._library.nb_rope(
            self._context,
            _describe_layout(layout),
            _address("qkv", qkv, float32, rows, layout.qkv_width),
            _address("rotation", rotation, float32, rows, size),
            None if norm is None else _address("norm", norm, float32, layout.heads + layout.kv_heads, size),
            rows,
            eps,
        ):
            raise failure(status)

    def silu_mul(self, gate_up: Tensor) -> Tensor:
        rows, both = gate_up.shape
        width = both // 2
        source = _address("gate_up", gate_up, float32, rows, 2 * width)
        y = gate_up.new_empty(rows, width)
        if status := self._library.nb_silu_mul(self._context, source, y.data_ptr(), rows, width):
            raise failure(status)
        return y

    def cache_write(self, qkv: Tensor, cache: Tensor, layout: CacheLayout, batch: Batch) -> None:
        described, step = _describe_layout(layout), _describe_step(qkv, cache, layout, batch)
        if status := self._library.nb_cache_write(self._context, described, step):
            raise failure(status)

    def attention(self, qkv: Tensor, cache: Tensor, layout: CacheLayout, batch: Batch, window: int) -> Tensor:
        if window < 0:
            raise ValueError(f"window must be 0 or more, not {window}.")
        described, step = _describe_layout(layout), _describe_step(qkv, cache, layout, batch)
        y = qkv.new_empty(step.rows, layout.heads * layout.head_size)
        if status := self._library.nb_attention(self._context, described, step, y.data_ptr(), window):
            raise failure(status)
        return y

    def _pack(self, weight: QuantWeight, described: CWeight) -> Tensor:
        (outputs, inputs), group_size = weight.shape, weight.group_size
        if weight.bits not in (4, 8) or group_size <= 0 or group_size % GROUP_MULTIPLE or inputs % GROUP_MULTIPLE:
            raise ValueError(
                f"A quantized weight must have 4 or 8 bits, and inputs and groups in multiples of {GROUP_MULTIPLE}, "
                f"not {weight.bits} bits and {inputs} inputs in groups of {group_size}."
            )
        described.bits, described.group_size = weight.bits, group_size
        groups = -(-inputs // group_size)
        codes, scales, zeros = weight.codes.contiguous(), weight.scales.contiguous(), weight.zeros.contiguous()
        packed = torch.empty(self._library.nb_packed_bytes(self._context, described), dtype=uint8, device="cpu")
        described.data = packed.data_ptr()
        if status := self._library.nb_pack(
            self._context,
            described,
            _address("codes", codes, uint8, outputs, inputs),
            _address("scales", scales, float16, outputs, groups),
            _address("zeros", zeros, float16, outputs, groups),
        ):
            raise failure(status)
        return packed


def _address(name: str, tensor: Tensor, dtype: torch.dtype, *shape: int) -> int:
    if tensor.dtype is not dtype or tensor.shape != shape or not tensor.is_cpu or not tensor.is_contiguous():
        raise ValueError(
            f"{name} must be a contiguous {dtype} tensor of shape {list(shape)} on the CPU, not {tensor.dtype} "
            f"of shape {list(tensor.shape)} and strides {list(tensor.stride())} on {tensor.device}."
        )
    return tensor.data_ptr()


def _dtype_code(name: str, dtype: torch.dtype) -> int:
    if dtype not in DTYPES:
        raise ValueError(f"{name} must be float16, bfloat16 or float32, not {dtype}.")
    return DTYPES[dtype]


def _adopt(weight: FloatWeight, described: CWeight) -> Tensor:
    described.dtype = _dtype_code("A float weight", weight.values.dtype)
    described.data = _address("values", weight.values, weight.values.dtype, *weight.shape)
    return weight.values


@cache
def _describe_layout(layout: CacheLayout) -> CLayout:
    dtype = _dtype_code("A cache", layout.dtype)
    if layout.head_size not in range(HEAD_SIZE_MULTIPLE, MAX_HEAD_SIZE + 1, HEAD_SIZE_MULTIPLE):
        raise ValueError(f"head_size must be a multiple of {HEAD_SIZE_MULTIPLE} up to {MAX_HEAD_SIZE}: {layout}.")
    if not 0 < layout.kv_heads <= layout.heads or layout.heads % layout.kv_heads:
        raise ValueError(f"heads must be a multiple of kv_heads: {layout}.")
    if layout.bits not in (0, 4, 8):
        raise ValueError(f"bits must be 0, 4 or 8: {layout}.")
    sizes = layout.heads, layout.kv_heads, layout.head_size, layout.raw_tokens, layout.block_bytes
    return CLayout(*sizes, dtype, layout.bits)


def _describe_step(qkv: Tensor, cache: Tensor, layout: CacheLayout, batch: Batch) -> CStep:
    rows, cache_blocks, spans, entries = qkv.shape[0], cache.shape[0], batch.spans.shape[0], batch.blocks.shape[0]
    return CStep(
        _address("qkv", qkv, float32, rows, layout.qkv_width),
        rows,
        _address("cache", cache, uint8, cache_blocks, layout.kv_heads, layout.block_bytes),
        cache_blocks,
        _address("spans", batch.spans, int32, spans, _SPAN_FIELDS),
        spans,
        _address("blocks", batch.blocks, int32, entries),
        entries,
    )
