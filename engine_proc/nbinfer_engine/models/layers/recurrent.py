"""Mixers that keep a state of fixed size. Each takes its places among the model's states from `states`."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from torch import Tensor

from nbinfer.model.layers.recurrent import GatedDeltaNet, ShortConv
from nbinfer.model.layers.scope import Parameter, Scope
from nbinfer.model.packing import take
from nbinfer_engine.models.builder import Builder
from nbinfer_engine.models.interface import ForwardContext
from nbinfer_kernels.interface import DeltaParams


class ShortConvMixer:
    def __init__(self, part: ShortConv, scope: Scope, builder: Builder, states: Iterator[int]) -> None:
        self._conv, self._state = builder.kernels.causal_conv, next(states)
        self._input = builder.linears.linear(part.input(scope))
        weight, *bias = (_own(builder, each, part.own_channels(scope)) for each in part.filters(scope))
        self._filters = _by_tap(weight), next(iter(bias), None)
        self._output = builder.row_parallel(part.output(scope))

    def __call__(self, x: Tensor, context: ForwardContext) -> Tensor:
        assert context.segments is not None
        before, after, values = self._input(x).chunk(3, dim=1)
        convolved = self._conv(before * values, *self._filters, context.states[self._state], context.segments, False)
        return self._output(after * convolved)


class GatedDeltaNetMixer:
    def __init__(self, part: GatedDeltaNet, scope: Scope, builder: Builder, states: Iterator[int]) -> None:
        self._kernels, self._conv_state, self._delta_state = builder.kernels, next(states), next(states)
        self._inputs = builder.linears.linear(*part.inputs(scope))
        self._filters = _by_tap(_own(builder, part.filters(scope), part.convolved(scope)))
        keys, values = part.own_heads(scope)
        a_log, dt_bias = (_own(builder, each, values) for each in part.decay(scope))
        norm, sizes = builder.tensors.parameter(part.norm(scope)), (part.key_size, part.value_size)
        self._params = DeltaParams(len(keys), len(values), *sizes, a_log, dt_bias, norm, builder.spec.norm_eps)
        self._output = builder.row_parallel(part.output(scope))

    def __call__(self, x: Tensor, context: ForwardContext) -> Tensor:
        assert context.segments is not None
        kernels, states, segments = self._kernels, context.states, context.segments
        qkv, gates = self._inputs(x).tensor_split([self._filters.shape[1]], dim=1)
        qkv = kernels.causal_conv(qkv, self._filters, None, states[self._conv_state], segments, True)
        return self._output(kernels.gated_delta_rule(qkv, gates, self._params, states[self._delta_state], segments))


def _own(builder: Builder, parameter: Parameter, rows: Sequence[int]) -> Tensor:
    return take(builder.tensors.parameter(parameter), 0, rows).clone()


def _by_tap(weight: Tensor) -> Tensor:
    """From torch's `[channels, 1, taps]`."""
    return weight[:, 0].T.contiguous()
