"""FP8 weights with a scale for the whole tensor or for each block, as transformers and AutoFP8 write them."""

from __future__ import annotations

import re
from collections.abc import Container, Mapping
from typing import Any

import msgspec

from nbinfer.model.formats import (
    FLOATS,
    UNQUANTIZED_ACTIVATIONS,
    Expected,
    Format,
    Size,
    code_growth,
    column_groups,
    parse,
    tile_scales,
)
from nbinfer.model.packing import Tensors
from nbinfer.model.parts import Part, fp8_part
from nbinfer.model.projection import Projection
from nbinfer.model.source.files import TensorInfo


class _Settings(msgspec.Struct):
    weight_block_size: tuple[Size, Size] | None = None


class Fp8(Format):
    spare = re.compile(r"\.(input|output|activation|k|v|kv)_scale$")

    def __init__(self, settings: dict[str, Any]) -> None:
        super().__init__(settings)
        self._block = parse(settings, _Settings).weight_block_size
        self.notices.append(UNQUANTIZED_ACTIVATIONS)

    def expects(self, projection: Projection, present: Mapping[str, TensorInfo]) -> dict[str, Expected]:
        height, width = self._block or (projection.outputs, projection.inputs)
        tiles = (-(-projection.outputs // height), -(-projection.inputs // width))
        return {
            "weight": Expected((projection.outputs, projection.inputs), ("F8_E4M3",), growth=code_growth(8, width)),
            _scale_name(present): Expected(tiles, FLOATS, growth=height),
        }

    def read(self, projection: Projection, tensors: Tensors) -> list[Part]:
        height, width = self._block or (projection.outputs, projection.inputs)
        values = tensors.read("weight", projection.rows, projection.columns)
        scales = tile_scales(tensors, _scale_name(tensors), projection, height)
        return [fp8_part(values, scales, column_groups(None, tensors, projection, width))]


def _scale_name(present: Container[str]) -> str:
    """Whatever the second name says, both multiply."""
    return "weight_scale" if "weight_scale" in present else "weight_scale_inv"


FORMAT = Fp8
