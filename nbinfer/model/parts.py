"""From a format's codes and scales to weights that kernels take. Importing this does not import torch."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from nbinfer.model.packing import Tensors, unpack
from nbinfer.model.projection import Projection
from nbinfer_kernels.planes import BLOCK, to_planes
from nbinfer_kernels.weights import GROUP_MULTIPLE, BlockWeight, FloatWeight, Fp8Weight, QuantWeight, Weight

if TYPE_CHECKING:
    import torch
    from torch import Tensor

_DOUBLED_FLOAT4 = (0, 1, 2, 3, 4, 6, 8, 12)  # the codes 0 to 7; whole numbers are multiplied exactly
_Rows = TypeVar("_Rows", bound=FloatWeight | QuantWeight | Fp8Weight | BlockWeight)


class Part(NamedTuple):
    """A projection is the sum of one or more parts."""

    weight: Weight
    columns: Tensor | None = None  # the column of the activations for each input of the weight; -1 for a zero
    rows: Tensor | None = None  # the weight's outputs that are wanted, if not all in order


def integer_part(codes: Tensor, scales: Tensor, zeros: Tensor, groups: Tensor, bits: int) -> Part:
    """Column `i` of `codes` goes with column `groups[i]` of `scales` and `zeros`. Codes take 4 or 8 bits."""
    size, sources, columns = _arrange(groups)
    scales, zeros = (table.half()[:, sources].contiguous() for table in (scales, zeros))
    return Part(QuantWeight(_placed(codes, columns), scales, zeros, kernel_bits(bits), size), columns)


def fp8_part(values: Tensor, scales: Tensor, groups: Tensor) -> Part:
    import torch

    size, sources, columns = _arrange(groups)
    placed = _placed(values.view(torch.uint8), columns).view(values.dtype)
    return Part(Fp8Weight(placed, scales.float()[:, sources].contiguous(), size), columns)


def block_part(weight: BlockWeight, columns: Sequence[int]) -> Part:
    """Keeps the blocks that hold those columns, in their order."""
    import torch

    if columns == range(weight.shape[1]):
        return Part(weight)
    blocks, whole = list(dict.fromkeys(column // BLOCK for column in columns)), weight.span // BLOCK
    spans, span = [block // whole for block in blocks], whole
    while any(own != spans[place - place % span] for place, own in enumerate(spans)):
        span = 1 if span % 2 else span // 2

    def kept(table: Tensor | None) -> Any:
        return None if table is None else table.unflatten(1, (weight.planes.shape[1], -1))[:, blocks].flatten(1)

    by_span = (None if each is None else each[:, spans[::span]] for each in (weight.span_scales, weight.span_mins))
    fields: dict[str, Any] = dict(zip(("span_scales", "span_mins"), by_span, strict=True))
    fields |= {"scales": kept(weight.scales), "mins": kept(weight.mins), "planes": weight.planes[:, blocks]}
    places = {column: place for place, column in enumerate(columns)}
    order = [places.get(block * BLOCK + within, -1) for block in blocks for within in range(BLOCK)]
    moved = None if order == list(range(len(columns))) else torch.tensor(order, device=weight.planes.device)
    return Part(replace(weight, span=span * BLOCK, **fields), moved)


def float4_part(projection: Projection, tensors: Tensors, codes: str, scales: str, factor: float = 1) -> Part:
    """From the tensors of those names. A byte's low half comes first."""

    def decoded(rows: Sequence[int]) -> BlockWeight:
        return float4_weight(unpack(tensors.read(codes, rows).flatten(1), 4), tensors.read(scales, rows), factor)

    return block_part(in_slices(decoded, projection, tensors.device), projection.columns)


def float4_weight(codes: Tensor, scales: Tensor, factor: float = 1) -> BlockWeight:
    """`scales` are FP8, or as bytes they are exponents, of which float16 holds those near a row's largest."""
    import torch

    group_size, by_row = (
        codes.shape[1] // scales.shape[1],
        codes.new_full((len(codes), 1), factor / 2, dtype=torch.float32),
    )
    if scales.dtype == torch.uint8:
        reference = scales.amax(dim=1, keepdim=True).float().sub_(15).clamp_min_(2)
        scales, by_row = torch.exp2(scales - reference), by_row * torch.exp2(reference - 127)
    codes = whole_blocks(codes)
    scales = torch.constant_pad_nd(scales.half(), (0, codes.shape[1] // group_size - scales.shape[1]))
    levels = by_row.new_tensor([*_DOUBLED_FLOAT4, *(-level for level in _DOUBLED_FLOAT4)])
    return BlockWeight(to_planes(codes, 4), by_row, codes.shape[1], scales, group_size, levels=levels)


def in_slices(decode: Callable[[Sequence[int]], _Rows], projection: Projection, device: torch.device) -> _Rows:
    """Decodes a few of the rows at a time, so that the temporaries stay small, and on a CPU in its cache."""
    rows, count = projection.rows, max(1, (1 << 20 if device.type == "cpu" else 1 << 26) // projection.inputs)
    return stacked([decode(rows[first : first + count]) for first in range(0, len(rows), count)])


def stacked(weights: Sequence[_Rows]) -> _Rows:
    """One weight with the outputs of all, which have one form."""
    import torch

    first, biases = weights[0], [weight.bias for weight in weights if weight.bias is not None]
    names = [name for name in first.by_output if getattr(first, name) is not None]
    fields: dict[str, Any] = {name: torch.cat([getattr(weight, name) for weight in weights]) for name in names}
    if biases:
        fields["bias"] = torch.cat([biases[0].new_zeros(w.shape[0]) if w.bias is None else w.bias for w in weights])
    return replace(first, **fields)


def whole_blocks(codes: Tensor) -> Tensor:
    import torch

    return torch.constant_pad_nd(codes, (0, -codes.shape[1] % BLOCK)) if codes.shape[1] % BLOCK else codes


def kernel_bits(bits: int) -> int:
    return 4 if bits <= 4 else 8


def padded(count: int) -> int:
    return -(-count // GROUP_MULTIPLE) * GROUP_MULTIPLE


def _arrange(groups: Tensor) -> tuple[int, list[int], Tensor | None]:
    """Bring each group's columns together and pad them to the kernels' multiple, then cut them into equal groups.

    Returns their size, the stored group that each comes from, and the order of the columns if it has changed.
    """
    import torch

    ordered, order = groups.sort(stable=True)
    present, counts = (values.tolist() for values in ordered.unique_consecutive(return_counts=True))
    widths = [padded(count) for count in counts]
    size = math.gcd(*widths[:-1]) or widths[0]  # the last group may be short
    sources = [group for group, width in zip(present, widths, strict=True) for _ in range(0, width, size)]
    if widths == counts:
        return size, sources, None if ordered.equal(groups) else order
    pieces = zip(order.split(counts), widths, strict=True)
    return size, sources, torch.cat([torch.constant_pad_nd(run, (0, width - len(run)), -1) for run, width in pieces])


def _placed(codes: Tensor, columns: Tensor | None) -> Tensor:
    """Padding repeats a code, which meets only zeros."""
    return (codes if columns is None else codes[:, columns]).contiguous()
