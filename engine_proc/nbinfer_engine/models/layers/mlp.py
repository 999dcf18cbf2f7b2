"""A layer's second half: one gated MLP, or routed experts with an optional shared one."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor

from nbinfer.model.plan import LayerPlan, MlpPlan
from nbinfer.model.projection import Projection
from nbinfer_engine.loading.reader import Checkpoint
from nbinfer_kernels.interface import Grouped, KernelSet, Linear


class Loader(Protocol):
    def linear(self, *projections: Projection) -> Linear: ...

    def plain(self, *projections: Projection) -> Linear:
        """A linear that takes no adapter."""

    def grouped(self, experts: Sequence[Sequence[Projection]]) -> Grouped: ...


def load_mlp(checkpoint: Checkpoint, kernels: KernelSet, loader: Loader, plan: LayerPlan) -> Linear:
    """The result is this rank's term of the sum."""
    if plan.experts:
        return Mixture(checkpoint, kernels, loader, plan)
    assert plan.mlp
    return _dense(checkpoint, kernels, loader, plan.mlp)


class Mixture:
    """Nothing is read on the host, so that a CUDA graph can hold it, and no row's result depends on the others."""

    def __init__(self, checkpoint: Checkpoint, kernels: KernelSet, loader: Loader, plan: LayerPlan) -> None:
        assert checkpoint.spec.experts and plan.router
        self._settings, self._silu_mul = checkpoint.spec.experts, kernels.silu_mul
        self._router = loader.linear(plan.router)
        experts = [checkpoint.in_group_order(expert) for expert in plan.experts]
        self._gate_up = loader.grouped([(expert.gate, expert.up) for expert in experts])
        self._down = loader.grouped([(expert.down,) for expert in experts])
        self._shared = None
        if plan.mlp and plan.shared_gate:
            self._shared = _dense(checkpoint, kernels, loader, plan.mlp), loader.linear(plan.shared_gate)

    def __call__(self, x: Tensor) -> Tensor:
        active = self._settings.active
        # torch's vector code and its scalar tails round differently. In float64 that does not reach the result.
        scores, order = self._router(x).double().sort(dim=1, descending=True, stable=True)
        weights = (scores[:, :active] if self._settings.normalized else scores).softmax(dim=1)[:, :active].float()
        choice = order[:, :active].int().contiguous()
        results = self._down(self._silu_mul(self._gate_up(x, choice)), choice)
        y, *others = (results.view(len(x), active, -1) * weights[..., None]).unbind(1)
        if self._shared:
            expert, gate = self._shared
            others.append(expert(x) * torch.sigmoid(gate(x).double()).float())
        return sum(others, y).to(x.dtype).contiguous()


def _dense(checkpoint: Checkpoint, kernels: KernelSet, loader: Loader, plan: MlpPlan) -> Linear:
    plan = checkpoint.in_group_order(plan)
    gate_up, down, silu_mul = loader.linear(plan.gate, plan.up), loader.linear(plan.down), kernels.silu_mul
    return lambda x: down(silu_mul(gate_up(x)))
