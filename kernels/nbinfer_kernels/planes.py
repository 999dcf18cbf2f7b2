"""The codes of a `BlockWeight` as bit planes. Importing this does not import torch.

Each block of 32 codes fills as many 32-bit words as a code has bits. A code of 3, 5 or 6 bits is split into two
fields, and the plane of the low fields comes first. Within a plane, each *quad* of four consecutive codes has one
field in each byte of a word, and quads fill the words from their lowest bits. So a shift and a mask give four codes as
four bytes, which is what a processor's dot products take.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor

BLOCK = 32
FIELDS = {2: (2,), 3: (2, 1), 4: (4,), 5: (4, 1), 6: (4, 2), 8: (8,)}  # their widths, by the bits of a code


def to_planes(codes: Tensor, bits: int) -> Tensor:
    """From uint8 `[out, in]` to int32 `[out, in / 32, bits]`."""
    import torch

    quads, planes, place = codes.contiguous().view(torch.int32).unflatten(1, (-1, BLOCK // 4)), [], 0
    for width in FIELDS[bits]:
        fields = quads if width == bits else quads >> place & _mask(width)
        first, *others = fields.unflatten(2, (width, -1)).unbind(3)
        for number, field in enumerate(others, 1):
            first = first | field << number * width
        planes.append(first)
        place += width
    return torch.cat(planes, dim=2)


def from_planes(planes: Tensor) -> Tensor:
    import torch

    widths, quads, place = FIELDS[planes.shape[2]], planes.new_zeros(()), 0
    for width, words in zip(widths, planes.split(list(widths), dim=2), strict=True):
        shifts = torch.arange(0, 8, width, dtype=torch.int32, device=planes.device)
        quads = quads | (words[..., None] >> shifts & _mask(width)).flatten(1) << place
        place += width
    return quads.view(torch.uint8)


def _mask(width: int) -> int:
    return -1 if width == 8 else (2**width - 1) * 0x01010101
