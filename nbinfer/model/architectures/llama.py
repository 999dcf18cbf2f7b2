"""Llama, which the other architectures vary."""

from __future__ import annotations

from dataclasses import replace
from typing import Annotated, Any

import msgspec

from nbinfer.model.source.config import NotNative, context_length
from nbinfer.model.spec import ModelSpec

Size = Annotated[int, msgspec.Meta(gt=0)]
Count = Annotated[int, msgspec.Meta(ge=0)]


class Config(msgspec.Struct, kw_only=True):
    vocab_size: Size
    hidden_size: Size
    intermediate_size: Size
    num_hidden_layers: Annotated[int, msgspec.Meta(gt=0, le=4096)]
    num_attention_heads: Size
    num_key_value_heads: Size | None = None
    head_dim: Size | None = None
    max_position_embeddings: Size = 2048
    rms_norm_eps: float = 1e-6
    hidden_act: str = "silu"
    tie_word_embeddings: bool | None = False
    attention_bias: bool = False
    mlp_bias: bool = False
    sliding_window: Count | None = None
    rope_theta: float | None = 10000.0
    rope_scaling: dict[str, Any] | None = None
    rope_parameters: dict[str, Any] | None = None
    partial_rotary_factor: float | None = None
    original_max_position_embeddings: Size | None = None
    layer_types: list[str] | None = None
    per_layer_config: Any = None
    dtype: str | None = None
    torch_dtype: str | None = None


def describe(values: dict[str, Any]) -> ModelSpec:
    config = msgspec.convert(values, Config)
    return replace(plain_spec(config), biased=("qkv", "output") * config.attention_bias + ("mlp",) * config.mlp_bias)


def plain_spec(config: Config) -> ModelSpec:
    """With no biases, windows or experts."""
    rope = _rope(config)
    if config.hidden_act not in ("silu", "swish"):
        raise NotNative(f"hidden_act={config.hidden_act!r}, but the native backend has only 'silu'")
    if (rope.get("partial_rotary_factor") or config.partial_rotary_factor or 1) != 1:
        raise NotNative("a partial_rotary_factor, but the native backend rotates only whole heads")
    if config.per_layer_config or any(isinstance(value, dict) for value in rope.values()):
        raise NotNative("settings that differ from layer to layer, but the native backend's layers are alike")
    return ModelSpec(
        architecture="llama",
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        intermediate_size=config.intermediate_size,
        heads=config.num_attention_heads,
        kv_heads=config.num_key_value_heads or config.num_attention_heads,
        head_size=config.head_dim or config.hidden_size // config.num_attention_heads,
        windows=(0,) * config.num_hidden_layers,
        trained_length=context_length({"rope_parameters": rope}, config.max_position_embeddings),
        norm_eps=config.rms_norm_eps,
        tied_embeddings=bool(config.tie_word_embeddings),
        rope=rope,
        dtype=config.dtype or config.torch_dtype or "float32",
    )


def listed_windows(config: Config, window: int) -> tuple[int, ...]:
    """Of a config that has `layer_types`."""
    kinds = (config.layer_types or [])[: config.num_hidden_layers]
    if len(kinds) < config.num_hidden_layers:
        raise ValueError("it has fewer layer_types than num_hidden_layers")
    for kind in set(kinds) - {"full_attention", "sliding_attention", "attention"}:
        raise NotNative(f"{kind!r} among its layer_types, but the native backend has only full and sliding attention")
    return tuple(window if kind == "sliding_attention" else 0 for kind in kinds)


def _rope(config: Config) -> dict[str, Any]:
    """transformers 5 writes rope_parameters; earlier ones wrote rope_theta and rope_scaling, at first with `type`."""
    rope: dict[str, Any] = {"rope_theta": config.rope_theta, "rope_type": "default"}
    for given in (config.rope_parameters or {}, config.rope_scaling or {}):
        rope |= {"rope_type": given.get("type", rope["rope_type"])} | given
    rope = {"rope_type": "default"} | {key: value for key, value in rope.items() if value is not None}
    if rope["rope_type"] in ("llama3", "yarn"):
        key, stated = "original_max_position_embeddings", config.max_position_embeddings
        rope[key] = original = config.original_max_position_embeddings or rope.get(key, stated)
        if rope["rope_type"] == "yarn":
            rope.setdefault("factor", stated / msgspec.convert(original, Annotated[float, msgspec.Meta(gt=0)]))
    return rope
