"""What a model keeps of each sequence between steps."""

from __future__ import annotations

import sys
from typing import NamedTuple

from nbinfer_kernels.paging import PAGE, CacheLayout


class CacheSpec(NamedTuple):
    """One rank's. A layer that reads another layer's cache has no entry."""

    layouts: list[CacheLayout]  # for each attention layer
    windows: list[int]  # likewise: it reads only so many of the latest tokens; 0 for all
    state_sizes: list[int]  # the float32 values of each recurrent state


class CacheSize(NamedTuple):
    blocks: dict[int, int]  # for each cache group, by its window; in order, so those that read all tokens come first
    slots: int  # each for all recurrent states of one sequence


def window_pages(window: int) -> int:
    """The full pages before its own that a token may read."""
    return -(-(window - 1) // PAGE) if window else sys.maxsize


def longest_sequence(blocks: int, layout: CacheLayout, window: int) -> int:
    """Blocks that hold a whole window hold a sequence of any length."""
    pages = max(0, blocks - layout.open_page_blocks)
    return sys.maxsize if pages > window_pages(window) else pages * PAGE
