"""MXFP4, as gpt-oss is published: 4-bit floats, two in a byte, with a power of two for every 32."""

from __future__ import annotations

from collections.abc import Mapping

from nbinfer.model.formats import Expected, Format
from nbinfer.model.packing import Tensors
from nbinfer.model.parts import Part, float4_part
from nbinfer.model.projection import Projection
from nbinfer.model.source.files import TensorInfo

_GROUP = 32


class Mxfp4(Format):
    def expects(self, projection: Projection, present: Mapping[str, TensorInfo]) -> dict[str, Expected]:
        groups = (projection.outputs, projection.inputs // _GROUP)
        return {
            "weight_blocks": Expected((*groups, _GROUP // 2), ("U8",)),
            "weight_scales": Expected(groups, ("U8",), growth=2),
        }

    def read(self, projection: Projection, tensors: Tensors) -> list[Part]:
        return [float4_part(projection, tensors, "weight_blocks", "weight_scales")]


FORMAT = Mxfp4
