"""The feed-forward parts: a gated MLP, and routed experts with an optional shared one."""

from __future__ import annotations

from dataclasses import replace

import torch
from torch import Tensor

from nbinfer.model.layers.mlp import Experts, Mlp, MlpAndExperts
from nbinfer.model.layers.scope import Scope
from nbinfer_engine.models.builder import Builder
from nbinfer_engine.models.interface import ForwardContext


class GatedMlp:
    def __init__(self, mlp: Mlp, scope: Scope, builder: Builder, module: str = "mlp") -> None:
        down = builder.tensors.in_group_order(mlp.down(scope, module))
        self._gate_up = builder.linears.linear(*mlp.gate_up(scope, module, down.columns))
        self._activation = getattr(builder.kernels, mlp.activation)
        self._down = builder.row_parallel(down)

    def __call__(self, x: Tensor, context: ForwardContext) -> Tensor:
        return self._down(self._activation(self._gate_up(x)))


class MixtureOfExperts:
    """Nothing is read on the host, so that a CUDA graph can hold it, and no row's result depends on the others."""

    def __init__(self, experts: Experts, scope: Scope, builder: Builder) -> None:
        expert, linears = experts.expert, builder.linears
        self._experts, self._activation = experts, getattr(builder.kernels, expert.activation)
        self._all_reduce = builder.all_reduce
        self._router = linears.linear(experts.router(scope))
        downs = {module: builder.tensors.in_group_order(expert.down(scope, module)) for module in experts.modules()}
        self._gate_up = linears.grouped([expert.gate_up(scope, module, down.columns) for module, down in downs.items()])
        self._down = linears.grouped([(down,) for down in downs.values()])
        self._shared = None
        if experts.shared:
            shared = GatedMlp(experts.shared, scope, replace(builder, all_reduce=lambda x: x), "mlp.shared_expert")
            self._shared = shared, linears.linear(experts.shared_gate(scope))

    def __call__(self, x: Tensor, context: ForwardContext) -> Tensor:
        return self.combine(x, context, *self.route(x))

    def route(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Each row's experts, and their weights."""
        active = self._experts.active
        # torch's vector code and its scalar tails round differently. In float64 that does not reach the result.
        scores, order = self._router(x).double().sort(dim=1, descending=True, stable=True)
        weights = (scores[:, :active] if self._experts.normalized else scores).softmax(dim=1)[:, :active].float()
        return order[:, :active].int().contiguous(), weights

    def combine(self, x: Tensor, context: ForwardContext, choice: Tensor, weights: Tensor) -> Tensor:
        results = self._down(self._activation(self._gate_up(x, choice)), choice)
        y, *others = (results.view(*choice.shape, -1) * weights[..., None]).unbind(1)
        if self._shared:
            expert, gate = self._shared
            others.append(expert(x, context) * torch.sigmoid(gate(x).double()).float())
        return self._all_reduce(sum(others, y).to(x.dtype).contiguous())


class MlpBesideExperts:
    def __init__(self, part: MlpAndExperts, scope: Scope, builder: Builder) -> None:
        self._mlp, self._experts = GatedMlp(part.mlp, scope, builder), MixtureOfExperts(part.experts, scope, builder)
        self._norms = [builder.rms_norm(builder.tensors.parameter(norm)) for norm in part.norms(scope)]
        input_scale, self._expert_scales = map(builder.tensors.parameter, part.router_scales(scope))
        self._router_norm = builder.rms_norm(input_scale * scope.hidden_size**-0.5)

    def __call__(self, x: Tensor, context: ForwardContext) -> Tensor:
        assert context.residual is not None
        x, (before_mlp, after_mlp, before_experts, after_experts) = context.residual, self._norms
        choice, weights = self._experts.route(self._router_norm(x))
        weights = weights * self._expert_scales.index_select(0, choice.flatten()).view(choice.shape)
        routed = self._experts.combine(before_experts(x), context, choice, weights)
        return after_mlp(self._mlp(before_mlp(x), context)) + after_experts(routed)
