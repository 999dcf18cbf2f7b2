"""The order of bytes in a cache block, for one key head.

A raw block holds keys `[raw_tokens, head_size]`, then values of the same shape.

A quantized block holds two *planes*: keys as `[token, channel]`, then values as `[channel, token]`. A plane is its
codes, then a float16 step for each column, then a float16 low for each column. The columns are thus both what shares a
range and what attention sums over. At 4 bits, a byte holds two neighbouring columns, the first in its low half.
"""

from __future__ import annotations

import triton
import triton.language as tl

from nbinfer_kernels import paging
from nbinfer_kernels.cuda.codes import quarter_codes

PAGE = tl.constexpr(paging.PAGE)
SHRINK = tl.constexpr(4)

SPAN_FIELDS = tl.constexpr(len(paging.Span._fields))
ROW, ROWS, POSITION, HISTORY, RAW, SINKS = (
    tl.constexpr(paging.Span._fields.index(name)) for name in ("row", "rows", "position", "history", "raw", "sinks")
)


def block_constants(layout: paging.CacheLayout) -> dict[str, int]:
    """The constants of a kernel that takes the cache viewed as `layout.dtype`."""
    return {
        "KV_HEADS": layout.kv_heads,
        "HEAD": layout.head_size,
        "PADDED_HEAD": triton.next_power_of_2(layout.head_size),
        "BITS": layout.bits,
        "RAW_TOKENS": layout.raw_tokens,
        "BLOCK_ITEMS": layout.block_bytes // layout.dtype.itemsize,
    }


@triton.jit
def quantized_planes(block, HEAD: tl.constexpr, BITS: tl.constexpr):
    """Byte pointers to the keys' plane and the values'."""
    keys = block.to(tl.pointer_type(tl.uint8))
    return keys, keys + (PAGE * HEAD * BITS // 8 + 4 * HEAD)


@triton.jit
def _plane_parts(
    plane,
    first_line,
    first_column,
    LINES: tl.constexpr,
    COLUMNS: tl.constexpr,
    PADDED_LINES: tl.constexpr,
    PADDED_COLUMNS: tl.constexpr,
    BITS: tl.constexpr,
):
    """Pointers to the codes' bytes and to the steps, each with its mask. The lows follow the steps."""
    LINE_BYTES: tl.constexpr = COLUMNS * BITS // 8
    first_byte = first_column // PADDED_COLUMNS * (PADDED_COLUMNS * BITS // 8)  # the compiler sees that it is aligned
    line = first_line + tl.arange(0, PADDED_LINES)[:, None]
    byte = first_byte + tl.arange(0, PADDED_COLUMNS * BITS // 8)[None, :]
    column = first_column + tl.arange(0, PADDED_COLUMNS)
    steps = (plane + LINES * LINE_BYTES).to(tl.pointer_type(tl.float16)) + column
    return plane + line * LINE_BYTES + byte, (line < LINES) & (byte < LINE_BYTES), steps, column < COLUMNS


@triton.jit
def store_plane(plane, codes, step, low, LINES: tl.constexpr, COLUMNS: tl.constexpr, BITS: tl.constexpr):
    at, inside, steps, columns = _plane_parts(plane, 0, 0, LINES, COLUMNS, codes.shape[0], codes.shape[1], BITS)
    if BITS == 4:
        even, odd = tl.split(tl.reshape(codes, (codes.shape[0], codes.shape[1] // 2, 2)))
        codes = even | (odd << 4)
    tl.store(at, codes.to(tl.uint8), inside)
    tl.store(steps, step, columns)
    tl.store(steps + COLUMNS, low, columns)


@triton.jit
def load_plane(
    plane,
    first_line,
    first_column,
    LINES: tl.constexpr,
    COLUMNS: tl.constexpr,
    PADDED_LINES: tl.constexpr,
    PADDED_COLUMNS: tl.constexpr,
    BITS: tl.constexpr,
):
    """Codes `[line, column]`, and steps and lows `[1, column]`: all float16, and zero in the padding.

    Codes and lows come divided by `SHRINK`, since a column's range may be twice the largest float16.
    """
    at, inside, steps, columns = _plane_parts(
        plane, first_line, first_column, LINES, COLUMNS, PADDED_LINES, PADDED_COLUMNS, BITS
    )
    codes = quarter_codes(tl.load(at, inside, 0), BITS)
    low = tl.load(steps + COLUMNS, columns, 0.0) * (1 / SHRINK)
    return codes, tl.load(steps, columns, 0.0)[None, :], low[None, :]
