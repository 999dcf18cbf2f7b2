"""Vector-quantized weights: each code is looked up as the matmul needs it.

A step has 32 inputs, whose codes of `b` bits fill `b` 32-bit words: the stream is `[vectors, steps, b]`. Codebooks are
padded so that a thread fetches a *piece* of a vector, up to 8 lanes, in one aligned load.
"""

from __future__ import annotations

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from nbinfer_kernels.cuda.checks import require
from nbinfer_kernels.cuda.formats.packed import MOST_LANES, Packed
from nbinfer_kernels.weights import CodebookWeight

_STEP = tl.constexpr(32)
_LONGEST_PIECE = 8


def pack(weight: CodebookWeight, dtype: torch.dtype) -> Packed:
    outputs, inputs = weight.shape
    books = [book for book in (weight.centroids, weight.residuals) if book is not None]
    size, vector = weight.centroids.shape
    if any(len(book) & (len(book) - 1) or book.shape[1] != vector for book in books) or weight.code_bits > 32:
        raise ValueError(f"codebooks of shapes {[tuple(book.shape) for book in books]} do not fit codes of 32 bits")
    require("codes", weight.codes.contiguous(), (triton.cdiv(outputs, vector), inputs), torch.int32)
    piece = min(triton.next_power_of_2(vector), _LONGEST_PIECE)
    vector_lanes, extra_inputs = triton.cdiv(vector, piece) * piece, -inputs % _STEP.value
    lanes = len(weight.codes) * vector_lanes
    extra_vectors = triton.cdiv(-lanes % MOST_LANES, vector_lanes)
    bits = max(weight.code_bits, 1)
    codes = weight.codes if weight.code_bits else torch.zeros_like(weight.codes)
    scales, offsets = (F.pad(part.float(), (0, extra_inputs)) for part in (weight.scales, weight.offsets))
    require("scales and offsets", scales + offsets, (inputs + extra_inputs,), torch.float32)
    tensors = (
        _bit_stream(F.pad(codes, (0, extra_inputs, 0, extra_vectors)), bits),
        F.pad(torch.cat([book.to(dtype) for book in books]), (0, vector_lanes - vector)).contiguous(),
        scales,
        offsets,
    )
    form = (bits, size.bit_length() - 1, len(books), piece, vector_lanes)
    return Packed(_read, tensors, form, outputs, inputs, lanes, _STEP.value, _STEP.value, vector, vector_lanes)


def _bit_stream(codes: Tensor, bits: int) -> Tensor:
    codes = codes.unflatten(1, (-1, _STEP.value))
    words = codes.new_zeros(*codes.shape[:2], bits)
    for index in range(_STEP.value):
        word, shift = divmod(index * bits, 32)
        code = (codes[..., index].long() & (2**bits - 1)) << shift
        words[..., word] |= code.int()
        if shift + bits > 32:
            words[..., word + 1] |= (code >> 32).int()
    return words


@triton.jit
def _read(
    step,
    first,
    end,
    inputs,
    LANES: tl.constexpr,
    DTYPE: tl.constexpr,
    FORM: tl.constexpr,
    stream,
    books,
    scales,
    offsets,
):
    BITS: tl.constexpr = FORM[0]
    CENTROID_BITS: tl.constexpr = FORM[1]
    BOOKS: tl.constexpr = FORM[2]
    PIECE: tl.constexpr = FORM[3]
    VECTOR_LANES: tl.constexpr = FORM[4]
    PIECES: tl.constexpr = VECTOR_LANES // PIECE
    piece = first // PIECE + tl.arange(0, LANES // PIECE)[:, None]
    column = tl.arange(0, _STEP)[None, :]
    line = stream + (piece // PIECES).to(tl.int64) * ((inputs + _STEP - 1) // _STEP * BITS) + step * BITS
    low, high = tl.load(line + column * BITS // 32), tl.load(line + (column * BITS + BITS - 1) // 32)
    both = (high.to(tl.int64) << 32) | low.to(tl.uint32, bitcast=True).to(tl.int64)
    code = (both >> (column * BITS % 32)) & (2**BITS - 1)

    within = books + (piece % PIECES * PIECE)[:, :, None] + tl.arange(0, PIECE)[None, None, :]
    vectors = tl.load(within + (code & (2**CENTROID_BITS - 1)).to(tl.int32)[:, :, None] * VECTOR_LANES)
    if BOOKS == 2:
        vectors += tl.load(
            within + ((code >> CENTROID_BITS).to(tl.int32) + 2**CENTROID_BITS)[:, :, None] * VECTOR_LANES
        )
    column += step * _STEP
    weights = vectors * tl.load(scales + column)[:, :, None] + tl.load(offsets + column)[:, :, None]
    return (tl.reshape(tl.permute(weights.to(DTYPE), (0, 2, 1)), (LANES, _STEP)),)
