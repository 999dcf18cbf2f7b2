"""Codes as floats, for weights and for the cache."""

from __future__ import annotations

import torch
import triton
import triton.language as tl

FLOAT16_MAX = tl.constexpr(torch.finfo(torch.float16).max)
_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
# Each takes four bytes of codes. The first gives a register for every two bytes, and the second for every byte.
_QUARTER_BYTES = tl.constexpr(
    "{ .reg .b32 bytes, powers; mov.b32 bytes, $2; mov.b32 powers, 0x5C005C00; "
    "prmt.b32 $0, bytes, powers, 0x5150; sub.f16x2 $0, $0, powers; "
    "prmt.b32 $1, bytes, powers, 0x5352; sub.f16x2 $1, $1, powers; }"
)
_QUARTER_HALVES = tl.constexpr(
    "{ .reg .b32 bytes, powers; mov.b32 bytes, $4; mov.b32 powers, 0x4C005C00; "
    + "".join(
        f"prmt.b32 ${i}, bytes, 0, 0x4{i}4{i}; lop3.b32 ${i}, ${i}, 0x00F0000F, powers, 0xEA; "
        f"sub.f16x2 ${i}, ${i}, powers; "
        for i in range(4)
    )
    + "}"
)


@triton.jit
def centred(words, SHIFT: tl.constexpr, BITS: tl.constexpr, DTYPE: tl.constexpr):
    """`code - 2**(BITS - 1)` for the codes at bit `SHIFT` of 16-bit `words`, exactly, in a 16-bit float type.

    Conversion instructions are slow. Instead the code becomes part of the mantissa of a power of two, which is then
    subtracted. A code that already lies within the mantissa is not shifted.
    """
    DIGITS: tl.constexpr = DTYPE.fp_mantissa_width
    PLACE: tl.constexpr = SHIFT % 8 if SHIFT % 8 + BITS <= DIGITS else 0
    MASK: tl.constexpr = (2**BITS - 1) << PLACE
    EXPONENT: tl.constexpr = DIGITS - PLACE
    POWER: tl.constexpr = (EXPONENT + DTYPE.exponent_bias) << DIGITS
    if _INTERPRETED:
        biased = (((words >> (SHIFT - PLACE)) & MASK) | POWER).to(DTYPE, bitcast=True)
    else:
        # The same for two words in one register. Left to itself, the compiler takes them apart and packs them again.
        biased = tl.inline_asm_elementwise(
            f"{{ .reg .b32 t; shr.b32 t, $1, {SHIFT - PLACE}; "
            f"lop3.b32 $0, t, {MASK * 0x10001}, {POWER * 0x10001}, 0xEA; }}",
            "=r,r",
            [words],
            dtype=DTYPE.value,
            is_pure=True,
            pack=2,
        )
    return biased - (2**EXPONENT + 2 ** (BITS - 1))


@triton.jit
def quarter_codes(packed, BITS: tl.constexpr):
    """A quarter of each code in `[lines, bytes]`, as float16 `[lines, codes]`. A byte's low half comes first.

    As in `centred`, by way of 256.0 (0x5C00), and for a high half 16.0 (0x4C00).
    """
    if _INTERPRETED:
        codes = packed if BITS == 8 else tl.interleave(packed & 15, packed >> 4)
        return codes.to(tl.float16) * 0.25
    elif BITS == 8:
        return tl.inline_asm_elementwise(_QUARTER_BYTES, "=r,=r,r", [packed], tl.float16, is_pure=True, pack=4)
    else:
        pairs = tl.inline_asm_elementwise(_QUARTER_HALVES, "=r,=r,=r,=r,r", [packed], tl.int32, is_pure=True, pack=4)
        return tl.interleave(pairs.to(tl.int16), (pairs >> 16).to(tl.int16)).to(tl.float16, bitcast=True)


@triton.jit
def fp8_as_float16(words, BYTE: tl.constexpr):
    """The e4m3 numbers in one byte of 16-bit `words`, divided by 256, exactly. The code for NaN gives 1.875."""
    if _INTERPRETED:
        moved = words.to(tl.uint16, bitcast=True) << (8 - 8 * BYTE)
        return ((moved & 0x8000) | ((moved >> 1) & 0x3F80)).to(tl.float16, bitcast=True)
    else:
        return tl.inline_asm_elementwise(
            f"{{ .reg .b32 t, u; shl.b32 t, $1, {8 - 8 * BYTE}; shr.b32 u, t, 1; and.b32 u, u, 0x3F803F80; "
            "lop3.b32 $0, t, 0x80008000, u, 0xEA; }",
            "=r,r",
            [words],
            dtype=tl.float16,
            is_pure=True,
            pack=2,
        )


@triton.jit
def clamp(x, LIMIT: tl.constexpr):
    """In float32. Unlike tl.minimum and tl.maximum, this keeps NaN."""
    x = x.to(tl.float32)
    return tl.where(x > LIMIT, LIMIT, tl.where(x < -LIMIT, -LIMIT, x))


@triton.jit
def nan_beyond(x, LIMIT: tl.constexpr):
    """In float32."""
    x = x.to(tl.float32)
    return tl.where(tl.abs(x) > LIMIT, float("nan"), x)
