"""VPTQ: each code picks a vector of outputs from a codebook, and maybe a second one to add to it.

The stored columns are the outliers, then `group_num` groups, each with codebooks of its own. `perm` names their inputs.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import msgspec

from nbinfer.errors import ModelError
from nbinfer.model.formats import (
    FLOATS,
    WORDS,
    Expected,
    Format,
    Size,
    missing_float_weight,
    parse,
    require,
)
from nbinfer.model.packing import Tensors, words_for
from nbinfer.model.parts import Part
from nbinfer.model.projection import Projection
from nbinfer.model.source.files import TensorInfo
from nbinfer_kernels.weights import CodebookWeight

if TYPE_CHECKING:
    from torch import Tensor

_HALF_WORDS = ("I16", "U16", "F16")  # whatever the type says, the bits are an unsigned integer
_SIZES = [2**bits for bits in range(1, 17)]


class _Layer(msgspec.Struct):
    """Each pair is for the outliers, then for the other columns."""

    vector_lens: tuple[int, Size]
    num_centroids: tuple[int, int]
    num_res_centroids: tuple[int, int]
    group_size: Size
    group_num: Size = 1
    outlier_size: int = 0
    enable_norm: bool = False
    enable_perm: bool = False
    is_indice_packed: bool = False
    vector_quant_dim: str = "out"

    @property
    def outliers(self) -> int:
        return self.outlier_size if self.vector_lens[0] > 1 and self.num_centroids[0] > 0 else 0

    @property
    def residuals(self) -> int:
        return max(self.num_res_centroids[1], 0)

    @property
    def code_bits(self) -> int:
        return (self.num_centroids[1] * max(self.residuals, 1)).bit_length() - 1


class _Settings(msgspec.Struct):
    config_for_layers: dict[str, _Layer] = {}
    shared_layer_config: dict[str, _Layer] = {}  # by the last part of a module's name


class Vptq(Format):
    def __init__(self, settings: dict[str, Any]) -> None:
        super().__init__(settings)
        self._settings = parse(settings, _Settings)
        for layer in (*self._settings.config_for_layers.values(), *self._settings.shared_layer_config.values()):
            require("vector_quant_dim", layer.vector_quant_dim, "out")
            for size in (layer.num_centroids[1], layer.residuals or 2, layer.num_centroids[0] if layer.outliers else 2):
                require("num_centroids", size, *_SIZES)

    def expects(self, projection: Projection, present: Mapping[str, TensorInfo]) -> dict[str, Expected]:
        layer, inputs = self._layer(projection), projection.inputs
        if layer.outliers + layer.group_num * layer.group_size != inputs:
            raise ModelError(
                f"In config.json, outlier_size, group_num and group_size of {projection.name} do not add up to its "
                f"{inputs} inputs. Check that the config belongs to these weights."
            )
        length, groups = layer.vector_lens[1], layer.group_num
        lines = (groups, -(-projection.outputs // length))
        expected = {"centroids.weight": Expected((groups, layer.num_centroids[1] * length), FLOATS, shared=True)}
        if layer.is_indice_packed:
            expected["indices"] = Expected((*lines, words_for(layer.group_size, layer.code_bits)), WORDS)
        else:
            names = ["indices", "res_indices"] if layer.residuals else ["indices"]
            expected |= dict.fromkeys(names, Expected((*lines, layer.group_size), _HALF_WORDS))
        if layer.residuals:
            expected["res_centroids.weight"] = Expected((groups, layer.residuals * length), FLOATS, shared=True)
        if layer.outliers:
            length = layer.vector_lens[0]
            expected["outlier_centroids.weight"] = Expected((1, layer.num_centroids[0] * length), FLOATS, shared=True)
            expected["outlier_indices"] = Expected((1, -(-projection.outputs // length), layer.outliers), _HALF_WORDS)
        if layer.enable_perm:
            expected["perm"] = Expected((inputs,), ("I16", "U16", "I32", "I64"), growth=0)
        if layer.enable_norm:
            expected |= dict.fromkeys(("weight_scale", "weight_bias"), Expected((inputs,), FLOATS, growth=2))
        return expected

    def read(self, projection: Projection, tensors: Tensors) -> list[Part]:
        layer, inputs = self._layer(projection), tensors.indexes(projection.columns)
        places = _stored_places(projection, tensors)[inputs]
        scales = tensors.read("weight_scale")[inputs].float() if layer.enable_norm else (inputs * 0 + 1).float()
        offsets = tensors.read("weight_bias")[inputs].float() if layer.enable_norm else scales * 0
        parts = []
        for group in range(-1 if layer.outliers else 0, layer.group_num):  # -1 is the outliers
            first = 0 if group < 0 else layer.outliers + group * layer.group_size
            columns = ((places >= first) & (places < layer.outliers + (group + 1) * layer.group_size)).nonzero()[:, 0]
            if not len(columns):
                continue
            length = layer.vector_lens[group >= 0]
            lines, outputs, rows = _covering_lines(tensors.indexes(projection.rows), length)
            codes, centroids, residuals = _read_group(layer, tensors, group, lines)
            codes = codes[:, places[columns] - first].contiguous()
            weight = CodebookWeight(codes, centroids, residuals, scales[columns], offsets[columns], outputs)
            parts.append(Part(weight, None if len(columns) == len(inputs) else columns, rows))
        return parts

    def _layer(self, projection: Projection) -> _Layer:
        shared = self._settings.shared_layer_config.get(projection.name.rpartition(".")[2])
        if layer := self._settings.config_for_layers.get(projection.name, shared):
            return layer
        raise missing_float_weight(projection)


def _stored_places(projection: Projection, tensors: Tensors) -> Tensor:
    """The stored column of each input."""
    in_order = tensors.indexes(range(projection.inputs))
    if "perm" not in tensors:
        return in_order
    inputs, places = _unsigned(tensors.read("perm")).sort()
    if not inputs.equal(in_order):
        raise ModelError(f"{projection.name}.perm does not name each input once. Download the model again.")
    return places


def _covering_lines(rows: Tensor, length: int) -> tuple[list[int], int, Tensor | None]:
    """The lines of codes that give `rows`, how many outputs to take from them, and which of those are wanted."""
    lines, line_of_row = (rows // length).unique(return_inverse=True)
    wanted = line_of_row * length + rows % length
    in_order = wanted[0] == 0 and (wanted.diff() == 1).all()
    return lines.tolist(), int(wanted.max()) + 1, None if in_order else wanted


def _read_group(layer: _Layer, tensors: Tensors, group: int, lines: list[int]) -> tuple[Tensor, Tensor, Tensor | None]:
    """Its codes, centroids and residuals."""
    if group < 0:
        codes = _unsigned(tensors.read("outlier_indices", None, lines)[0])
        centroids, residuals = tensors.read("outlier_centroids.weight").view(-1, layer.vector_lens[0]), None
        return (codes % len(centroids)).int(), centroids, residuals
    own, length = range(group, group + 1), layer.vector_lens[1]
    centroids = tensors.read("centroids.weight", own).view(-1, length)
    residuals = tensors.read("res_centroids.weight", own).view(-1, length) if layer.residuals else None
    if layer.is_indice_packed:
        codes = tensors.fields("indices", layer.code_bits, 2, own, lines, range(layer.group_size))
    else:
        codes = _unsigned(tensors.read("indices", own, lines)) % len(centroids)
        if layer.residuals:
            codes += _unsigned(tensors.read("res_indices", own, lines)) % layer.residuals * len(centroids)
    return codes[0].int(), centroids, residuals


def _unsigned(values: Tensor) -> Tensor:
    import torch

    return values.view(torch.int16).long() & 0xFFFF if values.element_size() == 2 else values.long()


FORMAT = Vptq
