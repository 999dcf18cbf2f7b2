"""Models whose answers in a checkpoint of the first format may be wrong, with the same files and settings."""

from __future__ import annotations

from pathlib import Path

from nbinfer.config.engine import EngineConfig
from nbinfer.model import adapter
from nbinfer.model.model_code import trusted_code
from nbinfer.model.source.config import language_config, read_config
from nbinfer.model.support import choose_backend

_OVERRIDES = ("rope", "rotary", "original_max", "dtype", "eos_token_id", "text_config", "llm_config")
_NATIVE_THEN = {
    *("llama", "mistral", "ministral", "mixtral", "internlm2"),
    *("qwen2", "qwen2_moe", "qwen2_vl", "qwen2_5_vl", "qwen3", "qwen3_moe"),
}
_KEYS = ("per_layer_config", "transformers_weights", "original_max_position_embeddings")


def is_revised(folder: Path, config: EngineConfig) -> bool:
    """Whether the model has something that was skipped then. It may say so needlessly."""
    values = language_config(read_config(folder, config.hf_overrides))
    if (folder / adapter.CONFIG).exists() or any(
        word in key for key in config.hf_overrides or () for word in _OVERRIDES
    ):
        return True
    if (kind := str(values.get("model_type"))) not in _NATIVE_THEN:
        return False
    if trusted_code(folder, config, values) or any(map(values.get, _KEYS)):
        return True
    if kind in ("mistral", "qwen3_moe") and values.get("layer_types"):
        return True
    stored = choose_backend(folder, config).stored
    was_native = stored and stored.spec.architecture in _NATIVE_THEN
    return bool(stored and was_native and any(name.endswith(".bias") for name in stored.unused))
