"""A model's config.json, as plain data."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from nbinfer.errors import ModelError
from nbinfer.model.files import read_json, refuse_gguf


class NotNative(ModelError):
    """The files may be sound, but nbinfer's own decoder lacks something that they ask for."""


def read_config(folder: Path, overrides: dict[str, Any] | None = None) -> dict[str, Any]:
    """With `overrides` merged in, and the settings of a quantizer that kept them in a file of its own."""
    path = folder / "config.json"
    if not path.exists():
        refuse_gguf(folder)
        if (folder / "adapter_config.json").exists():
            raise ModelError(f"{folder} is an adapter and has no config.json. Load its base model, with adapters=.")
        inner = next((found.parent for pattern in ("*", "*/*") for found in folder.glob(f"{pattern}/config.json")), 0)
        hint = f"Did you mean {inner}?" if inner else "Give the folder that holds it and the weights."
        raise ModelError(f"{folder} has no config.json. {hint}")
    values = read_json(path, required=True)
    if not values.get("quantization_config") and (separate := _separate_quantization(folder, values)):
        values["quantization_config"] = separate
    values = _merged(values, overrides or {})
    if isinstance(text := values.get("text_config"), dict):  # it would otherwise overrule the overrides
        values["text_config"] = _merged(text, {k: v for k, v in (overrides or {}).items() if not k.endswith("_config")})
    return values


def language_config(values: dict[str, Any]) -> dict[str, Any]:
    """A model that also sees or hears may nest its language model's settings."""
    nested = values.get("text_config") or values.get("llm_config")
    if not isinstance(nested, dict):
        return values
    return values | {key: value for key, value in nested.items() if value is not None or key not in values}


def quantization_method(values: dict[str, Any]) -> str:
    """Float weights are called "hf"."""
    settings = values.get("quantization_config")
    if not settings:
        return "hf"
    if not isinstance(settings, dict):
        raise ModelError(f"quantization_config in config.json must be an object, not {settings!r}.")
    return str(settings.get("quant_method", "gptq")).lower()


def _merged(values: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    def merges(key: str) -> bool:
        return isinstance(overrides[key], dict) and isinstance(values.get(key), dict)

    return values | {key: values[key] | value if merges(key) else value for key, value in overrides.items()}


def _separate_quantization(folder: Path, values: dict[str, Any]) -> Any:
    if awq := read_json(folder / "quant_config.json"):
        return {"quant_method": "awq", "bits": awq.get("w_bit", 4), "group_size": awq.get("q_group_size", 128)} | awq
    return (
        read_json(folder / "quantize_config.json")
        or values.get("compression_config")
        or language_config(values).get("quantization_config")
    )
