"""The weights of a linear layer, as checkpoint formats hand them to kernels."""

from __future__ import annotations

from dataclasses import dataclass

import torch.nn.functional as F
from torch import Tensor

GROUP_MULTIPLE = 32


@dataclass(frozen=True)
class FloatWeight:
    """`y = x @ values.T + bias`. Kernels use `values` in place, since a tied embedding shares it."""

    values: Tensor  # [out, in], contiguous; float16, bfloat16 or float32
    bias: Tensor | None = None  # [out] float32

    @property
    def shape(self) -> tuple[int, int]:
        return self.values.shape[0], self.values.shape[1]


@dataclass(frozen=True)
class QuantWeight:
    """`W[o, i] = (codes[o, i] - zeros[o, g]) * scales[o, g]` with `g = i // group_size`.

    This form lives only while a layer loads: each kernel set packs it its own way and drops the rest.
    `in` and `group_size` are multiples of `GROUP_MULTIPLE`, and the last group may be short. `out` is any size.
    """

    codes: Tensor  # [out, in] uint8, one code in each byte
    scales: Tensor  # [out, groups] float16; may be negative or zero
    zeros: Tensor  # [out, groups] float16; may be fractional, or a little outside the range of the codes
    bits: int  # 4 or 8
    group_size: int
    bias: Tensor | None = None  # [out] float32

    @property
    def shape(self) -> tuple[int, int]:
        return self.codes.shape[0], self.codes.shape[1]

    def dequantize(self) -> Tensor:
        inputs = self.shape[1]
        codes = F.pad(self.codes, (0, -inputs % self.group_size)).unflatten(1, (-1, self.group_size))
        return codes.float().sub_(self.zeros[..., None]).mul_(self.scales[..., None]).flatten(1)[:, :inputs]


Weight = FloatWeight | QuantWeight
