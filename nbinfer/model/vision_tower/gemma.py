"""The towers of Gemma 3 and Gemma 4."""

from __future__ import annotations

from typing import Any

from nbinfer.model.vision_tower.shapes import Shapes, TowerSpec, repeated, siglip, siglip_config, vision_config, weights

_TOKENS = {
    "gemma3": {"boi": 255999, "image": 262144, "eoi": 256000},
    "gemma4": {"boi": 255999, "image": 258880, "eoi": 258882},
}
_BOUNDS = ("input_min", "input_max", "output_min", "output_max")
_NORMS = ("input", "post_attention", "pre_feedforward", "post_feedforward")


def image_token_ids(config: dict[str, Any]) -> list[Any]:
    """The token before an image, the one that its embeddings replace, and the one after it."""
    usual = _TOKENS[config["model_type"]]
    return [config.get(f"{name}_token_id", config.get(f"{name}_token_index", usual[name])) for name in usual]


def describe_gemma3(config: dict[str, Any], language_width: int) -> TowerSpec:
    vision = siglip_config(config)
    width, shapes = vision["hidden_size"], siglip("vision_tower", vision, vision["num_hidden_layers"])
    shapes["multi_modal_projector.mm_soft_emb_norm.weight"] = (width,)
    shapes["multi_modal_projector.mm_input_projection_weight"] = (width, language_width)
    return TowerSpec("gemma3", width, shapes, spare=("vision_tower.head.",), overflows_float16=True)


def describe_gemma4(config: dict[str, Any], language_width: int) -> TowerSpec | None:
    if config.get("vision_config") is None:
        return None
    vision = vision_config(config, hidden_size=768, patch_size=16, position_embedding_size=10240)
    width, embedder = vision["hidden_size"], "vision_tower.patch_embedder"
    shapes = repeated("vision_tower.encoder.layers", vision.get("num_hidden_layers", 16), _gemma4_layer(vision))
    shapes[f"{embedder}.input_proj.weight"] = (width, 3 * vision["patch_size"] ** 2)
    shapes[f"{embedder}.position_embedding_table"] = (2, vision["position_embedding_size"], width)
    shapes["embed_vision.embedding_projection.weight"] = (language_width, width)
    if vision.get("standardize"):
        shapes |= {"vision_tower.std_bias": (width,), "vision_tower.std_scale": (width,)}
    return TowerSpec("gemma4", width, shapes, overflows_float16=True)


def _gemma4_layer(vision: dict[str, Any]) -> Shapes:
    width, inner, head = vision["hidden_size"], vision.get("intermediate_size", 3072), vision.get("head_dim", 64)
    queries, keys = head * vision.get("num_attention_heads", 12), head * vision.get("num_key_value_heads", 12)
    linears = {"self_attn.q_proj": (queries, width), "self_attn.o_proj": (width, queries)}
    linears |= {"self_attn.k_proj": (keys, width), "self_attn.v_proj": (keys, width)}
    linears |= {"mlp.gate_proj": (inner, width), "mlp.up_proj": (inner, width), "mlp.down_proj": (width, inner)}
    modules: Shapes = {f"{name}.linear": shape for name, shape in linears.items()}
    modules |= {f"{name}_layernorm": (width,) for name in _NORMS}
    modules |= {"self_attn.q_norm": (head,), "self_attn.k_norm": (head,)}
    bounds = _BOUNDS if vision.get("use_clipped_linears") else ()
    return weights(modules) | {f"{name}.{bound}": () for name in linears for bound in bounds}
