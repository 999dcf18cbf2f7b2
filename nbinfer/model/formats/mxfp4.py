"""MXFP4, as gpt-oss is published: 4-bit floats, two in a byte, with a power of two for every 32.

FP8 holds each of those floats exactly, so they run on the FP8 kernels.
"""

from __future__ import annotations

from collections.abc import Container
from typing import Any

from nbinfer.model.formats import Expected, Format, column_groups
from nbinfer.model.packing import Tensors, take, unpack
from nbinfer.model.parts import Part, fp8_part
from nbinfer.model.projection import Projection

_GROUP = 32
_MAGNITUDES = (0, 0.5, 1, 1.5, 2, 3, 4, 6)  # of the codes 0 to 7; the others are their negatives
_EXPONENT_BIAS = 127


class Mxfp4(Format):
    def __init__(self, settings: dict[str, Any]) -> None:
        super().__init__(settings)
        self.notices.append("MXFP4 weights are stored as FP8 as they load. That is exact, and takes twice their size.")

    def expects(self, projection: Projection, present: Container[str]) -> dict[str, Expected]:
        groups = (projection.outputs, projection.inputs // _GROUP)
        return {
            "weight_blocks": Expected((*groups, _GROUP // 2), ("U8",), growth=2),
            "weight_scales": Expected(groups, ("U8",), growth=4),
        }

    def read(self, projection: Projection, tensors: Tensors) -> list[Part]:
        import torch

        codes = take(unpack(tensors.read("weight_blocks", projection.rows).flatten(1), 4), 1, projection.columns)
        table = torch.tensor([*_MAGNITUDES, *(-each for each in _MAGNITUDES)]).to(torch.float8_e4m3fn)
        values = table.view(torch.uint8).to(codes.device)[codes.int()].view(table.dtype)
        scales = torch.exp2(tensors.read("weight_scales", projection.rows).float() - _EXPONENT_BIAS)
        return [fp8_part(values, scales, column_groups(None, tensors, projection, _GROUP))]


FORMAT = Mxfp4
