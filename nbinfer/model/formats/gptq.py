"""GPTQ: `qweight` packs consecutive inputs into a word, and `qzeros` consecutive outputs."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import msgspec

from nbinfer.model.formats import (
    FLOATS,
    WORDS,
    Expected,
    Format,
    checked_groups,
    code_growth,
    column_groups,
    group_width,
    matches,
    parse,
    require,
)
from nbinfer.model.packing import Tensors, take, unpack, words_for
from nbinfer.model.parts import Part, integer_part
from nbinfer.model.projection import Projection
from nbinfer.model.source.files import TensorInfo

if TYPE_CHECKING:
    from torch import Tensor

_SAMPLED_OUTPUTS = 256
# What GPTQModel takes from whole words of zero points, so that a 0 borrows from its neighbour.
_BORROWED = {2: [0x55555555], 3: [0x24924924, 0x92492492, 0x49249249], 4: [0x11111111], 8: [0x01010101]}


class _Settings(msgspec.Struct):
    bits: int
    group_size: int | None = 128
    desc_act: bool | None = False
    checkpoint_format: str | None = None
    format: str | None = None
    is_marlin_format: bool | None = False
    pack_dtype: str = "int32"
    dynamic: dict[str, Any] | None = None  # patterns of module names, to the settings that differ for those
    meta: Any = None


class Gptq(Format):
    def __init__(self, settings: dict[str, Any]) -> None:
        super().__init__(settings)
        common = self._common = parse(settings, _Settings)
        label = "marlin" if common.is_marlin_format else (common.checkpoint_format or common.format or "gptq").lower()
        require("checkpoint_format", label, "gptq", "gptq_v2")
        require("pack_dtype", common.pack_dtype, "int32")
        self._special = {
            pattern.removeprefix("+:"): parse(settings | changes, _Settings)
            for pattern, changes in (common.dynamic or {}).items()
            if not pattern.startswith("-:") and isinstance(changes, dict)  # the others are left in float
        }
        for each in (common, *self._special.values()):
            require("bits", each.bits, 2, 3, 4, 8)
        if any(each.bits < 4 for each in (common, *self._special.values())):
            self.notices.append("GPTQ weights of 2 or 3 bits are stored in 4 as they load, and take that much memory.")
        # The first version of the format stores each zero point less one.
        self._first_version = ["borrowed", "less one"] if "gptqmodel" in str(common.meta) else ["less one"]
        self._labelled_v2 = label == "gptq_v2"
        self._conventions: dict[int, str] = {}  # by bits

    def expects(self, projection: Projection, present: Mapping[str, TensorInfo]) -> dict[str, Expected]:
        settings, outputs, inputs = self._settings(projection), projection.outputs, projection.inputs
        bits, size = settings.bits, group_width(settings.group_size, projection)
        groups = -(-inputs // size)
        return {
            "qweight": Expected((words_for(inputs, bits), outputs), WORDS, growth=code_growth(bits, size)),
            "qzeros": Expected((groups, words_for(outputs, bits)), WORDS, growth=16 / bits),
            "scales": Expected((groups, outputs), FLOATS),
            "g_idx": Expected((inputs,), ("I32", "I64"), optional=not settings.desc_act or groups == 1, growth=0),
        }

    def read(self, projection: Projection, tensors: Tensors) -> list[Part]:
        bits = self._settings(projection).bits
        if bits not in self._conventions:
            self._conventions[bits] = self._find_convention(projection, tensors, bits)
        codes = tensors.fields("qweight", bits, 0, projection.columns, projection.rows)
        zeros = take(_zeros(tensors, bits, self._conventions[bits]), 1, projection.rows)
        scales = tensors.read("scales", None, projection.rows)
        return [integer_part(codes, scales.T, zeros.T, self._groups(projection, tensors), bits)]

    def input_groups(self, projection: Projection, tensors: Tensors) -> Tensor | None:
        size = group_width(self._settings(projection).group_size, projection)
        return checked_groups(tensors, "g_idx", projection, size)

    def _settings(self, projection: Projection) -> _Settings:
        special = (settings for pattern, settings in self._special.items() if matches(pattern, projection.name))
        return next(special, self._common)

    def _groups(self, projection: Projection, tensors: Tensors) -> Tensor:
        size = group_width(self._settings(projection).group_size, projection)
        return column_groups(self.input_groups(projection, tensors), tensors, projection, size)

    def _find_convention(self, projection: Projection, tensors: Tensors, bits: int) -> str:
        """The labelled one, unless the codes plainly fit another. Every rank judges by the same sample."""
        sample = Projection.whole(projection.name, min(projection.outputs, _SAMPLED_OUTPUTS), projection.inputs)
        codes = tensors.fields("qweight", bits, 0, sample.columns, sample.rows).float()
        present, groups, counts = self._groups(sample, tensors).unique(return_inverse=True, return_counts=True)
        means = codes.new_zeros(len(codes), len(present)).index_add_(1, groups, codes).div_(counts).T
        order = ["plain", *self._first_version] if self._labelled_v2 else [*self._first_version, "plain"]
        fitting = (way for way in order if _fit(_zeros(tensors, bits, way)[present, : len(codes)].float(), means, bits))
        found = next(fitting, order[0])
        if (found == "plain") != self._labelled_v2:
            label, truth = ("gptq_v2", "gptq") if self._labelled_v2 else ("gptq", "gptq_v2")
            self.notices.append(
                f"This checkpoint is labelled {label!r}, but its zero points are stored as in {truth!r}, and are read "
                f"so. Set checkpoint_format to {truth!r} in config.json's quantization_config to silence this."
            )
        return found


def _zeros(tensors: Tensors, bits: int, convention: str) -> Tensor:
    """`[groups, outputs]`"""
    words = tensors.read("qzeros")
    if convention == "borrowed":
        wide, taken = words.long(), _BORROWED[bits]
        for place, amount in enumerate(taken):
            wide[:, place :: len(taken)] += amount
        words = wide.int()
    zeros = unpack(words, bits)
    return (zeros + 1) & (2**bits - 1) if convention == "less one" else zeros


def _fit(zeros: Tensor, mean_codes: Tensor, bits: int) -> bool:
    """Symmetric zero points lie in the middle. Others follow the mean codes, since weights average to nearly 0.

    A step of 8 bits is too fine for the second test.
    """
    gaps = mean_codes - zeros
    follows = bits <= 4 and gaps.numel() > 1 and gaps.mean().abs() < 0.25 and gaps.var() < 0.7 * zeros.var()
    return bool(follows or (zeros == 2 ** (bits - 1)).all())


FORMAT = Gptq
