"""What a model keeps of each sequence between steps."""

from __future__ import annotations

from typing import NamedTuple

from nbinfer_kernels.paging import CacheLayout


class CacheSpec(NamedTuple):
    """One rank's. A layer that reads another layer's cache has no entry."""

    layouts: list[CacheLayout]  # for each attention layer
    windows: list[int]  # likewise: it reads only so many of the latest tokens; 0 for all
    state_sizes: list[int]  # the float32 values of each recurrent state
