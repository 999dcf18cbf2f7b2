"""Block weights, which are read in place, since a tied embedding shares them. A slab is one block."""

from __future__ import annotations

import triton
import triton.language as tl

from nbinfer_kernels import planes
from nbinfer_kernels.cuda.checks import require
from nbinfer_kernels.cuda.formats.packed import Packed
from nbinfer_kernels.weights import BlockWeight

_BLOCK = tl.constexpr(planes.BLOCK)


def pack(weight: BlockWeight, tensor_cores: bool) -> Packed:
    (outputs, inputs), slabs = weight.shape, 2 if tensor_cores else 1
    for name, tensor, dtype, shape in weight.layout():
        require(name, tensor, shape, dtype)
    stand_in = weight.span_scales[:1]  # for what the weight lacks, which is never read
    optional = (weight.scales, weight.mins, weight.span_mins, weight.levels)
    tensors = (weight.planes, weight.span_scales, *(stand_in if each is None else each for each in optional))
    # Spans that cover a whole row are the same program whatever the inputs.
    span_blocks = 0 if weight.span >= inputs else weight.span // planes.BLOCK
    has = (int(each is not None) for each in (weight.scales, weight.mins, weight.levels))
    form = (slabs, weight.bits, planes.FIELDS[weight.bits][0], weight.group_size, span_blocks, weight.zero, *has)
    return Packed(_read, tensors, form, outputs, inputs, outputs, slabs * planes.BLOCK, planes.BLOCK)


@triton.jit
def _fields(plane, exists, WIDTH: tl.constexpr, LANES: tl.constexpr):
    words = tl.load(plane + tl.arange(0, WIDTH)[None, :], exists, 0)
    place = tl.arange(0, _BLOCK // WIDTH)[None, None, :]
    fields = (words[:, :, None] >> (place % 4 * 8 + place // 4 * WIDTH)) & (2**WIDTH - 1)
    return tl.reshape(fields, (LANES, _BLOCK))


@triton.jit
def _by_group(table, block, exists, GROUP: tl.constexpr):
    if GROUP == _BLOCK:
        return tl.load(table + block, exists, 0).to(tl.float32)
    else:
        first, second = tl.load(table + 2 * block, exists, 0), tl.load(table + 2 * block + 1, exists, 0)
        return tl.where(tl.arange(0, _BLOCK)[None, :] < GROUP, first.to(tl.float32), second.to(tl.float32))


@triton.jit
def _read(
    step,
    first,
    end,
    inputs,
    LANES: tl.constexpr,
    DTYPE: tl.constexpr,
    FORM: tl.constexpr,
    words,
    span_scales,
    scales,
    mins,
    span_mins,
    levels,
):
    SLABS: tl.constexpr = FORM[0]
    BITS: tl.constexpr = FORM[1]
    LOW_BITS: tl.constexpr = FORM[2]
    GROUP: tl.constexpr = FORM[3]
    SPAN_BLOCKS: tl.constexpr = FORM[4]  # 0 if there is only one span
    ZERO: tl.constexpr = FORM[5]
    HAS_SCALES: tl.constexpr = FORM[6]
    HAS_MINS: tl.constexpr = FORM[7]
    HAS_LEVELS: tl.constexpr = FORM[8]
    blocks, lane = inputs // _BLOCK, (first + tl.arange(0, LANES)[:, None]).to(tl.int64)
    slabs = ()
    for index in tl.static_range(SLABS):
        place = step * SLABS + index
        exists, block = lane < tl.where(place < blocks, end, 0), lane * blocks + place
        codes = _fields(words + block * BITS, exists, LOW_BITS, LANES)
        if BITS > LOW_BITS:
            codes |= _fields(words + block * BITS + LOW_BITS, exists, BITS - LOW_BITS, LANES) << LOW_BITS
        values = tl.load(levels + codes) if HAS_LEVELS else (codes - ZERO).to(tl.float32)
        span = lane * ((blocks + SPAN_BLOCKS - 1) // SPAN_BLOCKS) + place // SPAN_BLOCKS if SPAN_BLOCKS else lane
        scale = tl.load(span_scales + span, exists, 0.0)
        if HAS_SCALES:
            scale = scale * _by_group(scales, block, exists, GROUP)
        slab = values * scale
        if HAS_MINS:
            slab -= tl.load(span_mins + span, exists, 0.0) * _by_group(mins, block, exists, GROUP)
        slabs += (slab.to(DTYPE),)  # type: ignore[assignment]
    return slabs
