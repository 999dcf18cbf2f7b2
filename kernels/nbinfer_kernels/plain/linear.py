"""Linear layers by torch's own matrix product. Quantized weights stay packed, and are dequantized a slice at a time."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from nbinfer_kernels import reference
from nbinfer_kernels.interface import Grouped, Linear
from nbinfer_kernels.weights import FloatWeight, Fp8Weight, QuantWeight, Weight, part_multiple

GPU_SLICE = 1 << 25  # weights; enough to repay the launches
_SMALL_SLICE = 1 << 20  # for a CPU's cache, and where dequantizing takes several temporaries


def linear(weight: Weight, dtype: torch.dtype, block: int) -> Linear:
    """With a `block` above 0, rows are multiplied so many at a time."""
    outputs, inputs = weight.shape
    bias = weight.bias
    if isinstance(weight, FloatWeight) and weight.values.dtype == dtype:
        return partial(multiply, slices=[weight.values], outputs=outputs, bias=bias, block=block)
    is_grouped = isinstance(weight, QuantWeight | Fp8Weight)
    size = GPU_SLICE if isinstance(weight, QuantWeight | Fp8Weight) and weight.scales.is_cuda else _SMALL_SLICE
    multiple = 16 * part_multiple(weight)  # aligned results let cuBLAS use tensor cores
    stride = max(1, size // inputs // multiple) * multiple
    prepare: Callable[..., Callable[[], Tensor]] = _in_groups if is_grouped else _any_form
    parts = [prepare(weight.part(first, first + stride), dtype) for first in range(0, outputs, stride)]
    return lambda x: multiply(x, (dequantize() for dequantize in parts), outputs, bias, block)


def multiply(x: Tensor, slices: Iterable[Tensor], outputs: int, bias: Tensor | None, block: int) -> Tensor:
    """`slices` hold the weights of consecutive outputs.

    BLAS picks its kernel, and so the order of its sums, by the shape. Blocks of one shape keep a row's result the same
    in any batch.
    """
    rows, first = len(x), 0
    if block and rows % block:
        x = F.pad(x, (0, 0, 0, -rows % block))
    y = x.new_empty(len(x), outputs)
    for weights in slices:
        results, first = y[:, first : first + len(weights)], first + len(weights)
        for some, out in zip(x.split(block or rows), results.split(block or rows), strict=True):
            torch.mm(some, weights.T, out=out)
    return y[:rows] if bias is None else y[:rows].add_(bias)


def grouped(weights: Sequence[Weight], columns: Tensor | None, linear: Callable[[Weight], Linear]) -> Grouped:
    """The host must learn which experts were chosen, so each call waits once for the device."""
    linears, outputs = [linear(weight) for weight in weights], weights[0].shape[0]

    def apply(x: Tensor, choice: Tensor) -> Tensor:
        chosen, order = choice.flatten().sort(stable=True)
        experts, counts = chosen.cpu().unique_consecutive(return_counts=True)
        y, inputs = x.new_empty(len(order), outputs), x.index_select(0, order // (len(order) // len(x)))
        if columns is not None:
            inputs = F.pad(inputs, (0, 1))  # column -1
        parts = (part.split(counts.tolist()) for part in (order, inputs))
        for expert, results, rows in zip(experts.tolist(), *parts, strict=True):
            y.index_copy_(0, results, linears[expert](rows if columns is None else rows[:, columns[expert]]))
        return y

    return apply


def _in_groups(weight: QuantWeight | Fp8Weight, dtype: torch.dtype) -> Callable[[], Tensor]:
    """On a GPU, one pass to unpack and one to scale, which computes in float32 and writes only `dtype`."""
    (outputs, inputs), scales = weight.shape, weight.scales[..., None]
    codes = weight.codes if isinstance(weight, QuantWeight) else weight.values.view(torch.uint8)
    zeros = weight.zeros[..., None] if isinstance(weight, QuantWeight) else None
    size, has_halves = min(weight.group_size, inputs), isinstance(weight, QuantWeight) and weight.bits == 4
    codes = F.pad(codes, (0, -inputs % size, 0, outputs % 2)).unflatten(1, (-1, size))
    if has_halves:  # a byte serves two outputs, so that each half unpacks into one run of memory
        low, high = codes.chunk(2)
        codes = low | (high << 4)

    def dequantize() -> Tensor:
        whole = codes
        if has_halves:
            whole = codes.new_empty(2 * len(codes), *codes.shape[1:])
            torch.bitwise_and(codes, 15, out=whole[: len(codes)])
            torch.bitwise_right_shift(codes, 4, out=whole[len(codes) :])
        whole, steps = whole[:outputs], scales.float()
        if zeros is None:
            out = whole.view(torch.float8_e4m3fn).to(dtype).mul_(steps)
        elif whole.is_cuda:
            out = torch.addcmul(-zeros * steps, whole, steps, out=torch.empty_like(whole, dtype=dtype))
        else:  # a CPU's kernels do not mix types, and the slice is in its cache anyway
            out = whole.float().sub_(zeros).mul_(steps).to(dtype)
        return out.flatten(1)[:, :inputs]

    return dequantize


def _any_form(weight: Weight, dtype: torch.dtype) -> Callable[[], Tensor]:
    unpack = reference.keep_packed(weight)
    return lambda: unpack().dequantize().to(dtype)
