"""compressed-tensors: signed integers, packed along the inputs or one in each byte, FP8, NVFP4 and MXFP4."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import msgspec

from nbinfer.model.formats import (
    FLOATS,
    UNQUANTIZED_ACTIVATIONS,
    WORDS,
    Expected,
    Format,
    Size,
    checked_groups,
    code_growth,
    column_groups,
    group_width,
    matches,
    missing_float_weight,
    parse,
    require,
    tile_scales,
)
from nbinfer.model.packing import Tensors, words_for
from nbinfer.model.parts import Part, float4_part, fp8_part, integer_part
from nbinfer.model.projection import Projection
from nbinfer.model.source.files import TensorInfo

if TYPE_CHECKING:
    from torch import Tensor

_LAYOUTS = ("pack-quantized", "int-quantized", "float-quantized", "naive-quantized")
_FLOAT4 = {"nvfp4-pack-quantized": (16, "F8_E4M3"), "mxfp4-pack-quantized": (32, "U8")}  # a group, and its scale


class _Weights(msgspec.Struct):
    num_bits: int = 8
    type: str = "int"
    symmetric: bool = True
    strategy: str | None = None
    group_size: int | None = None
    block_structure: tuple[Size, Size] | None = None


class _Scheme(msgspec.Struct):
    targets: list[str]
    weights: _Weights | None = None
    input_activations: Any = None
    output_activations: Any = None
    format: str | None = None


class _Settings(msgspec.Struct):
    config_groups: dict[str, _Scheme] = {}
    format: str = "pack-quantized"
    ignore: list[str] | None = None
    kv_cache_scheme: Any = None
    sparsity_config: dict[str, Any] | None = None
    transform_config: Any = None


class CompressedTensors(Format):
    spare = re.compile(r"\.(input|output|k|v)_(global_scale|scale|zero_point)$")

    def __init__(self, settings: dict[str, Any]) -> None:
        super().__init__(settings)
        parsed = self._settings = parse(settings, _Settings)
        schemes = parsed.config_groups.values()
        require("sparsity_config.format", (parsed.sparsity_config or {}).get("format", "dense"), "dense")
        require("transform_config", "..." if parsed.transform_config else None, None)
        for scheme in schemes:
            if (weights := scheme.weights) and (scheme.format or parsed.format) in _FLOAT4:
                require("group_size", weights.group_size, _FLOAT4[scheme.format or parsed.format][0])
            elif weights:
                require("format", scheme.format or parsed.format, *_LAYOUTS, *_FLOAT4)
                require("type", weights.type, "int", "float")
                require("num_bits", weights.num_bits, *(range(2, 9) if weights.type == "int" else [8]))
                require("strategy", weights.strategy or "tensor", "tensor", "channel", "group", "block")
                require("symmetric", weights.symmetric or weights.type == "int", True)
        if parsed.kv_cache_scheme or any(scheme.input_activations or scheme.output_activations for scheme in schemes):
            self.notices.append(UNQUANTIZED_ACTIVATIONS)

    def expects(self, projection: Projection, present: Mapping[str, TensorInfo]) -> dict[str, Expected]:
        (weights, layout), outputs, inputs = self._scheme(projection), projection.outputs, projection.inputs
        if layout in _FLOAT4:
            size, scale = _FLOAT4[layout]
            return {
                "weight_packed": Expected((outputs, inputs // 2), ("U8",)),
                "weight_scale": Expected((outputs, inputs // size), (scale,), growth=2),
                **({"weight_global_scale": Expected((1,), FLOATS)} if scale != "U8" else {}),
            }
        bits, (height, width) = weights.num_bits, _tile(weights, projection)
        tiles = (-(-outputs // height), -(-inputs // width))
        expected = {
            "weight_scale": Expected(tiles, FLOATS, growth=2 * height),  # with the zero points
            "weight_g_idx": Expected((inputs,), ("I32", "I64"), optional=True, growth=0),
            "weight_zero_point": Expected(tiles, ("I8", "F8_E4M3"), optional=weights.symmetric, growth=0),
        }
        if layout != "pack-quantized":
            dtype = "I8" if weights.type == "int" else "F8_E4M3"
            return expected | {
                "weight": Expected((outputs, inputs), (dtype,), growth=code_growth(bits, width) * bits / 8)
            }
        if height == 1 and not weights.symmetric:  # early versions left them unpacked
            words = Expected((words_for(outputs, bits), tiles[1]), WORDS)
            expected["weight_zero_point"] = expected["weight_zero_point"]._replace(otherwise=words)
        return expected | {
            "weight_packed": Expected((outputs, words_for(inputs, bits)), WORDS, growth=code_growth(bits, width)),
            "weight_shape": Expected((2,), ("I64", "I32"), optional=True, growth=0),
        }

    def read(self, projection: Projection, tensors: Tensors) -> list[Part]:
        (weights, layout), rows, columns = self._scheme(projection), projection.rows, projection.columns
        if layout in _FLOAT4:
            factor = 1 / tensors.read("weight_global_scale").float() if "weight_global_scale" in tensors else 1
            return [float4_part(projection, tensors, "weight_packed", "weight_scale", float(factor))]
        bits, (height, width) = weights.num_bits, _tile(weights, projection)
        scales = tile_scales(tensors, "weight_scale", projection, height)
        groups = column_groups(self.input_groups(projection, tensors), tensors, projection, width)
        if weights.type == "float":
            return [fp8_part(tensors.read("weight", rows, columns), scales, groups)]
        middle = 2 ** (bits - 1)  # packing adds it to every signed value
        if layout == "pack-quantized":
            codes = tensors.fields("weight_packed", bits, 1, rows, columns)
        else:
            codes = tensors.read("weight", rows, columns).byte() + middle
        if weights.symmetric:
            zeros = scales.new_full(scales.shape, middle)
        elif tensors.read("weight_zero_point").element_size() == 4:
            zeros = tensors.fields("weight_zero_point", bits, 0, rows).T
        else:
            zeros = tile_scales(tensors, "weight_zero_point", projection, height).float() + middle
        return [integer_part(codes, scales, zeros, groups, bits)]

    def input_groups(self, projection: Projection, tensors: Tensors) -> Tensor | None:
        if "weight_g_idx" in tensors and (tensors.read("weight_g_idx") == -1).all():  # it was never filled in
            return None
        return checked_groups(tensors, "weight_g_idx", projection, _tile(self._scheme(projection)[0], projection)[1])

    def _scheme(self, projection: Projection) -> tuple[_Weights, str]:
        """A module's own name counts before a pattern, and that before its class. Also gives its layout."""
        name, settings = projection.name, self._settings

        def named(target: str) -> bool:
            return matches(target[3:], name) if target.startswith("re:") else target == name

        tests: list[Callable[[str], bool]] = [name.__eq__, named, "Linear".__eq__]
        for test in tests if not any(map(named, settings.ignore or ())) else ():
            for scheme in settings.config_groups.values():
                if scheme.weights and any(map(test, scheme.targets)):
                    return scheme.weights, scheme.format or settings.format
        raise missing_float_weight(projection)


def _tile(weights: _Weights, projection: Projection) -> tuple[int, int]:
    """The outputs and inputs that share a scale."""
    if weights.strategy == "block" and weights.block_structure:
        return weights.block_structure
    if weights.strategy == "channel":
        return 1, projection.inputs
    if weights.strategy == "tensor" or weights.group_size is None:
        return projection.outputs, projection.inputs
    return 1, group_width(weights.group_size, projection)


FORMAT = CompressedTensors
