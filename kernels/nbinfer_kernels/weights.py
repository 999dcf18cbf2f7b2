"""The weights of a linear layer, as checkpoint formats hand them to kernels. Importing this does not import torch.

Every kind has a `shape`, the name of the `kernel` that multiplies by it, and a `form`, which says in words all else
that selects code. `dequantize()` gives it as float32, and `part(first, end)` gives the weight of those outputs alone.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, ClassVar, Self

if TYPE_CHECKING:
    from torch import Tensor

GROUP_MULTIPLE = 32


class _RowMajor:
    """A weight whose tensors each have a row for every output."""

    by_output: ClassVar[tuple[str, ...]]  # their names; the first is `[out, in]`

    @property
    def shape(self) -> tuple[int, int]:
        outputs, inputs = getattr(self, self.by_output[0]).shape
        return outputs, inputs

    def part(self, first: int, end: int) -> Self:
        return _cut(self, first, end, *self.by_output)


@dataclass(frozen=True)
class FloatWeight(_RowMajor):
    """`y = x @ values.T + bias`. Kernels use `values` in place, since a tied embedding shares it."""

    kernel: ClassVar[str] = "float_linear"
    by_output = ("values",)
    values: Tensor  # [out, in], contiguous; float16, bfloat16 or float32
    bias: Tensor | None = None  # [out] float32

    @property
    def form(self) -> str:
        return str(self.values.dtype).removeprefix("torch.")

    def dequantize(self) -> Tensor:
        return self.values.float()


@dataclass(frozen=True)
class QuantWeight(_RowMajor):
    """`W[o, i] = (codes[o, i] - zeros[o, g]) * scales[o, g]` with `g = i // group_size`.

    This form lives only while a layer loads: each kernel set packs it its own way and drops the rest.
    `in` and `group_size` are multiples of `GROUP_MULTIPLE`, and the last group may be short. `out` is any size.
    """

    kernel: ClassVar[str] = "quant_linear"
    by_output = ("codes", "scales", "zeros")
    codes: Tensor  # [out, in] uint8, one code in each byte
    scales: Tensor  # [out, groups] float16; may be negative or zero
    zeros: Tensor  # [out, groups] float16; may be fractional, or a little outside the range of the codes
    bits: int  # 4 or 8
    group_size: int
    bias: Tensor | None = None  # [out] float32

    @property
    def form(self) -> str:
        return f"int{self.bits} in groups of {self.group_size}"

    def dequantize(self) -> Tensor:
        zeros, scales = (_for_each_input(part, self.group_size, self.shape[1]) for part in (self.zeros, self.scales))
        return self.codes.float().sub_(zeros).mul_(scales)


@dataclass(frozen=True)
class Fp8Weight(_RowMajor):
    """`W[o, i] = values[o, i] * scales[o, i // group_size]`. `in` and `group_size` are as in `QuantWeight`."""

    kernel: ClassVar[str] = "fp8_linear"
    by_output = ("values", "scales")
    values: Tensor  # [out, in] float8_e4m3fn, contiguous
    scales: Tensor  # [out, groups] float32
    group_size: int
    bias: Tensor | None = None  # [out] float32

    @property
    def form(self) -> str:
        return f"FP8 in groups of {self.group_size}"

    def dequantize(self) -> Tensor:
        return self.values.float().mul_(_for_each_input(self.scales, self.group_size, self.shape[1]))


@dataclass(frozen=True)
class CodebookWeight:
    """Each code stands for a vector of `v` consecutive outputs of one input. `in`, `out` and `v` are any size.

    `W[o, i] = (centroids[c % K] + residuals[c // K])[o % v] * scales[i] + offsets[i]`, with `c = codes[o // v, i]`.
    Kernel sets pack the codes into `code_bits` bits each.
    """

    kernel: ClassVar[str] = "codebook_linear"
    codes: Tensor  # [ceil(out / v), in] int32, read as unsigned
    centroids: Tensor  # [K, v] of any float type; K is a power of two, up to 65536
    residuals: Tensor | None  # [R, v], likewise
    scales: Tensor  # [in] float32
    offsets: Tensor  # [in] float32
    outputs: int
    bias: Tensor | None = None  # [out] float32

    @property
    def shape(self) -> tuple[int, int]:
        return self.outputs, self.codes.shape[1]

    @property
    def code_bits(self) -> int:
        return sum(len(book).bit_length() - 1 for book in (self.centroids, self.residuals) if book is not None)

    @property
    def form(self) -> str:
        books = " + ".join(str(len(book)) for book in (self.centroids, self.residuals) if book is not None)
        return f"codebook of {books} vectors of {self.centroids.shape[1]}"

    def part(self, first: int, end: int) -> CodebookWeight:
        """`first` is a multiple of `v`."""
        length, end = self.centroids.shape[1], min(end, self.outputs)
        codes = self.codes[first // length : -(-end // length)]
        return replace(_cut(self, first, end), codes=codes, outputs=end - first)

    def dequantize(self) -> Tensor:
        codes, size = self.codes.long() & 0xFFFFFFFF, len(self.centroids)
        vectors = self.centroids[codes % size].float()
        if self.residuals is not None:
            vectors += self.residuals[codes // size]
        return vectors.transpose(1, 2).flatten(0, 1)[: self.outputs] * self.scales + self.offsets


Weight = FloatWeight | QuantWeight | Fp8Weight | CodebookWeight


def part_multiple(weight: Weight) -> int:
    """A part must begin at a multiple of this."""
    return weight.centroids.shape[1] if isinstance(weight, CodebookWeight) else 1


def group_shape(weight: QuantWeight | Fp8Weight) -> tuple[int, int]:
    """The shape that its scales must have. Raises ValueError for a form that the kernels cannot pack."""
    (outputs, inputs), size = weight.shape, weight.group_size
    if isinstance(weight, QuantWeight) and weight.bits not in (4, 8):
        raise ValueError(f"A quantized weight must have 4 or 8 bits, not {weight.bits} bits.")
    if size <= 0 or size % GROUP_MULTIPLE or inputs % GROUP_MULTIPLE:
        raise ValueError(
            f"A quantized weight must have inputs and groups in multiples of {GROUP_MULTIPLE}, "
            f"not {inputs} inputs in groups of {size}."
        )
    return outputs, -(-inputs // size)


def _cut(weight: Any, first: int, end: int, *names: str) -> Any:
    tensors = {name: getattr(weight, name) for name in (*names, "bias")}
    return replace(weight, **{name: tensor[first:end] for name, tensor in tensors.items() if tensor is not None})


def _for_each_input(by_group: Tensor, group_size: int, inputs: int) -> Tensor:
    return by_group[..., None].expand(-1, -1, group_size).flatten(1)[:, :inputs]
