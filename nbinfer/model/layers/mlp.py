"""The feed-forward parts: a gated MLP, and routed experts. Ranks share each MLP by its inner channels."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from nbinfer.model.layers.scope import Declared, Scope, portion
from nbinfer.model.projection import Projection
from nbinfer_kernels.operations import Trial

_MOST_EXPERTS = 4096


@dataclass(frozen=True)
class Mlp:
    """`down(activation(gate(x), up(x)))`"""

    size: int
    activation: str = "silu_mul"  # a row of the kernels' table of operations
    bias: bool = False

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
        return scope.replicated("mlp.gate", self.total)

    def shared_gate(self, scope: Scope) -> Projection:
        return scope.replicated("mlp.shared_expert_gate", 1)


def channels_of(size: int, rank: int, ranks: int) -> range:
    """Cut between the usual groups of quantized weights, unless that leaves the ranks too unequal."""
    fair = (unit for unit in (128, 64) if size % (unit * ranks) == 0 or size >= 16 * unit * ranks)
    unit = next(fair, 32 if size >= 32 * ranks else 1)
    units = portion(-(-size // unit), rank, ranks)
    return range(units.start * unit, min(units.stop * unit, size))
