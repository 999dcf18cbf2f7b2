"""One rank's place among the processes that share a model."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor


class Shard(NamedTuple):
    rank: int = 0
    ranks: int = 1
    sum_across: Callable[[Tensor], Tensor] = lambda x: x  # gives every rank the same sum of all their tensors
