"""Mixtral: Mistral with experts in every layer."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import msgspec

from nbinfer.model.architectures import mistral
from nbinfer.model.architectures.llama import Size
from nbinfer.model.spec import Experts, ModelSpec, Names

_DEFAULTS = {"sliding_window": None, "rope_theta": 1e6, "rms_norm_eps": 1e-5}
_FIRST_NAMES = Names(
    router="block_sparse_moe.gate", experts="block_sparse_moe.experts", gate_up_down=("w1", "w3", "w2")
)


class Config(msgspec.Struct):
    num_local_experts: Size
    num_experts_per_tok: Size = 2


def describe(values: dict[str, Any]) -> ModelSpec:
    spec = mistral.describe(_DEFAULTS | values | {"layer_types": None})  # transformers reads none for Mixtral
    config = msgspec.convert({"num_local_experts": values.get("num_experts", 8)} | values, Config)
    layers = frozenset(range(spec.layers))
    experts = Experts(config.num_local_experts, config.num_experts_per_tok, spec.intermediate_size, True, layers)
    return replace(spec, experts=experts, spellings=(_FIRST_NAMES, Names()))
