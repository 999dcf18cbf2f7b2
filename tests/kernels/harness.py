"""Shortcuts that run one kernel on seeded inputs of any shape."""

from collections.abc import Sequence

import torch
from torch import Tensor

from nbinfer_kernels.paging import AttentionParams, CacheLayout
from nbinfer_kernels.trials import KernelHarness
from nbinfer_kernels.weights import Weight


class Harness(KernelHarness):
    def linear(self, weight: Weight, row_counts: Sequence[int]) -> Tensor:
        apply = self.kernels.linear(weight)
        return torch.cat([apply(self.exact_activations(rows, weight.shape[1])) for rows in row_counts])

    def add_norm(self, rows: int, width: int) -> Tensor:
        residual = self.normal(rows, width)
        return self.add_norm_of(self.activations(rows, width), residual, self.normal(width))

    def rope(self, rows: int, layout: CacheLayout, normed: bool) -> Tensor:
        qkv, angles = self.activations(rows, layout.qkv_width), self.normal(rows, layout.head_size // 2) * 3
        return self.rope_of(qkv, angles, layout, self.head_norms(layout) if normed else None)

    def activate(self, name: str, rows: int, width: int) -> Tensor:
        return self.kernels.functions[name](self.activations(rows, 2 * width) * 3)

    def attention(self, layout: CacheLayout, steps: Sequence[Sequence[int]], window: int = 0) -> Tensor:
        """Write and attend; `steps[i][s]` is the number of tokens that sequence `s` brings to step `i`."""
        sequences = [self.activations(sum(counts), layout.qkv_width) for counts in zip(*steps, strict=True)]
        return torch.cat(self.attend(layout, sequences, steps, AttentionParams(window)))
