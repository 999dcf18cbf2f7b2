"""The feed-forward parts: a gated MLP, and routed experts. Ranks share each MLP by its inner channels."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from nbinfer.model.layers.scope import Declared, Parameter, Scope, portion
from nbinfer.model.projection import Projection
from nbinfer_kernels.operations import Trial

_MOST_EXPERTS = 4096


@dataclass(frozen=True)
class Mlp:
    """`down(activation(gate(x), up(x)))`"""

    size: int
    activation: str = "silu_mul"  # a row of the kernels' table of operations
    bias: bool = False
    fused: bool = False  # one module holds the gate, and below it up

    def validate(self) -> None:
        pass

    def tensors(self, scope: Scope, module: str = "mlp") -> Iterator[Declared]:
        down = self.down(scope, module)
        yield from (*self.gate_up(scope, module, down.columns), down)

    def trials(self, scope: Scope) -> Iterator[Trial]:
        yield Trial(self.activation, width=self.size)

    def working_width(self, scope: Scope) -> int:
        return 3 * self.size // scope.ranks

    def gate_up(self, scope: Scope, module: str, own: Sequence[int]) -> list[Projection]:
        """`own` are the inner channels that `down` takes, in its order."""
        if self.fused:
            rows = [*own, *(self.size + channel for channel in own)]
            return [scope.column_parallel(f"{module}.gate_up_proj", 2 * self.size, rows, self.bias)]
        return [scope.column_parallel(f"{module}.{name}_proj", self.size, own, self.bias) for name in ("gate", "up")]

    def down(self, scope: Scope, module: str) -> Projection:
        own = channels_of(self.size, scope.rank, scope.ranks)
        return scope.row_parallel(f"{module}.down_proj", self.size, own, self.bias)


@dataclass(frozen=True)
class Experts:
    """A router picks `active` of the `total` experts for each token, and weighs their results."""

    expert: Mlp
    total: int
    active: int
    normalized: bool  # the active experts' weights are rescaled to sum to 1
    shared: Mlp | None = None  # a gated expert that every token passes
    router_bias: bool = False
    interleaved: bool = False  # in a tensor that holds all experts, gate and up alternate, and the inputs come first

    def validate(self) -> None:
        if not self.active <= self.total <= _MOST_EXPERTS:
            raise ValueError(f"num_experts_per_tok is {self.active}, of {self.total} experts")

    def tensors(self, scope: Scope) -> Iterator[Declared]:
        yield self.router(scope)
        for module in self.modules():
            yield from self.expert.tensors(scope, module)
        if self.shared:
            yield from (*self.shared.tensors(scope, "mlp.shared_expert"), self.shared_gate(scope))

    def trials(self, scope: Scope) -> Iterator[Trial]:
        return self.expert.trials(scope)

    def working_width(self, scope: Scope) -> int:
        routed = self.active * (self.expert.working_width(scope) + 3 * scope.hidden_size)
        return routed + (self.shared.working_width(scope) if self.shared else 0)

    def modules(self) -> list[str]:
        return [f"mlp.experts.{number}" for number in range(self.total)]

    def router(self, scope: Scope) -> Projection:
        return scope.replicated("mlp.gate", self.total, self.router_bias)

    def shared_gate(self, scope: Scope) -> Projection:
        return scope.replicated("mlp.shared_expert_gate", 1)


@dataclass(frozen=True)
class MlpAndExperts:
    """Gemma 4's: the sum of a dense MLP and routed experts. It takes the residual stream, and norms it for each."""

    mlp: Mlp
    experts: Experts

    def validate(self) -> None:
        self.experts.validate()

    def tensors(self, scope: Scope) -> Iterator[Declared]:
        yield from (*self.mlp.tensors(scope), *self.experts.tensors(scope))
        yield from (*self.norms(scope), *self.router_scales(scope))

    def trials(self, scope: Scope) -> Iterator[Trial]:
        yield from (*self.mlp.trials(scope), *self.experts.trials(scope))

    def working_width(self, scope: Scope) -> int:
        return self.mlp.working_width(scope) + self.experts.working_width(scope)

    def norms(self, scope: Scope) -> list[Parameter]:
        """Before and after the MLP, then before and after the experts."""
        names = ("pre", ""), ("post", "_1"), ("pre", "_2"), ("post", "_2")
        return [scope.norm(f"{side}_feedforward_layernorm{number}") for side, number in names]

    def router_scales(self, scope: Scope) -> list[Parameter]:
        """Of the router's input, and of each expert's weight."""
        sizes = {"router.scale": scope.hidden_size, "router.per_expert_scale": self.experts.total}
        return [scope.parameter(name, size) for name, size in sizes.items()]


def channels_of(size: int, rank: int, ranks: int) -> range:
    """Cut between the usual groups of quantized weights, unless that leaves the ranks too unequal."""
    fair = (unit for unit in (128, 64) if size % (unit * ranks) == 0 or size >= 16 * unit * ranks)
    unit = next(fair, 32 if size >= 32 * ranks else 1)
    units = portion(-(-size // unit), rank, ranks)
    return range(units.start * unit, min(units.stop * unit, size))
