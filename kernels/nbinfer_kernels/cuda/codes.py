"""Codes as floats, for weights and for the cache."""

from __future__ import annotations

import torch
import triton
import triton.language as tl

FLOAT16_MAX = tl.constexpr(torch.finfo(torch.float16).max)
_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


@triton.jit
def as_float(
    words, SHIFT: tl.constexpr, BITS: tl.constexpr, DTYPE: tl.constexpr, ZERO: tl.constexpr, HALVINGS: tl.constexpr
):
    """`(code - ZERO) / 2**HALVINGS` for the codes at bit `SHIFT` of 16-bit `words`, exactly, in a 16-bit float type.

    Conversion instructions are slow. Instead the code becomes part of the mantissa of a power of two, which is then
    subtracted. A code that already lies within the mantissa is not shifted.
    """
    DIGITS: tl.constexpr = DTYPE.fp_mantissa_width
    PLACE: tl.constexpr = SHIFT % 8 if SHIFT % 8 + BITS <= DIGITS else 0
    MASK: tl.constexpr = (2**BITS - 1) << PLACE
    EXPONENT: tl.constexpr = DIGITS - PLACE - HALVINGS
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
    return biased - (2**EXPONENT + ZERO / 2**HALVINGS)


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
