"""Attention over a paged cache. Ranks share it by heads."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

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
    rope: Rope
    window: int = 0  # a query sees only so many of the latest tokens; 0 for all
    head_norms: bool = False  # each query and key head is RMS-normed
    qkv_bias: bool = False
    output_bias: bool = False
    fused: tuple[int, ...] = ()  # if one module holds Q, K and V: the place in it of each of their heads

    @property
    def params(self) -> AttentionParams:
        return AttentionParams(self.window)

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
        self.rope.validate()

    def tensors(self, scope: Scope) -> Iterator[Declared]:
        yield from (*self.qkv(scope), self.output(scope))
        yield from self.norms(scope)

    def trials(self, scope: Scope) -> Iterator[Trial]:
        yield Trial("rope", layout=self.layout(scope), normed=self.head_norms)
        yield Trial("attention", layout=self.layout(scope), params=self.params)

    def working_width(self, scope: Scope) -> int:
        return 2 * self.layout(scope).qkv_width

    def layout(self, scope: Scope) -> CacheLayout:
        queries, keys = self.own_heads(scope)
        return CacheLayout(len(queries), len(keys), self.head_size, scope.cache_dtype, scope.cache_bits)

    def own_heads(self, scope: Scope) -> Heads:
        return heads_of(self.heads, self.kv_heads, scope.rank, scope.ranks)

    def qkv(self, scope: Scope) -> list[Projection]:
        (queries, keys), size = self.own_heads(scope), self.head_size
        if self.fused:
            starts = ((0, queries), (self.heads, keys), (self.heads + self.kv_heads, keys))
            own = channels([self.fused[start + head] for start, heads in starts for head in heads], size)
            return [scope.column_parallel("self_attn.qkv_proj", len(self.fused) * size, own, self.qkv_bias)]
        kinds = (("q", self.heads, queries), ("k", self.kv_heads, keys), ("v", self.kv_heads, keys))
        return [
            scope.column_parallel(f"self_attn.{kind}_proj", count * size, channels(heads, size), self.qkv_bias)
            for kind, count, heads in kinds
        ]

    def norms(self, scope: Scope) -> list[Parameter]:
        return [scope.norm(f"self_attn.{kind}_norm", self.head_size) for kind in "qk" if self.head_norms]

    def output(self, scope: Scope) -> Projection:
        own = channels(self.own_heads(scope).queries, self.head_size)
        return scope.row_parallel("self_attn.o_proj", self.heads * self.head_size, own, self.output_bias)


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
