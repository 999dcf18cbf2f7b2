"""From a GGUF file's metadata to the config.json that transformers would have for the model."""

from __future__ import annotations

import math
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from nbinfer.errors import ModelError
from nbinfer.model.source.files import TensorInfo
from nbinfer.model.source.gguf.ollama import OTHER_PARTS

Config = dict[str, Any]

# The keys that change nothing, or that the tensors' shapes repeat.
_IDLE = re.compile(
    r"vocab_size|.*feed_forward_length|ssm\.|attention\.value_length|n_deepstack|rope\.dimension_(sections|count_swa)"
    r"|full_attention_interval|rope\.scaling\.(finetuned|original)|expert_(used_)?count"
)
_YARN = {"truncate": "truncate", "attention_factor": "attn_factor", "beta_fast": "beta_fast", "beta_slow": "beta_slow"}


class _Settings:
    """One architecture's keys, without their prefix. It notes which have been read."""

    def __init__(
        self, metadata: dict[str, Any], tensors: dict[str, TensorInfo], floats: Callable[[str], list[float]]
    ) -> None:
        self.tensors, self.floats, prefix = tensors, floats, f"{metadata['general.architecture']}."
        self._values = {key.removeprefix(prefix): value for key, value in metadata.items() if key.startswith(prefix)}
        self.unread = {key for key in self._values if not _IDLE.match(key)}
        self.layers: int = self["block_count"] - self.get("nextn_predict_layers", 0)  # those only draft tokens
        self.head_size: int = self.get("attention.key_length") or self["embedding_length"] // self.heads

    def __getitem__(self, key: str) -> Any:
        self.unread.discard(key)
        return self._values[key]

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self._values else default

    def by_layer(self, key: str, default: Any = None) -> list[Any]:
        value = self.get(key, default)
        return value[: self.layers] if isinstance(value, list) else [value] * self.layers

    @property
    def heads(self) -> int:
        return max(self.by_layer("attention.head_count"))

    def inputs_of(self, module: str) -> int | None:
        return next((info.shape[-1] for name, info in self.tensors.items() if name.endswith(f".{module}.weight")), None)

    def windows(self, period: int) -> Config:
        window, pattern = self.get("attention.sliding_window"), self.get("attention.sliding_window_pattern", period)
        slides = pattern if isinstance(pattern, list) else [(layer + 1) % pattern for layer in range(self.layers)]
        kinds = ["sliding_attention" if window and each else "full_attention" for each in slides]
        return {"sliding_window": window, "layer_types": kinds}


def model_config(
    file: Path, metadata: dict[str, Any], tensors: dict[str, TensorInfo], floats: Callable[[str], list[float]]
) -> Config:
    """`floats` reads a small float32 tensor."""
    _require_language_model(file, metadata)
    architecture, settings = metadata["general.architecture"], _Settings(metadata, tensors, floats)
    model_type, *additions = _ARCHITECTURES[architecture]
    config = _common(settings) | {"model_type": model_type}
    for addition in additions:
        config |= addition(settings, config)
    types = {info.dtype for name, info in tensors.items() if not name.startswith(OTHER_PARTS)}
    facts = {"quant_method": "gguf", "architecture": architecture, "types": sorted(types)}
    dtype = "float16" if "F16" in types else "bfloat16"
    return config | {"dtype": dtype, "quantization_config": facts | {"unread": sorted(settings.unread)}}


def _require_language_model(file: Path, metadata: dict[str, Any]) -> None:
    architecture, kind = metadata.get("general.architecture"), metadata.get("general.type", "model")
    if kind != "model" or metadata.get(f"{architecture}.pooling_type"):
        found = "an embedding model" if kind == "model" else f"general.type={kind!r}"
        raise ModelError(f"{file} has {found}, but nbinfer loads only language models from GGUF files.")
    if architecture not in _ARCHITECTURES:
        raise ModelError(
            f"{file} has the architecture {architecture!r}, but from GGUF nbinfer runs only "
            f"{', '.join(sorted(_ARCHITECTURES))}. Use the model's safetensors release, with quantization='int4'."
        )
    if any("hadamard" in key for key in metadata):
        raise ModelError(f"{file} has weights under a Hadamard rotation, which nbinfer lacks. Use another release.")


