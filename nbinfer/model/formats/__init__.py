"""A file for each `quant_method`, whose `FORMAT` is a subclass of `Format`. Importing one does not import torch."""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple, TypeVar

import msgspec

from nbinfer.errors import ModelError
from nbinfer.model.packing import Tensors
from nbinfer.model.parts import Part, kernel_bits, padded
from nbinfer.model.projection import Projection
from nbinfer.model.source.files import TensorInfo

if TYPE_CHECKING:
    from torch import Tensor

FLOATS = ("F16", "BF16", "F32")
WORDS = ("I32",)
UNQUANTIZED_ACTIVATIONS = (
    "This checkpoint also declares quantized activations or a quantized cache. nbinfer takes only its weights and "
    "leaves those scales unused, which costs no accuracy. quant_policy sets the cache's width."
)

Size = Annotated[int, msgspec.Meta(gt=0)]
_Settings = TypeVar("_Settings")


class Expected(NamedTuple):
    shape: tuple[int, ...]
    dtypes: tuple[str, ...]
    optional: bool = False
    growth: float = 1  # its bytes in memory for each byte in the file
    shared: bool = False  # every rank keeps all of it
    otherwise: Expected | None = None  # another form that some writers use


class Format(ABC):
    """Made from `quantization_config`. It sees only the modules that have no float `weight`."""

    spare: re.Pattern[str] | None = None  # finds the tensors that it knows and has no use for
    marker = ""  # the end of a tensor's name which shows that its module is quantized, whatever the type of `weight`
    packs_embeddings = False  # it gives an embedding as a block weight

    def __init__(self, settings: dict[str, Any]) -> None:
        self.notices: list[str] = []  # reading may add more

    @abstractmethod
    def expects(self, projection: Projection, present: Mapping[str, TensorInfo]) -> dict[str, Expected]:
        """The whole module's tensors but its bias, by the ends of their names. `present` has those in the files."""

    @abstractmethod
    def read(self, projection: Projection, tensors: Tensors) -> list[Part]:
        """The projection's rows and columns, from tensors that are as expected."""

    def input_groups(self, projection: Projection, tensors: Tensors) -> Tensor | None:
        """The group of each of the module's inputs, if the checkpoint has a table of them."""
        return None


def parse(settings: object, kind: type[_Settings], where: str = "quantization_config") -> _Settings:
    try:
        return msgspec.convert(settings, kind, strict=False)
    except msgspec.ValidationError as error:
        raise ModelError(f"{where} in config.json is not valid: {error}.") from None


def require(key: str, value: object, *supported: object) -> None:
    if value not in supported:
        raise ModelError(
            f"quantization_config in config.json has {key}={value!r}, but nbinfer reads only "
            f"{' or '.join(map(repr, supported))}. Use another release of the model."
        )


def matches(pattern: str, name: str) -> bool:
    try:
        return bool(re.match(pattern, name))
    except re.error as error:
        raise ModelError(f"quantization_config in config.json has the bad pattern {pattern!r}: {error}.") from None


def missing_float_weight(projection: Projection) -> ModelError:
    return ModelError(
        f"The checkpoint has no tensor {projection.name}.weight in float, and quantization_config in config.json does "
        "not cover that module. Check that the config belongs to these weights."
    )


def group_width(group_size: int | None, projection: Projection) -> int:
    if group_size is not None and (group_size == 0 or group_size < -1):
        raise ModelError(f"quantization_config in config.json has group_size={group_size}. It must be positive or -1.")
    return projection.inputs if group_size in (None, -1) else min(group_size or 0, projection.inputs)


def code_growth(bits: int, group_size: int) -> float:
    return kernel_bits(bits) / bits * padded(group_size) / group_size


def checked_groups(tensors: Tensors, name: str, projection: Projection, size: int) -> Tensor | None:
    """An act-order table, which must name only groups that exist."""
    if name not in tensors:
        return None
    groups = tensors.read(name).long()
    if groups.min() < 0 or groups.max() >= -(-projection.inputs // size):
        raise ModelError(f"{projection.name}.{name} names groups that group_size={size} has not. Check config.json.")
    return groups


def column_groups(table: Tensor | None, tensors: Tensors, projection: Projection, size: int) -> Tensor:
    """The group of each of the projection's columns."""
    columns = tensors.indexes(projection.columns)
    return columns // size if table is None else table[columns]


def tile_scales(tensors: Tensors, name: str, projection: Projection, height: int) -> Tensor:
    """`[rows, groups]`, from a table with one line for each `height` outputs."""
    table = tensors.read(name).view(-(-projection.outputs // height), -1)
    return table[tensors.indexes(projection.rows) // height]
