"""Integer codes as floats, for weights and for the cache."""

from __future__ import annotations

import triton
import triton.language as tl

_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


@triton.jit
def as_float16(words, SHIFT: tl.constexpr, BITS: tl.constexpr):
    """The codes at bit `SHIFT` of 16-bit `words`, exactly.

    Conversion instructions are slow. Instead the code becomes the mantissa of 1024.0, whose lowest bit is worth 1.
    """
    MASK: tl.constexpr = 2**BITS - 1
    if _INTERPRETED:
        biased = (((words >> SHIFT) & MASK) | 0x6400).to(tl.float16, bitcast=True)
    else:
        # The same for two words in one register. Left to itself, the compiler takes them apart and packs them again.
        biased = tl.inline_asm_elementwise(
            f"{{ .reg .b32 t; shr.b32 t, $1, {SHIFT}; lop3.b32 $0, t, {MASK * 0x10001}, 0x64006400, 0xEA; }}",
            "=r,r",
            [words],
            dtype=tl.float16,
            is_pure=True,
            pack=2,
        )
    return biased - 1024.0
