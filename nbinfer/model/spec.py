"""A model's shape, options and tensor names, in the terms of nbinfer's one decoder."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from nbinfer.errors import ModelError
from nbinfer.model import architectures
from nbinfer.model.plugins import find_module, module_names
from nbinfer.model.source.config import NotNative, quantization_method, read_config
from nbinfer_kernels.paging import HEAD_SIZE_MULTIPLE, MAX_HEAD_SIZE

_MOST_EXPERTS = 4096
# Each kind of rope scaling, and the numbers that it cannot do without.
_ROPE_KEYS = {
    "default": (),
    "linear": ("factor",),
    "dynamic": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"),
    "yarn": (),
}


class Names(NamedTuple):
    """What a checkpoint calls the decoder's modules. The defaults are Llama's and Qwen's."""

    embedding: str = "model.embed_tokens"
    final_norm: str = "model.norm"
    head: str = "lm_head"
    layers: str = "model.layers"  # the rest are within one of these
    attention_norm: str = "input_layernorm"
    qkv: tuple[str, ...] = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")  # or one fused module
    head_norms: tuple[str, str] = ("self_attn.q_norm", "self_attn.k_norm")
    output: str = "self_attn.o_proj"
    mlp_norm: str = "post_attention_layernorm"
    mlp: str = "mlp"
    router: str = "mlp.gate"
    experts: str = "mlp.experts"
    shared_expert: str = "mlp.shared_expert"
    shared_gate: str = "mlp.shared_expert_gate"
    gate_up_down: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj")  # within an MLP or expert


class Experts(NamedTuple):
    total: int
    active: int  # for each token
    size: int
    normalized: bool  # the active experts' weights are rescaled to sum to 1
    layers: frozenset[int]  # the others have a plain MLP
    shared_size: int = 0  # of a gated expert that every token passes


@dataclass(frozen=True)
class ModelSpec:
    architecture: str
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    heads: int
    kv_heads: int
    head_size: int
    windows: tuple[int, ...]  # each layer's sliding window; 0 for none
    trained_length: int
    norm_eps: float
    tied_embeddings: bool
    rope: dict[str, Any]  # rope_type, rope_theta and the type's own keys
    dtype: str
    biased: tuple[str, ...] = ()  # which of "qkv", "output" and "mlp" must have biases
    head_norms: bool = False
    experts: Experts | None = None
    spellings: tuple[Names, ...] = (Names(),)  # a checkpoint follows one of them
    fused_heads: Callable[[ModelSpec], Sequence[int]] | None = None  # where a fused module has each Q, K and V head
    tower: tuple[str, ...] = ()  # how the names of a vision tower's tensors begin
    format: str = "hf"  # "hf" for float weights, else the quantization method
    quantization: dict[str, Any] | None = None

    @property
    def layers(self) -> int:
        return len(self.windows)

    @property
    def sees_images(self) -> bool:
        return bool(self.tower)


def read_spec(folder: Path, overrides: dict[str, Any] | None = None) -> ModelSpec:
    path, values = folder / "config.json", read_config(folder, overrides)
    kind = str(values.get("model_type"))
    if not (architecture := find_module(architectures, kind)):
        native = ", ".join(module_names(architectures))
        raise NotNative(f"{path} has model_type={kind!r}, but the native backend runs only {native}.")
    try:
        spec: ModelSpec = architecture.describe(values)
        _validate(spec)
    except NotNative as error:
        raise NotNative(f"{path} has {error}.") from None
    except (msgspec.ValidationError, ValueError) as error:
        raise ModelError(f"{path}{' with hf_overrides' if overrides else ''} is not valid: {error}.") from None
    return replace(
        spec, architecture=kind, format=quantization_method(values), quantization=values.get("quantization_config")
    )


def _validate(spec: ModelSpec) -> None:
    if spec.heads % spec.kv_heads:
        raise ValueError(f"num_attention_heads ({spec.heads}) is no multiple of num_key_value_heads ({spec.kv_heads})")
    if (experts := spec.experts) and not experts.active <= experts.total <= _MOST_EXPERTS:
        raise ValueError(f"num_experts_per_tok is {experts.active}, of {experts.total} experts")
    if spec.head_size % HEAD_SIZE_MULTIPLE or not 0 < spec.head_size <= MAX_HEAD_SIZE:
        raise NotNative(
            f"a head size of {spec.head_size}, but nbinfer's attention takes only multiples of {HEAD_SIZE_MULTIPLE} "
            f"up to {MAX_HEAD_SIZE}"
        )
    kind = str(spec.rope["rope_type"])
    if kind not in _ROPE_KEYS:
        raise NotNative(f"{kind!r} rope scaling, but the native backend has only {', '.join(list(_ROPE_KEYS)[1:])}")
    for key in ("rope_theta", *_ROPE_KEYS[kind], *{"factor"} & set(spec.rope)):
        if not isinstance(value := spec.rope.get(key), int | float) or value <= 0:
            raise ValueError(f"its {kind!r} rope has a missing or invalid value: {key!r}")
