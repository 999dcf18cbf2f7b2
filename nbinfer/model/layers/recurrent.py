"""Mixers that keep a state of fixed size in place of a cache that grows."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from nbinfer.errors import ConfigError
from nbinfer.model.layers.mlp import channels_of
from nbinfer.model.layers.scope import Declared, Parameter, Scope, channels, portion
from nbinfer.model.projection import Projection
from nbinfer_kernels.operations import Trial
from nbinfer_kernels.paging import DeltaShape


@dataclass(frozen=True)
class ShortConv:
    """LFM2's `out(C * conv(B * x))`, where one projection gives B, C and x. Ranks share it by channels."""

    taps: int
    bias: bool

    def validate(self) -> None:
        if self.taps < 2:
            raise ValueError("its convolutions must reach over at least 2 tokens")

    def tensors(self, scope: Scope) -> Iterator[Declared]:
        yield from (self.input(scope), self.output(scope))
        yield from self.filters(scope)

    def trials(self, scope: Scope) -> Iterator[Trial]:
        yield Trial("causal_conv", width=len(self.own_channels(scope)), taps=self.taps, bias=self.bias)

    def working_width(self, scope: Scope) -> int:
        return 6 * len(self.own_channels(scope))

    def state_sizes(self, scope: Scope) -> list[int]:
        return [(self.taps - 1) * len(self.own_channels(scope))]

    def own_channels(self, scope: Scope) -> range:
        return channels_of(scope.hidden_size, scope.rank, scope.ranks)

    def input(self, scope: Scope) -> Projection:
        rows = [third * scope.hidden_size + channel for third in range(3) for channel in self.own_channels(scope)]
        return scope.column_parallel("conv.in_proj", 3 * scope.hidden_size, rows, self.bias)

    def filters(self, scope: Scope) -> list[Parameter]:
        """The weight, and the bias if it has one."""
        weight = scope.parameter("conv.conv.weight", scope.hidden_size, 1, self.taps)
        return [weight, *[scope.parameter("conv.conv.bias", scope.hidden_size)] * self.bias]

    def output(self, scope: Scope) -> Projection:
        return scope.row_parallel("conv.out_proj", scope.hidden_size, self.own_channels(scope), self.bias)


@dataclass(frozen=True)
class GatedDeltaNet:
    """Qwen3.5's linear attention: a short convolution, then the gated delta rule. Ranks share it by key heads."""

    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    taps: int

    def validate(self) -> None:
        if self.value_heads % self.key_heads or self.taps < 2:
            raise ValueError(
                "it needs a linear_conv_kernel_dim above 1, and a whole number of value heads per key head"
            )

    def tensors(self, scope: Scope) -> Iterator[Declared]:
        yield from (*self.inputs(scope), self.output(scope))
        yield from (self.filters(scope), *self.decay(scope), self.norm(scope))

    def trials(self, scope: Scope) -> Iterator[Trial]:
        keys, values = self.own_heads(scope)
        yield Trial("causal_conv", width=len(self.convolved(scope)), taps=self.taps, silu=True)
        yield Trial("gated_delta_rule", delta=DeltaShape(len(keys), len(values), self.key_size, self.value_size))

    def working_width(self, scope: Scope) -> int:
        return 5 * len(self.convolved(scope))

    def state_sizes(self, scope: Scope) -> list[int]:
        """The convolution's, and the delta rule's."""
        _, values = self.own_heads(scope)
        return [(self.taps - 1) * len(self.convolved(scope)), len(values) * self.key_size * self.value_size]

    def own_heads(self, scope: Scope) -> tuple[range, Sequence[int]]:
        """Of keys, and of values."""
        if scope.ranks > self.key_heads:
            raise ConfigError(
                f"tp={scope.ranks} is above this model's {self.key_heads} key heads. Lower tp, or use dp."
            )
        keys = portion(self.key_heads, scope.rank, scope.ranks)
        return keys, channels(keys, self.value_heads // self.key_heads)

    def convolved(self, scope: Scope) -> Sequence[int]:
        """This rank's channels of the queries, the keys and the values, which lie side by side."""
        if scope.ranks == 1:
            return range(self._width)
        (keys, values), key_width = self.own_heads(scope), self.key_heads * self.key_size
        own = [channels(keys, self.key_size)] * 2 + [channels(values, self.value_size)]
        return [place * key_width + channel for place, some in enumerate(own) for channel in some]

    def inputs(self, scope: Scope) -> list[Projection]:
        """Q, K and V; the output's gate; and two numbers for each head, which are too few to be worth quantizing."""
        (_, values), heads, size = self.own_heads(scope), self.value_heads, self.value_size
        return [
            scope.column_parallel("linear_attn.in_proj_qkv", self._width, self.convolved(scope), False),
            scope.column_parallel("linear_attn.in_proj_z", heads * size, channels(values, size), False),
            *(scope.replicated(f"linear_attn.in_proj_{name}", heads)._replace(rows=values) for name in "ba"),
        ]

    def filters(self, scope: Scope) -> Parameter:
        return scope.parameter("linear_attn.conv1d.weight", self._width, 1, self.taps)

    def decay(self, scope: Scope) -> list[Parameter]:
        return [scope.parameter(f"linear_attn.{name}", self.value_heads) for name in ("A_log", "dt_bias")]

    def norm(self, scope: Scope) -> Parameter:
        """Unlike the model's other norms, it is stored with no offset."""
        return scope.parameter("linear_attn.norm.weight", self.value_size)

    def output(self, scope: Scope) -> Projection:
        own = channels(self.own_heads(scope)[1], self.value_size)
        return scope.row_parallel("linear_attn.out_proj", self.value_heads * self.value_size, own, False)

    @property
    def _width(self) -> int:
        return 2 * self.key_heads * self.key_size + self.value_heads * self.value_size
