"""The geometry of the paged KV cache and of recurrent states, and how one step's rows map onto them.

A sequence is cut into pages of `PAGE` tokens, and a layer's cache is a pool of equal blocks. A plain cache keeps each
page in one block.

A quantized cache keeps a page unquantized, spread over several *raw* blocks, until its last token arrives. The full
page is then quantized into one block, and cannot change any more. A query reads its own page from the raw blocks, and
earlier pages from quantized ones. The first tokens of the sequence (the attention *sinks*) are the exception: their raw
block is kept. What a query sees thus depends on its position alone, never on how the sequence was cut into steps.

Keys are quantized per channel over the page, since their outliers sit in fixed channels, and values per token. Each is
`code * step + low`, with `step` and `low` in float16. Page 0's key ranges leave out the sinks. A value that float16
cannot hold makes its whole range NaN.

The order of bytes within a block is private to a kernel set's `cache_write` and `attention`. Blocks are reused without
being cleared, so unwritten bytes may be anything, NaN included.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:  # the preflight check imports this module, and no torch
    import torch
    from torch import Tensor

PAGE = 32
HEAD_SIZE_MULTIPLE = 16
MAX_HEAD_SIZE = 512


@dataclass(frozen=True)
class CacheLayout:
    """One layer's cache is a uint8 tensor `[blocks, kv_heads, block_bytes]`, which may exceed 4 GiB."""

    heads: int
    kv_heads: int
    head_size: int
    dtype: torch.dtype  # of unquantized keys and values; one beyond its range becomes NaN, and so fails its request
    bits: int = 0  # 8 or 4; 0 for a plain cache

    def require_supported(self) -> None:
        """By the C and Triton kernels, which would otherwise read out of bounds."""
        if self.head_size not in range(HEAD_SIZE_MULTIPLE, MAX_HEAD_SIZE + 1, HEAD_SIZE_MULTIPLE):
            raise ValueError(f"head_size must be a multiple of {HEAD_SIZE_MULTIPLE} up to {MAX_HEAD_SIZE}: {self}.")
        if not 0 < self.kv_heads <= self.heads or self.heads % self.kv_heads:
            raise ValueError(f"heads must be a multiple of kv_heads: {self}.")
        if self.bits not in (0, 4, 8):
            raise ValueError(f"bits must be 0, 4 or 8: {self}.")

    @cached_property
    def block_bytes(self) -> int:
        if not self.bits:
            return 2 * PAGE * self.head_size * self.dtype.itemsize
        codes = 2 * PAGE * self.head_size * self.bits // 8
        return codes + 4 * self.head_size + 4 * PAGE

    @cached_property
    def raw_tokens(self) -> int:
        """Unquantized tokens in a block, and so the number of sinks. It divides `PAGE`."""
        return PAGE * self.bits // (8 * self.dtype.itemsize) if self.bits else PAGE

    @property
    def open_page_blocks(self) -> int:
        """What a sequence may hold beyond one block for each of its pages."""
        return PAGE // self.raw_tokens + 1 if self.bits else 0

    @property
    def qkv_width(self) -> int:
        return (self.heads + 2 * self.kv_heads) * self.head_size

    def normed_heads(self, norm: Tensor | None) -> int:
        """How many of a row's heads `rope` norms: none, all but the values, or all."""
        rotated = self.heads + self.kv_heads
        return 0 if norm is None else rotated + self.kv_heads * (norm.shape[0] > rotated)


@dataclass(frozen=True)
class AttentionParams:
    """What a layer's attention does, beyond the shape of its cache."""

    window: int = 0  # a query sees only so many of the latest tokens, its own among them; 0 for all
    scale: float | None = None  # of the scores; None for head_size ** -0.5
    softcap: float = 0.0  # a scaled score becomes softcap * tanh(score / softcap); 0 for no cap

    def __post_init__(self) -> None:
        if self.window < 0 or not self.softcap >= 0:
            raise ValueError(f"window and softcap must be 0 or more: {self}.")

    def scale_for(self, head_size: int) -> float:
        return head_size**-0.5 if self.scale is None else self.scale


class Span(NamedTuple):
    """Consecutive rows of a step that belong to one page of one sequence."""

    row: int  # the first of them
    rows: int  # 1 to PAGE; 0 marks padding, which kernels skip without reading the other fields
    position: int  # of the first row, in its sequence
    history: int  # page p is blocks[history + p]; the span's own page has an entry once it is full
    raw: int  # token t of the span's own page is in blocks[raw + t // raw_tokens]
    sinks: int  # the block (not an index into `blocks`) of the first raw_tokens tokens; unused in a plain cache

    def first_page(self, window: int) -> int:
        """The oldest that it sees. Attention reads no earlier page's entry or block, nor the sinks unless this is 0."""
        return max(0, self.position + 1 - window) // PAGE if window else 0


@dataclass(frozen=True, eq=False)
class Batch:
    """Where a step's rows go. Rows that no span covers are padding, and their results are undefined.

    Under a CUDA graph the tensors' contents change between replays, so launchers must not read them on the host.

    The tokens of an image may see each other. `attention` (but not `cache_write`) is then given the row at position p
    of an image that ends at e as a one-row span with position e and a `lookahead` of e - p. Its window starts where
    p's would.
    """

    spans: Tensor  # [spans, 6] int32, the fields of `Span`
    blocks: Tensor  # [any] int32
    decodes: int  # so many leading spans have at most one row; later ones have any number
    host_spans: Tensor | None = None  # a copy of `spans` that can be read without waiting for the device
    lookahead: Tensor | None = None  # [spans] int32; None for zeros

    def listed(self) -> list[Span]:
        """Without the padding. A kernel that calls this cannot be recorded."""
        return [span for span, _ in self.windows(0)]

    def windows(self, window: int) -> list[tuple[Span, int]]:
        """The listed spans, each with `window` widened by its lookahead."""
        table = (self.spans if self.host_spans is None else self.host_spans).tolist()
        ahead = self.lookahead.tolist() if window and self.lookahead is not None else [0] * len(table)
        return [(span, window + more) for span, more in zip(map(Span._make, table), ahead, strict=True) if span.rows]


class Segment(NamedTuple):
    """Consecutive rows of a step that belong to one sequence, for a recurrent layer.

    The layer's states are `[slots, size]` float32. The slots may be strided and exceed 4 GiB, the order within one is
    private to the kernel, and an unwritten one may hold NaN. Segments run at the same time: several may read one slot,
    but a slot that one of them writes must not be named by another. Results of rows outside them are undefined.
    """

    row: int  # the first of them
    rows: int  # 0 marks padding, which kernels skip without reading the other fields
    source: int  # the slot with the state before the first row; -1 at the start of the sequence
    target: int  # the slot that takes the state after the last row; it may be `source`


class DeltaShape(NamedTuple):
    """The heads of the gated delta rule. Neighbouring value heads share a key head."""

    key_heads: int
    value_heads: int
    key_size: int
    value_size: int

    def require_supported(self) -> None:
        if min(self) < 1 or self.value_heads % self.key_heads:
            raise ValueError(f"Sizes must be 1 or more, and value_heads a multiple of key_heads: {self}.")

    @property
    def value_width(self) -> int:
        return self.value_heads * self.value_size

    @property
    def qkv_width(self) -> int:
        return 2 * self.key_heads * self.key_size + self.value_width

    @property
    def gates_width(self) -> int:
        return self.value_width + 2 * self.value_heads

    @property
    def state_size(self) -> int:
        return self.value_width * self.key_size
