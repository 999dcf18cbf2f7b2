"""From a format's codes and scales to weights that kernels take. Importing this does not import torch."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, NamedTuple

from nbinfer_kernels.weights import GROUP_MULTIPLE, Fp8Weight, QuantWeight, Weight

if TYPE_CHECKING:
    from torch import Tensor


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
