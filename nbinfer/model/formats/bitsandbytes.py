"""bitsandbytes: NF4 and FP4, which are codes into a table of 16 with a scale for each block, and its int8.

Blocks run through the flattened matrix, and a byte's high half comes first. The scales may be quantized in turn.
"""

from __future__ import annotations

import json
import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from nbinfer.errors import ModelError
from nbinfer.model.formats import FLOATS, Expected, Format
from nbinfer.model.packing import Tensors, take, unpack
from nbinfer.model.parts import Part, block_part, in_slices, whole_blocks
from nbinfer.model.projection import Projection
from nbinfer.model.source.files import TensorInfo
from nbinfer_kernels.planes import BLOCK, to_planes
from nbinfer_kernels.weights import BlockWeight, FloatWeight

if TYPE_CHECKING:
    from torch import Tensor

_STATES = tuple(f"weight.quant_state.bitsandbytes__{kind}" for kind in ("nf4", "fp4"))  # JSON, as bytes


class BitsAndBytes(Format):
    marker = "weight.absmax"  # for FSDP, the codes may be stored as if they were floats

    def expects(self, projection: Projection, present: Mapping[str, TensorInfo]) -> dict[str, Expected]:
        if "SCB" in present:
            shape = projection.outputs, projection.inputs
            layout = Expected((), ("U8",), optional=True, growth=0)
            return {"weight": Expected(shape, ("I8",)), "SCB": Expected(shape[:1], FLOATS), "weight_format": layout}

        def as_stored(name: str, dtypes: tuple[str, ...], **fields: Any) -> dict[str, Expected]:
            """Only the state says how long it must be."""
            return {name: Expected(present[name].shape if name in present else (), dtypes, **fields)}

        size = int(present["weight"].itemsize) if "weight" in present else 1
        expected = {
            "weight": Expected((-(-projection.outputs * projection.inputs // (2 * size)), 1), ("U8", *FLOATS)),
            "weight.quant_map": Expected((16,), FLOATS),
            **as_stored(_STATES[_STATES[1] in present], ("U8",), growth=0),
        }
        if "weight.nested_absmax" not in present:
            return expected | as_stored("weight.absmax", FLOATS)
        expected |= as_stored("weight.absmax", ("U8",), growth=4) | as_stored("weight.nested_absmax", FLOATS, growth=0)
        return expected | {"weight.nested_quant_map": Expected((256,), FLOATS, growth=0)}

    def read(self, projection: Projection, tensors: Tensors) -> list[Part]:
        import torch

        if "weight_format" in tensors and tensors.read("weight_format"):
            raise ModelError(
                f"{projection.name} in {tensors['weight'].file} is stored in a GPU's tiles, as older bitsandbytes "
                "saved a model that had run. Use the float model with quantization='int8'."
            )
        if "SCB" in tensors:
            codes = whole_blocks(tensors.read("weight", projection.rows).view(torch.uint8) ^ 0x80)
            scales = tensors.read("SCB", projection.rows).float()[:, None] / 127
            return [block_part(BlockWeight(to_planes(codes, 8), scales, codes.shape[1], zero=128), projection.columns)]
        (scales, size), inputs = _scales(projection, tensors), projection.inputs
        octets, levels = tensors.read("weight").flatten().view(torch.uint8), tensors.read("weight.quant_map").float()
        if (span := math.gcd(size, inputs)) % BLOCK:  # blocks straddle the rows at odd places, as in some vision towers
            values = levels[_codes(octets).int()][: projection.outputs * inputs].view(-1, inputs)
            values *= scales.repeat_interleave(size)[: values.numel()].view_as(values)
            own = take(take(values, 0, projection.rows), 1, projection.columns)
            return [Part(FloatWeight(own.to(tensors.dtype).contiguous()))]
        by_row = scales.repeat_interleave(size // span)[: projection.outputs * inputs // span].view(-1, inputs // span)

        def decoded(rows: Sequence[int]) -> BlockWeight:
            codes = _codes(take(octets.view(-1, inputs // 2), 0, rows))
            return BlockWeight(to_planes(codes, 4), take(by_row, 0, rows), span, levels=levels)

        return [block_part(in_slices(decoded, projection, tensors.device), projection.columns)]


def _codes(octets: Tensor) -> Tensor:
    return unpack(octets >> 4 | octets << 4, 4)


def _scales(projection: Projection, tensors: Tensors) -> tuple[Tensor, int]:
    """Of each block, and the size of one."""
    scales, shape = tensors.read("weight.absmax"), [projection.outputs, projection.inputs]
    try:
        state = json.loads(bytes(tensors.read(_STATES[_STATES[1] in tensors]).tolist()))
        if state["shape"] != shape or len(scales) != -(-math.prod(shape) // state["blocksize"]):
            raise ValueError(f"it describes {state['shape']} in blocks of {state['blocksize']}, not {shape}")
        if "weight.nested_absmax" in tensors:
            outer = tensors.read("weight.nested_absmax").repeat_interleave(state["nested_blocksize"])[: len(scales)]
            scales = tensors.read("weight.nested_quant_map")[scales.int()] * outer + state["nested_offset"]
    except (ArithmeticError, LookupError, TypeError, ValueError) as error:
        raise ModelError(
            f"The quant_state of {projection.name} in {tensors['weight'].file} does not fit it: {error}. Check that "
            "config.json belongs to these weights."
        ) from None
    return scales.float(), state["blocksize"]


FORMAT = BitsAndBytes
