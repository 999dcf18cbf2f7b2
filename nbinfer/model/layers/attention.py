"""Attention over a paged cache. Ranks share it by heads."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from nbinfer.errors import ConfigError
from nbinfer.model.layers.rope import Rope
from nbinfer.model.layers.scope import Declared, Parameter, Scope, channels, portion
from nbinfer.model.projection import Projection
from nbinfer.model.source.config import NotNative
from nbinfer_kernels.operations import Trial
from nbinfer_kernels.paging import HEAD_SIZE_MULTIPLE, MAX_HEAD_SIZE, AttentionParams, CacheLayout


class Heads(NamedTuple):
    queries: range
    keys: range


@dataclass(frozen=True)
class Attention:
    heads: int
    kv_heads: int
    head_size: int
    rope: Rope | None
    window: int = 0  # a query sees only so many of the latest tokens; 0 for all
    scale: float | None = None  # of the scores; None for one over the root of the head size
    qk_norm: Literal["head", "whole"] | None = None  # an RMS norm on each query and key head, or on all together
    value_norm: bool = False  # beside a `qk_norm` on each head: one without a weight on each value head
    values_from_keys: bool = False  # the keys' module gives the values too
    sinks: bool = False  # each head has a learnt score that joins its softmax, and has no value
    gated: bool = False  # after each query head, its module holds a gate for that head's result
    qkv_bias: bool = False
    output_bias: bool = False
    fused: tuple[int, ...] = ()  # if one module holds Q, K and V: the place in it of each of their heads
    shared_cache: int | None = None  # it makes no keys or values, and reads that one of the model's caches
    bidirectional_images: bool = False  # an image's tokens all see each other

    @property
    def params(self) -> AttentionParams:
        return AttentionParams(self.window, self.scale)

    def validate(self) -> None:
        if self.heads % self.kv_heads:
            raise ValueError(
                f"num_attention_heads ({self.heads}) is no multiple of num_key_value_heads ({self.kv_heads})"
            )
        if self.head_size % HEAD_SIZE_MULTIPLE or not 0 < self.head_size <= MAX_HEAD_SIZE:
            raise NotNative(
                f"a head size of {self.head_size}, but nbinfer's attention takes only multiples of "
                f"{HEAD_SIZE_MULTIPLE} up to {MAX_HEAD_SIZE}"
            )
        if self.rope:
            self.rope.validate()

    def tensors(self, scope: Scope) -> Iterator[Declared]:
        yield from (*self.qkv(scope), self.output(scope))
        yield from self.norms(scope)
        if self.gated:
            yield self.gate(scope)
        if self.sinks:
            yield self.sink_scores(scope)

    def trials(self, scope: Scope) -> Iterator[Trial]:
        yield Trial("rope", layout=self.layout(scope), normed=self.qk_norm == "head", values_normed=self.value_norm)
        yield Trial("attention", layout=self.layout(scope), params=self.params, sinks=self.sinks)
        if self.gated:
            yield Trial("sigmoid_mul", width=self.heads * self.head_size)

    def working_width(self, scope: Scope) -> int:
        return 2 * self.layout(scope).qkv_width

    def layout(self, scope: Scope) -> CacheLayout:
        queries, keys = self.own_heads(scope)
        return CacheLayout(len(queries), len(keys), self.head_size, scope.cache_dtype, scope.cache_bits)

    def own_heads(self, scope: Scope) -> Heads:
        return heads_of(self.heads, self.kv_heads, scope.rank, scope.ranks)

    def qkv(self, scope: Scope) -> list[Projection]:
        """Under a `qk_norm` on all heads together, each rank computes all queries and keys."""
        own, bias = self.own_heads(scope), self.qkv_bias
        queries, keys = (range(self.heads), range(self.kv_heads)) if self.qk_norm == "whole" else own
        if self.fused:
            starts = ((0, queries), (self.heads, keys), (self.heads + self.kv_heads, own.keys))
            q, k, v = ([self.fused[start + head] for head in heads] for start, heads in starts)
            rows = [*self._rotated_channels(q + k), *channels(v, self.head_size)]
            return [scope.column_parallel("self_attn.qkv_proj", len(self.fused) * self.head_size, rows, bias)]
        q_rows = self._rotated_channels([2 * head for head in queries] if self.gated else queries)
        width, values = self.kv_heads * self.head_size, "k_proj" if self.values_from_keys else "v_proj"
        projections = [
            scope.column_parallel("self_attn.q_proj", (1 + self.gated) * self.heads * self.head_size, q_rows, bias),
            scope.column_parallel("self_attn.k_proj", width, self._rotated_channels(keys), bias),
            scope.column_parallel(f"self_attn.{values}", width, channels(own.keys, self.head_size), bias),
        ]
        return projections if self.shared_cache is None else projections[:1]

    def gate(self, scope: Scope) -> Projection:
        own = channels([2 * head + 1 for head in self.own_heads(scope).queries], self.head_size)
        return self.qkv(scope)[0]._replace(rows=own)

    def norms(self, scope: Scope) -> list[Parameter]:
        """The queries' and the keys', as far as it has them."""
        heads = {"q": self.heads} | ({"k": self.kv_heads} if self.shared_cache is None else {})
        sizes = {kind: self.head_size * (count if self.qk_norm == "whole" else 1) for kind, count in heads.items()}
        return [scope.norm(f"self_attn.{kind}_norm", size) for kind, size in sizes.items() if self.qk_norm]

    def sink_scores(self, scope: Scope) -> Parameter:
        return scope.parameter("self_attn.sinks", self.heads)

    def output(self, scope: Scope) -> Projection:
        own = channels(self.own_heads(scope).queries, self.head_size)
        return scope.row_parallel("self_attn.o_proj", self.heads * self.head_size, own, self.output_bias)

    def _rotated_channels(self, heads: Sequence[int]) -> Sequence[int]:
        order = self.rope.channel_order() if self.rope else range(self.head_size)
        if isinstance(order, range):
            return channels(heads, self.head_size)
        return [head * self.head_size + channel for head in heads for channel in order]


def heads_of(heads: int, kv_heads: int, rank: int, ranks: int) -> Heads:
    """Whole KV heads while there are enough. Else several ranks each keep a copy of one, and share its queries."""
    if ranks > heads:
        raise ConfigError(f"tp={ranks} is above this model's {heads} query heads. Lower tp, or use dp.")
    group = heads // kv_heads
    if ranks <= kv_heads:
        keys = portion(kv_heads, rank, ranks)
        return Heads(range(keys.start * group, keys.stop * group), keys)
    key = next(key for key in range(kv_heads) if rank in portion(ranks, key, kv_heads))
    holders = portion(ranks, key, kv_heads)
    own = portion(group, rank - holders.start, len(holders))
    return Heads(range(key * group + own.start, key * group + own.stop), range(key, key + 1))
