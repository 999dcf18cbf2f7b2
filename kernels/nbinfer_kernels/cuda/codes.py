"""Integer codes as floats, for weights and for the cache."""

from __future__ import annotations

import triton
import triton.language as tl


@triton.jit
def as_float16(words, SHIFT: tl.constexpr, BITS: tl.constexpr):
    """The codes at bit `SHIFT` of uint16 `words`, exactly.

    Conversion instructions are slow and take one number each. Instead the code becomes the mantissa of a float16 whose
    exponent gives the code's lowest bit the value 1, and bit operations and a subtraction handle two numbers each.
    """
    PLACE: tl.constexpr = SHIFT % 8
    if SHIFT >= 8:
        words = words >> 8
    biased = (words & ((2**BITS - 1) << PLACE)) | ((25 - PLACE) << 10)
    return biased.to(tl.float16, bitcast=True) - (1024.0 / 2**PLACE)