def _common(settings: _Settings) -> Config:
    config = {
        "vocab_size": settings.tensors["token_embd.weight"].shape[0],
        "hidden_size": settings["embedding_length"],
        "intermediate_size": settings.inputs_of("ffn_down") or settings.inputs_of("ffn_down_exps"),
        "num_hidden_layers": settings.layers,
        "num_attention_heads": settings.heads,
        "num_key_value_heads": max(settings.by_layer("attention.head_count_kv", settings.heads)),
        "head_dim": settings.head_size,
        "max_position_embeddings": settings["context_length"],
        "rms_norm_eps": settings["attention.layer_norm_rms_epsilon"],
        "tie_word_embeddings": "output.weight" not in settings.tensors,
        "rope_parameters": _rope(settings),
    }
    return config | ({} if settings.get("attention.causal", True) else {"is_causal": False})


def _rope(settings: _Settings) -> Config:
    rope = {"rope_theta": settings.get("rope.freq_base", 1e4), "rope_type": settings.get("rope.scaling.type", "none")}
    if (turned := settings.get("rope.dimension_count", settings.head_size)) != settings.head_size:
        rope["partial_rotary_factor"] = math.nextafter(turned / settings.head_size, 1)  # its product is rounded down
    if factor := settings.get("rope.scaling.factor") or settings.get("rope.scale_linear"):
        rope |= {"factor": factor, "rope_type": settings.get("rope.scaling.type", "linear")}
    if original := settings.get("rope.scaling.original_context_length"):
        rope["original_max_position_embeddings"] = original
    if rope["rope_type"] == "yarn":
        stated = {name: settings.get(f"rope.scaling.yarn_{key}") for name, key in _YARN.items()}
        return rope | {name: value for name, value in stated.items() if value is not None}
    if "rope_factors_long.weight" in settings.tensors:
        factors = {f"{kind}_factor": settings.floats(f"rope_factors_{kind}.weight") for kind in ("long", "short")}
        return rope | factors | {"rope_type": "longrope", "attention_factor": settings["rope.scaling.attn_factor"]}
    if "rope_freqs.weight" in settings.tensors:
        return rope | {"rope_type": "divided", "divisors": settings.floats("rope_freqs.weight")}
    return rope | ({"rope_type": "default"} if rope["rope_type"] == "none" else {})


def _experts(settings: _Settings, config: Config) -> Config:
    count, active = settings["expert_count"], settings["expert_used_count"]
    return {
        **dict.fromkeys(("num_experts", "num_local_experts"), count),
        **dict.fromkeys(("num_experts_per_tok", "top_k_experts"), active),
        "moe_intermediate_size": settings.inputs_of("ffn_down_exps"),
        "shared_expert_intermediate_size": settings.inputs_of("ffn_down_shexp") or 0,
    }


def _normalized(settings: _Settings, config: Config) -> Config:
    return {"norm_topk_prob": True}


def _llama(settings: _Settings, config: Config) -> Config:
    return _experts(settings, config) | {"model_type": "mixtral"} if settings.get("expert_count") else {}


def _qwen35(settings: _Settings, config: Config) -> Config:
    period, heads = settings.get("full_attention_interval", 4), settings["ssm.time_step_rank"]
    recurrent = settings.by_layer(
        "attention.recurrent_layers", [(layer + 1) % period for layer in range(settings.layers)]
    )
    return {
        "layer_types": ["linear_attention" if each else "full_attention" for each in recurrent],
        "partial_rotary_factor": 1,
        "linear_conv_kernel_dim": settings["ssm.conv_kernel"],
        "linear_key_head_dim": settings["ssm.state_size"],
        "linear_num_key_heads": settings["ssm.group_count"],
        "linear_num_value_heads": heads,
        "linear_value_head_dim": settings["ssm.inner_size"] // heads,
    }


def _two_ropes(settings: _Settings, full: Config, sliding_theta: float) -> Config:
    sliding = {"rope_type": "default", "rope_theta": settings.get("rope.freq_base_swa", sliding_theta)}
    return {"rope_parameters": {"full_attention": full, "sliding_attention": sliding}}


def _gemma3(settings: _Settings, config: Config) -> Config:
    # The file does not give the scale of the scores. Only the 27B model, of 62 layers, has an unusual one.
    scalar = config["hidden_size"] // settings.heads if settings.layers == 62 else settings.head_size
    own = {"query_pre_attn_scalar": scalar, "final_logit_softcapping": settings.get("final_logit_softcapping")}
    return own | settings.windows(6) | _two_ropes(settings, config["rope_parameters"], 1e4)


