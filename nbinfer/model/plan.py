"""The modules of each layer, and which part of them a rank holds.

Ranks share attention by heads, and each MLP and expert by inner channels. Norms and routers are whole on every rank.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from nbinfer.errors import ConfigError
from nbinfer.model.projection import Projection
from nbinfer.model.spec import ModelSpec, Names


class Heads(NamedTuple):
    queries: range
    keys: range


class MlpPlan(NamedTuple):
    gate: Projection
    up: Projection
    down: Projection

    def with_channels(self, inner: Sequence[int]) -> MlpPlan:
        return MlpPlan(self.gate._replace(rows=inner), self.up._replace(rows=inner), self.down._replace(columns=inner))


class LayerPlan(NamedTuple):
    attention_norm: str
    qkv: tuple[Projection, ...]
    head_norms: tuple[str, ...]  # the queries' and the keys', or none
    output: Projection
    mlp_norm: str
    mlp: MlpPlan | None  # beside experts, the shared one
    router: Projection | None = None
    experts: tuple[MlpPlan, ...] = ()
    shared_gate: Projection | None = None

    def projections(self) -> Iterator[Projection]:
        yield from (*self.qkv, self.output, *(self.mlp or ()), *filter(None, (self.router, self.shared_gate)))
        for expert in self.experts:
            yield from expert


def heads_of(spec: ModelSpec, rank: int, ranks: int) -> Heads:
    """Whole KV heads while there are enough. Else several ranks each keep a copy of one, and share its queries."""
    if ranks > spec.heads:
        raise ConfigError(f"tp={ranks} is above this model's {spec.heads} query heads. Lower tp, or use dp.")
    group = spec.heads // spec.kv_heads
    if ranks <= spec.kv_heads:
        keys = _portion(spec.kv_heads, rank, ranks)
        return Heads(range(keys.start * group, keys.stop * group), keys)
    key = next(key for key in range(spec.kv_heads) if rank in _portion(ranks, key, spec.kv_heads))
    holders = _portion(ranks, key, spec.kv_heads)
    own = _portion(group, rank - holders.start, len(holders))
    return Heads(range(key * group + own.start, key * group + own.stop), range(key, key + 1))


def channels_of(size: int, rank: int, ranks: int) -> range:
    """Cut between the usual groups of quantized weights, unless that leaves the ranks too unequal."""
    fair = (unit for unit in (128, 64) if size % (unit * ranks) == 0 or size >= 16 * unit * ranks)
    unit = next(fair, 32 if size >= 32 * ranks else 1)
    units = _portion(-(-size // unit), rank, ranks)
    return range(units.start * unit, min(units.stop * unit, size))


def plan_layer(spec: ModelSpec, names: Names, index: int, rank: int, ranks: int) -> LayerPlan:
    prefix, hidden, heads = f"{names.layers}.{index}.", spec.hidden_size, heads_of(spec, rank, ranks)

    def channels(own: range) -> range:
        return range(own.start * spec.head_size, own.stop * spec.head_size)

    def spreading(name: str, outputs: int, rows: Sequence[int], role: str) -> Projection:
        return Projection(prefix + name, outputs, hidden, rows, range(hidden), role in spec.biased)

    def gathering(name: str, inputs: int, columns: range, role: str) -> Projection:
        return Projection(prefix + name, hidden, inputs, range(hidden), columns, role in spec.biased, rank == 0)

    def mlp(name: str, size: int) -> MlpPlan:
        gate, up, down = (f"{name}.{part}" for part in names.gate_up_down)
        own = channels_of(size, rank, ranks)
        return MlpPlan(
            spreading(gate, size, own, "mlp"), spreading(up, size, own, "mlp"), gathering(down, size, own, "mlp")
        )

    kinds = ((spec.heads, heads.queries), (spec.kv_heads, heads.keys), (spec.kv_heads, heads.keys))
    if spec.fused_heads:
        places, starts = spec.fused_heads(spec), (0, spec.heads, spec.heads + spec.kv_heads)
        stored = [places[start + head] for start, (_, own) in zip(starts, kinds, strict=True) for head in own]
        rows = [row for head in stored for row in channels(range(head, head + 1))]
        qkv = [spreading(names.qkv[0], len(places) * spec.head_size, rows, "qkv")]
    else:
        qkv = [
            spreading(name, count * spec.head_size, channels(own), "qkv")
            for name, (count, own) in zip(names.qkv, kinds, strict=True)
        ]
    layer = LayerPlan(
        prefix + names.attention_norm,
        tuple(qkv),
        tuple(prefix + name for name in names.head_norms if spec.head_norms),
        gathering(names.output, spec.heads * spec.head_size, channels(heads.queries), "output"),
        prefix + names.mlp_norm,
        None,
    )
    if not (experts := spec.experts) or index not in experts.layers:
        return layer._replace(mlp=mlp(names.mlp, spec.intermediate_size))
    if experts.shared_size:
        gate = Projection.whole(prefix + names.shared_gate, 1, hidden, delicate=True)
        layer = layer._replace(mlp=mlp(names.shared_expert, experts.shared_size), shared_gate=gate)
    return layer._replace(
        router=Projection.whole(prefix + names.router, experts.total, hidden, delicate=True),
        experts=tuple(mlp(f"{names.experts}.{expert}", experts.size) for expert in range(experts.total)),
    )


def _portion(count: int, place: int, places: int) -> range:
    """The later places get the larger portions, since rank 0 also holds the embedding and the head."""
    return range(count * place // places, count * (place + 1) // places)
