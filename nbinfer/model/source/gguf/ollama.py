"""Ollama's converter, and early ones, leave out some settings and have names of their own for others."""

from __future__ import annotations

import re
from collections.abc import Collection
from typing import Any

OTHER_PARTS = ("v.", "a.", "mm.", "mtp.", "model.vision_tower.")  # towers and draft layers lie in the same file
TENSORS = {
    "attn_output.weight": "attn_out.weight",
    "attn_output.bias": "attn_out.bias",
    "attn_sinks.weight": "attn_sinks",
    "ssm_dt.bias": "ssm_dt",
    "ffn_down_exps.scale": "ffn_gate_inp.per_expert_scale",
}

_ARCHITECTURES = {"gptoss": "gpt-oss", "olmo3": "olmo2", "qwen25vl": "qwen2vl"}
_KEYS = {
    "rope.global.freq_base": "rope.freq_base",
    "rope.local.freq_base": "rope.freq_base_swa",
    "rope.scaling.beta_fast": "rope.scaling.yarn_beta_fast",
    "rope.scaling.beta_slow": "rope.scaling.yarn_beta_slow",
    "rope.scaling.mscale_all_dim": "rope.scaling.yarn_log_multiplier",
    "rope.scaling_beta": "attention.temperature_scale",
}
_FOR_IMAGES = re.compile(r"(vision|audio|mm)\.|\w+_token_(id|index)$|spatial_merge_size|(rope\.)?mrope_")
# With these values, they say no more than their absence.
_NEUTRAL = {"pooling_type": 0, "norm_top_k_prob": True, "rope.scaling.type": "", "rope.scaling.mscale": 1}
_NEUTRAL |= {"rope.scaling.extrapolation_factor": 1, "rope.scaling.yarn_beta_fast": 0, "rope.scaling.yarn_beta_slow": 0}
_PRE_TOKENIZERS = {"qwen2": "qwen2", "gpt-oss": "gpt-4o", "mistral3": "tekken", "lfm2": "lfm2"}
_LLAMA3_END = 128009


def as_llama_cpp(metadata: dict[str, Any], tensors: Collection[str]) -> dict[str, Any]:
    """The metadata as llama.cpp's converter writes it today."""
    stated = metadata.get("general.architecture", "")
    if stated == "gptoss" and "blk.0.ffn_gate_exps.weight" not in tensors:  # its first layout interleaves two matrices
        return metadata
    architecture, prefix = _ARCHITECTURES.get(stated, stated), f"{stated}."
    own = {key.removeprefix(prefix): value for key, value in metadata.items() if key.startswith(prefix)}
    metadata = {key: value for key, value in metadata.items() if not key.startswith(prefix)}
    metadata |= {f"{architecture}.{key}": value for key, value in _settings(architecture, own).items()}
    metadata["general.architecture"] = architecture
    return metadata | {f"tokenizer.ggml.{key}": value for key, value in _tokenizer(metadata).items()}


def _settings(architecture: str, own: dict[str, Any]) -> dict[str, Any]:
    settings = {
        _KEYS.get(key, key): value
        for key, value in own.items()
        if not _FOR_IMAGES.match(key) and value != _NEUTRAL.get(key)
    }
    if architecture == "gpt-oss":
        return {"rope.scaling.type": "yarn"} | settings
    if architecture == "olmo2" and "rope.scaling.attn_factor" in settings:
        settings["rope.scaling.yarn_attn_factor"] = settings.pop("rope.scaling.attn_factor")
    if architecture != "gemma3":
        return settings
    if "rope.global.freq_base" in own and own.get("final_logit_softcapping") == 30:  # written where there was no cap
        del settings["final_logit_softcapping"]
    if "mm.tokens_per_image" in own or "attention.layer_norm_rms_epsilon" not in own:  # the sizes that see images
        usual = {"attention.layer_norm_rms_epsilon": 1e-6, "rope.freq_base": 1e6}
        return usual | {"rope.scaling.type": "linear", "rope.scaling.factor": 8.0} | settings
    return settings


def _tokenizer(metadata: dict[str, Any]) -> dict[str, Any]:
    architecture = metadata.get("general.architecture", "")
    kind, pre, tokens = (metadata.get(f"tokenizer.ggml.{key}") for key in ("model", "pre", "tokens"))
    if "gemma4" in (kind, pre):  # it joins by merges, and needs its start token, whatever the file says
        return {"model": "gemma4", "add_bos_token": True}
    if architecture == "gemma3" and kind == "llama":
        return {"add_space_prefix": metadata.get("tokenizer.ggml.add_space_prefix", False)}
    if kind != "gpt2" or pre not in (None, "default"):
        return {}
    is_llama3 = tokens and tokens[_LLAMA3_END : _LLAMA3_END + 1] == ["<|eot_id|>"]
    return {"pre": "llama-bpe" if is_llama3 else _PRE_TOKENIZERS.get(architecture, pre)}
