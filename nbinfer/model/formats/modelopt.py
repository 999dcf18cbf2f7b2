"""NVIDIA's ModelOpt: NVFP4, which is 4-bit floats with an FP8 scale for every 16 and one for the tensor, and FP8."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from nbinfer.model.formats import FLOATS, Expected, require
from nbinfer.model.formats.fp8 import Fp8
from nbinfer.model.packing import Tensors
from nbinfer.model.parts import Part, float4_part
from nbinfer.model.projection import Projection
from nbinfer.model.source.files import TensorInfo

_GROUP = 16


class ModelOpt(Fp8):
    """Each module's own tensors say which of the two it is in."""

    def __init__(self, settings: dict[str, Any]) -> None:
        super().__init__(settings)
        require("quant_algo", settings.get("quant_algo"), "NVFP4", "W4A16_NVFP4", "FP8", "MIXED_PRECISION")

    def expects(self, projection: Projection, present: Mapping[str, TensorInfo]) -> dict[str, Expected]:
        require("pre_quant_scale", "pre_quant_scale" in present, False)
        if "weight_scale_2" not in present:
            return super().expects(projection, present)
        return {
            "weight": Expected((projection.outputs, projection.inputs // 2), ("U8",)),
            "weight_scale": Expected((projection.outputs, projection.inputs // _GROUP), ("F8_E4M3",), growth=2),
            "weight_scale_2": Expected((), FLOATS),
        }

    def read(self, projection: Projection, tensors: Tensors) -> list[Part]:
        if "weight_scale_2" not in tensors:
            return super().read(projection, tensors)
        return [float4_part(projection, tensors, "weight", "weight_scale", float(tensors.read("weight_scale_2")))]


FORMAT = ModelOpt
