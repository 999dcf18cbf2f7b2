"""InternLM2 and 2.5: Llama under other names, with Q, K and V interleaved in one module."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import msgspec

from nbinfer.model.architectures import llama
from nbinfer.model.spec import ModelSpec, Names

_NAMES = Names(
    embedding="model.tok_embeddings",
    head="output",
    attention_norm="attention_norm",
    qkv=("attention.wqkv",),
    output="attention.wo",
    mlp_norm="ffn_norm",
    mlp="feed_forward",
    gate_up_down=("w1", "w3", "w2"),
)


def describe(values: dict[str, Any]) -> ModelSpec:
    spec = llama.plain_spec(msgspec.convert(values, llama.Config))
    biased = ("qkv", "output") if values.get("bias", True) else ()
    return replace(spec, biased=biased, spellings=(_NAMES,), fused_heads=_interleaved)


def _interleaved(spec: ModelSpec) -> list[int]:
    """Each KV head has its queries, then its key, then its value."""
    queries = spec.heads // spec.kv_heads
    starts = range(0, spec.heads + 2 * spec.kv_heads, queries + 2)
    kinds = (range(queries), [queries], [queries + 1])
    return [start + place for places in kinds for start in starts for place in places]
