"""Ollama's converter, and early ones, leave out some settings and have names of their own for others."""

from __future__ import annotations

from typing import Any

_PRE_TOKENIZERS = {"qwen2": "qwen2", "gpt-oss": "gpt-4o", "mistral3": "tekken", "lfm2": "lfm2"}
_LLAMA3_END = 128009


def as_llama_cpp(metadata: dict[str, Any]) -> dict[str, Any]:
    """The metadata as llama.cpp's converter writes it today."""
    return metadata | {f"tokenizer.ggml.{key}": value for key, value in _tokenizer(metadata).items()}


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