def _gemma4(settings: _Settings, config: Config) -> Config:
    own, rope = _gemma3(settings, config), config["rope_parameters"]
    turned = sum(divisor == 1 for divisor in rope["divisors"]) / len(rope["divisors"])  # the others stand still
    rope = {"rope_type": "proportional", "rope_theta": rope["rope_theta"], "partial_rotary_factor": turned}
    sizes = {"full_attention": settings.head_size, "sliding_attention": settings["attention.key_length_swa"]}
    layers = zip(own["layer_types"], settings.by_layer("attention.head_count_kv"), strict=False)
    full = f"blk.{own['layer_types'].index('full_attention')}"
    own |= _two_ropes(settings, rope, 1e4) | {
        "per_layer_config": {
            str(layer): {"head_dim": sizes[kind], "num_key_value_heads": heads}
            for layer, (kind, heads) in enumerate(layers)
        },
        "intermediate_size": min(settings.by_layer("feed_forward_length")),
        "use_double_wide_mlp": len(set(settings.by_layer("feed_forward_length"))) > 1,
        "attention_k_eq_v": f"{full}.attn_k.weight" in settings.tensors
        and f"{full}.attn_v.weight" not in settings.tensors,
        "num_kv_shared_layers": settings.get("attention.shared_kv_layers", 0),
        "hidden_size_per_layer_input": settings.get("embedding_length_per_layer_input", 0),
        "vocab_size_per_layer_input": config["vocab_size"],
    }
    return own | (_experts(settings, config) | {"enable_moe_block": True} if settings.get("expert_count") else {})


def _gpt_oss(settings: _Settings, config: Config) -> Config:
    return settings.windows(2) | {"rope_parameters": {"truncate": False} | config["rope_parameters"]}


def _phi3(settings: _Settings, config: Config) -> Config:
    original = settings.get("rope.scaling.original_context_length")
    return {"sliding_window": settings.get("attention.sliding_window"), "original_max_position_embeddings": original}


def _lfm2(settings: _Settings, config: Config) -> Config:
    return {
        "layer_types": [
            "full_attention" if heads else "conv" for heads in settings.by_layer("attention.head_count_kv")
        ],
        "norm_eps": config["rms_norm_eps"],
        "conv_L_cache": settings["shortconv.l_cache"],
        "conv_bias": any(name.endswith("shortconv.conv.bias") for name in settings.tensors),
        "block_auto_adjust_ff_dim": False,
    }


def _ministral3(settings: _Settings, config: Config) -> Config:
    rope = config["rope_parameters"] | {"llama_4_scaling_beta": settings.get("attention.temperature_scale", 0)}
    strength = settings.get("rope.scaling.yarn_log_multiplier")
    return {"rope_parameters": rope | ({"mscale": 1.0, "mscale_all_dim": strength} if strength else {})}


def _smollm3(settings: _Settings, config: Config) -> Config:
    return {"no_rope_layers": list(map(int, settings.get("attention.rope_pattern", ())))}


def _olmo(settings: _Settings, config: Config) -> Config:
    rope = config["rope_parameters"]
    return settings.windows(4) | _two_ropes(settings, rope, rope["rope_theta"])


def _granite(settings: _Settings, config: Config) -> Config:
    if not settings.get("rope.scaling.finetuned", True):
        raise ValueError("a Granite without rope")
    return {
        "attention_multiplier": settings.get("attention.scale", settings.head_size**-0.5),
        "embedding_multiplier": settings.get("embedding_scale", 1),
        "residual_multiplier": settings.get("residual_scale", 1),
        "logits_scaling": settings.get("logit_scale", 1),
    }


# llama.cpp's name, to transformers' model_type and what it adds to the common keys. A vision model's file holds only
# its language model, whose M-RoPE is plain rope for text.
_ARCHITECTURES: dict[Any, tuple[Any, ...]] = {
    "llama": ("llama", _llama),
    "internlm2": ("llama",),
    **dict.fromkeys(("qwen2", "qwen2vl"), ("qwen2",)),
    "qwen2moe": ("qwen2_moe", _experts),
    **dict.fromkeys(("qwen3", "qwen3vl"), ("qwen3",)),
    **dict.fromkeys(("qwen3moe", "qwen3vlmoe"), ("qwen3_moe", _experts, _normalized)),
    "qwen35": ("qwen3_5_text", _qwen35),
    "qwen35moe": ("qwen3_5_moe_text", _qwen35, _experts),
    "gemma3": ("gemma3_text", _gemma3),
    "gemma4": ("gemma4_text", _gemma4),
    "gpt-oss": ("gpt_oss", _experts, _gpt_oss),
    "phi3": ("phi3", _phi3),
    "lfm2": ("lfm2", _lfm2),
    "mistral3": ("ministral3", _ministral3),
    "smollm3": ("smollm3", _smollm3),
    "olmo2": ("olmo3", _olmo),
    "granite": ("granite", _granite),
}
