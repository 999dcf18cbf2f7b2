"""Gemma 4's language model. Its later layers may share earlier ones' caches, and its heads differ by layer."""

from __future__ import annotations

from typing import Any

import msgspec

from nbinfer.model.architectures import gemma3_text
from nbinfer.model.decoder_config import Count, Size
from nbinfer.model.layers.mlp import Experts, MlpAndExperts
from nbinfer.model.layers.per_layer_input import PerLayerEmbedding, PerLayerInput
from nbinfer.model.source.config import NotNative
from nbinfer.model.spec import Block, Layer, ModelSpec

_SPELLING = {r"mlp\.gate$": "router.proj", r"mlp\.experts": "experts"}


class LayerConfig(msgspec.Struct, forbid_unknown_fields=True):
    head_dim: Size | None = None
    num_key_value_heads: Size | None = None


class Config(gemma3_text.Config, kw_only=True):
    vocab_size: Size = 262144
    sliding_window: Count | None = 512
    use_bidirectional_attention: str | None = None
    global_head_dim: Size = 512
    num_global_key_value_heads: Size | None = None
    attention_k_eq_v: bool = False
    num_kv_shared_layers: Count = 0
    use_double_wide_mlp: bool = False
    hidden_size_per_layer_input: Count | None = 256
    vocab_size_per_layer_input: Size = 262144
    enable_moe_block: bool = False
    num_experts: Size | None = None
    top_k_experts: Size | None = None
    moe_intermediate_size: Size | None = None
    pad_token_id: Count | None = 0


_ROPES = {
    "sliding_attention": {"rope_theta": 1e4},
    "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
}


def describe(values: dict[str, Any], media_tokens: tuple[int, ...] = ()) -> ModelSpec:
    unread = {
        "rope_scaling": None,
        "per_layer_config": None,
        "rope_parameters": values.get("rope_parameters") or _ROPES,
    }
    config = msgspec.convert({"num_hidden_layers": 30} | values | unread, Config)
    sliding = [*config.sliding(config.all_but_every(6))[:-1], False]
    owners = sliding[: max(0, len(sliding) - config.num_kv_shared_layers)]
    if set(owners) != set(sliding):
        raise ValueError("num_kv_shared_layers leaves some type of layer no cache to share")
    last_owner = {slides: layer for layer, slides in enumerate(owners)}
    layers = [
        _layer(own, layer, sliding[layer], None if layer < len(owners) else last_owner[sliding[layer]])
        for layer, own in enumerate(_layer_configs(config, values.get("per_layer_config"), sliding))
    ]
    per_layer = None
    if size := config.hidden_size_per_layer_input:
        stand_ins = dict.fromkeys(media_tokens, config.pad_token_id or 0)
        per_layer = PerLayerEmbedding(len(layers), size, config.vocab_size_per_layer_input, stand_ins)
        if config.vocab_size_per_layer_input < config.vocab_size:
            raise NotNative("a vocab_size_per_layer_input below its vocab_size")
    return config.model(
        layers,
        embedding_scale=config.hidden_size**0.5,
        per_layer_embedding=per_layer,
        logit_softcap=config.final_logit_softcapping,
        spellings=(_SPELLING,),
        spare=tuple(rf"layers\.{layer}\.self_attn\.[kv]_" for layer in range(len(owners), len(layers))),
    )


def _layer_configs(config: Config, stated: object, sliding: list[bool]) -> list[Config]:
    """transformers now writes what differs by layer. The published configs say what differs in full attention."""
    full = LayerConfig(config.global_head_dim, config.num_global_key_value_heads if config.attention_k_eq_v else None)
    changes = {layer: full for layer, slides in enumerate(sliding) if not slides}
    try:
        changes = changes if stated is None else msgspec.convert(stated, dict[int, LayerConfig], str_keys=True)
    except msgspec.ValidationError as error:
        raise NotNative(f"a per_layer_config that the native backend cannot follow ({error})") from None
    fields = (msgspec.structs.asdict(changes.get(layer, LayerConfig())) for layer in range(len(sliding)))
    return [msgspec.structs.replace(config, **{key: value for key, value in own.items() if value}) for own in fields]


def _layer(config: Config, index: int, sliding: bool, shared_cache: int | None) -> Layer:
    attention = config.attention(
        rope=config.rope_by_layer_type(sliding, None),
        window=(config.sliding_window or 0) * sliding,
        scale=1.0,
        qk_norm="head",
        value_norm=True,
        values_from_keys=config.attention_k_eq_v and not sliding,
        qkv_bias=config.attention_bias,
        output_bias=config.attention_bias,
        shared_cache=shared_cache,
        bidirectional_images=sliding and config.use_bidirectional_attention == "vision",
    )
    mlp = config.mlp(config.intermediate_size * (2 if config.use_double_wide_mlp and shared_cache is not None else 1))
    blocks = [
        Block(attention, "input_layernorm", "post_attention_layernorm"),
        Block(mlp, "pre_feedforward_layernorm", "post_feedforward_layernorm"),
    ]
    if config.enable_moe_block:
        if not (config.moe_intermediate_size and config.num_experts and config.top_k_experts):
            raise ValueError("enable_moe_block needs num_experts, top_k_experts and moe_intermediate_size")
        experts = Experts(config.mlp(config.moe_intermediate_size), config.num_experts, config.top_k_experts, True)
        blocks[1] = Block(MlpAndExperts(mlp, experts), None, "post_feedforward_layernorm")
    if size := config.hidden_size_per_layer_input:
        blocks.append(Block(PerLayerInput(index, size, mlp.activation), None, "post_per_layer_input_norm"))
    return *blocks[:-1], blocks[-1]._replace(scale="layer_scalar")
