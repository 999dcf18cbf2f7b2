"""GGUF's quantized types. Each row of a tensor is a run of blocks, which hold both codes and scales."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from nbinfer.model.formats import FLOATS, Expected, Format
from nbinfer.model.packing import Tensors, take
from nbinfer.model.parts import Part, block_part, float4_weight, in_slices
from nbinfer.model.projection import Projection
from nbinfer.model.source.files import TensorInfo
from nbinfer_kernels.planes import to_planes
from nbinfer_kernels.weights import BlockWeight, FloatWeight

if TYPE_CHECKING:
    from torch import Tensor

_SPAN = 256  # weights in a block of a K type
_IQ4_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)


class Gguf(Format):
    packs_embeddings = True

    def __init__(self, settings: dict[str, Any]) -> None:
        super().__init__(settings)
        if unread := settings.get("unread"):
            self.notices.append(
                f"The file has settings that nbinfer does not know: {', '.join(unread)}. If they change the "
                "arithmetic, the answers will be wrong."
            )
        self._first_notices, self._widened_bytes = len(self.notices), 0
        self._widened: set[str] = set()
        self._widened_types: set[str] = set()

    def expects(self, projection: Projection, present: Mapping[str, TensorInfo]) -> dict[str, Expected]:
        shape = projection.outputs, projection.inputs
        if "weight" not in present:
            return {"weight": Expected(shape, FLOATS)}
        info = present["weight"]
        if info.dtype in _TYPES:
            return {"weight": Expected(shape, (info.dtype,), growth=_TYPES[info.dtype][1] / 8 / info.itemsize)}
        self._note_widened(projection, info)
        return {"weight": Expected(shape, (info.dtype,), growth=2 / info.itemsize)}

    def read(self, projection: Projection, tensors: Tensors) -> list[Part]:
        import gguf
        import torch

        kind = gguf.GGMLQuantizationType[tensors["weight"].dtype]

        def decoded(rows: Any) -> BlockWeight | FloatWeight:
            stored = tensors.read("weight", rows)
            if kind.name in _TYPES:
                return _TYPES[kind.name][0](stored.unflatten(1, (-1, gguf.GGML_QUANT_SIZES[kind][1])))
            values = torch.from_numpy(gguf.dequantize(stored.cpu().numpy(), kind)).to(stored.device, tensors.dtype)
            return FloatWeight(take(values, 1, projection.columns).contiguous())

        weight = in_slices(decoded, projection, tensors.device)
        return [block_part(weight, projection.columns) if isinstance(weight, BlockWeight) else Part(weight)]

    def _note_widened(self, projection: Projection, info: TensorInfo) -> None:
        if projection.name not in self._widened:
            self._widened.add(projection.name)
            self._widened_types.add(info.dtype)
            self._widened_bytes += 2 * projection.outputs * projection.inputs
            self.notices[self._first_notices :] = [
                f"nbinfer has no kernels for {', '.join(sorted(self._widened_types))}, so those weights are held in "
                f"float. At 16 bits they take {self._widened_bytes / 2**20:,.1f} MiB. A Q4_K_M file would stay packed."
            ]


def _fields(octets: Tensor, width: int, run: int) -> Tensor:
    """`[rows, blocks, codes]`. Each `run` of bytes holds so many codes in its lowest bits, then as many in the next."""
    import torch

    shifts = torch.arange(0, 8, width, dtype=torch.uint8, device=octets.device)[:, None]
    return (octets.unflatten(2, (-1, 1, run)) >> shifts).bitwise_and_(2**width - 1).flatten(2)


def _halves(octets: Tensor) -> Tensor:
    """`[rows, blocks]` float16, from two bytes of each block."""
    import torch

    return octets.contiguous().view(torch.float16).flatten(1)


def _legacy(bits: int, has_mins: bool = False) -> Callable[[Tensor], BlockWeight]:
    """Blocks of 32: a scale, perhaps the least value, perhaps the fifth bits, and the rest of the codes."""

    def decode(blocks: Tensor) -> BlockWeight:
        rest, ones = blocks[..., 2 + 2 * has_mins :], blocks.new_ones(len(blocks), 1).float()
        codes = rest ^ 0x80 if bits == 8 else _fields(rest[..., -16:], 4, 16)
        if bits == 5:
            codes |= _fields(rest[..., :4], 1, 1) << 4
        weight = BlockWeight(to_planes(codes.flatten(1), bits), ones, 32 * blocks.shape[1], _halves(blocks[..., :2]))
        if has_mins:
            return replace(weight, mins=-_halves(blocks[..., 2:4]), span_mins=ones)
        return replace(weight, zero=2 ** (bits - 1))

    return decode


def _k_type(
    codes: Tensor, bits: int, scale: Tensor, scales: Tensor, least: tuple[Tensor, Tensor] | None = None, **fields: Any
) -> BlockWeight:
    """Blocks of 256, in which each group's small scale and min multiply the block's."""
    if least:
        fields |= {"span_mins": _halves(least[0]).float(), "mins": least[1].flatten(1).char().contiguous()}
    planes, small = to_planes(codes.flatten(1), bits), scales.flatten(1).char().contiguous()
    return BlockWeight(planes, _halves(scale).float(), _SPAN, small, _SPAN // scales.shape[2], **fields)


def _q2_k(blocks: Tensor) -> BlockWeight:
    both, codes, scale, least = blocks.split([16, 64, 2, 2], dim=2)
    return _k_type(_fields(codes, 2, 32), 2, scale, both & 15, (least, both >> 4))


def _q3_k(blocks: Tensor) -> BlockWeight:
    high, low, scales_low, scales_high, scale = blocks.split([32, 64, 8, 4, 2], dim=2)
    scales = (_fields(scales_low, 4, 8) | _fields(scales_high, 2, 4) << 4).char() - 32
    return _k_type(_fields(low, 2, 32) | _fields(high, 1, 32) << 2, 3, scale, scales, zero=4)


def _q4_or_q5_k(blocks: Tensor) -> BlockWeight:
    import torch

    scale, least, first_scales, first_mins, last, high, low = blocks.tensor_split([2, 4, 8, 12, 16, -128], dim=2)
    # Of the six bits of the last four scales and mins, the top two lie above the first four's.
    scales = torch.cat([first_scales & 63, last & 15 | first_scales >> 6 << 4], dim=2)
    mins = torch.cat([first_mins & 63, last >> 4 | first_mins >> 6 << 4], dim=2)
    codes = _fields(low, 4, 32) | _fields(high, 1, 32) << 4 if high.numel() else _fields(low, 4, 32)
    return _k_type(codes, 5 if high.numel() else 4, scale, scales, (least, mins))


def _q6_k(blocks: Tensor) -> BlockWeight:
    low, high, scales, scale = blocks.split([128, 64, 16, 2], dim=2)
    return _k_type(_fields(low, 4, 64) | _fields(high, 2, 32) << 4, 6, scale, scales, zero=32)


def _iq4_nl(blocks: Tensor) -> BlockWeight:
    weight = _legacy(4)(blocks)
    return replace(weight, zero=0, levels=weight.span_scales.new_tensor(_IQ4_LEVELS))


def _iq4_xs(blocks: Tensor) -> BlockWeight:
    scale, high, low, codes = blocks.split([2, 2, 4, 128], dim=2)
    weight = _k_type(_fields(codes, 4, 16), 4, scale, (_fields(low, 4, 1) | _fields(high, 2, 1) << 4).char() - 32)
    return replace(weight, levels=weight.span_scales.new_tensor(_IQ4_LEVELS))


def _mxfp4(blocks: Tensor) -> BlockWeight:
    return float4_weight(_fields(blocks[..., 1:], 4, 16).flatten(1), blocks[..., 0])


# Each type's decoder, and the bits that a weight then takes.
_TYPES: dict[str, tuple[Callable[[Tensor], BlockWeight], float]] = {
    "Q4_0": (_legacy(4), 4.5),
    "Q4_1": (_legacy(4, has_mins=True), 5),
    "Q5_0": (_legacy(5), 5.5),
    "Q5_1": (_legacy(5, has_mins=True), 6),
    "Q8_0": (_legacy(8), 8.5),
    "Q2_K": (_q2_k, 3.25),
    "Q3_K": (_q3_k, 3.625),
    "Q4_K": (_q4_or_q5_k, 4.75),
    "Q5_K": (_q4_or_q5_k, 5.75),
    "Q6_K": (_q6_k, 6.625),
    "IQ4_NL": (_iq4_nl, 4.5),
    "IQ4_XS": (_iq4_xs, 4.375),
    "MXFP4": (_mxfp4, 4.5),
}

FORMAT = Gguf
