"""AWQ's GEMM layout: `qweight` and `qzeros` both pack eight outputs into a word, interleaved."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import msgspec

from nbinfer.model.formats import (
    FLOATS,
    WORDS,
    Expected,
    Format,
    code_growth,
    column_groups,
    group_width,
    parse,
    require,
)
from nbinfer.model.packing import Tensors, covering_words, take, unpack, words_for
from nbinfer.model.parts import Part, integer_part
from nbinfer.model.projection import Projection
from nbinfer.model.source.files import TensorInfo

if TYPE_CHECKING:
    from torch import Tensor


class _Settings(msgspec.Struct):
    bits: int = 4
    group_size: int | None = 128
    version: str | None = None
    format: str | None = None


class Awq(Format):
    def __init__(self, settings: dict[str, Any]) -> None:
        super().__init__(settings)
        parsed = parse(settings, _Settings)
        require("bits", parsed.bits, 4)
        require("version", (parsed.version or parsed.format or "gemm").lower(), "gemm")
        self._group_size = parsed.group_size

    def expects(self, projection: Projection, present: Mapping[str, TensorInfo]) -> dict[str, Expected]:
        size, words = group_width(self._group_size, projection), words_for(projection.outputs, 4)
        groups = -(-projection.inputs // size)
        return {
            "qweight": Expected((projection.inputs, words), WORDS, growth=code_growth(4, size)),
            "qzeros": Expected((groups, words), WORDS, growth=4),
            "scales": Expected((groups, projection.outputs), FLOATS),
        }

    def read(self, projection: Projection, tensors: Tensors) -> list[Part]:
        words, within = covering_words(projection.rows, 4)
        codes = take(_by_output(tensors.read("qweight", projection.columns, words)), 0, within)
        zeros = take(_by_output(tensors.read("qzeros", None, words)), 0, within)
        groups = column_groups(None, tensors, projection, group_width(self._group_size, projection))
        return [integer_part(codes, tensors.read("scales", None, projection.rows).T, zeros, groups, 4)]


def _by_output(words: Tensor) -> Tensor:
    """`[rows, outputs / 8]` words as `[outputs, rows]` codes. A word's nibbles hold outputs 0, 2, 4, 6, 1, 3, 5, 7."""
    nibbles = unpack(words.T, 4).view(words.shape[1], words.shape[0], 2, 4)
    return nibbles.permute(0, 3, 2, 1).reshape(-1, words.shape[0])


FORMAT = Awq
