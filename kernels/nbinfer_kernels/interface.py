"""What a model needs from a set of kernels. `reference` defines the results."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from nbinfer_kernels.paging import Batch, CacheLayout
from nbinfer_kernels.weights import Weight

Linear = Callable[[Tensor], Tensor]


class KernelsUnavailable(Exception):
    """A kernel set cannot run on this machine. The message gives the cause and the way out."""


@dataclass(frozen=True)
class KernelSet:
    """Activations are contiguous `[rows, width]` tensors of `dtype`; the residual stream is float32.

    In our own sets a row's result is the same to the bit whatever other rows the step holds, wherever the row stands
    among them and however its sequence was cut into steps. NaN in a row stays NaN, and reaches no other sequence.
    """

    name: str
    dtype: torch.dtype
    linear: Callable[[Weight], Linear]
    add_norm: Callable[[Tensor, Tensor, Tensor, float], Tensor]
    rope: Callable[[Tensor, Tensor, CacheLayout, Tensor | None, float], None]
    silu_mul: Callable[[Tensor], Tensor]
    cache_write: Callable[[Tensor, Tensor, CacheLayout, Batch], None]
    attention: Callable[[Tensor, Tensor, CacheLayout, Batch, int], Tensor]
