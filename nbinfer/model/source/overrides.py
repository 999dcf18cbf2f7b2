"""`hf_overrides`, laid over a config that may spell the same setting in another way or place."""

from __future__ import annotations

from typing import Any

_ROPES = ("rope_parameters", "rope_scaling")  # transformers 5 writes the first, and earlier ones wrote the second
_ROPE_NUMBERS = ("rope_theta", "partial_rotary_factor", "original_max_position_embeddings")  # inside those or beside
_UNSCALED = ("rope_theta", "partial_rotary_factor", "mrope_section", "mrope_interleaved")
_SYNONYMS = (("dtype", "torch_dtype"), ("num_experts", "num_local_experts"), ("rope_type", "type"))
_LANGUAGE = ("text_config", "llm_config")
_OUTER_ONLY = ("model_type", "architectures", "auto_map")


def overridden(values: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    """A dict is merged into the one that it meets, and a language model's settings reach it where it is nested."""
    result = _merged(values, {key: value for key, value in overrides.items() if key not in (*_ROPES, *_LANGUAGE)})
    result |= _rope(values, overrides)
    shared = {key: value for key, value in overrides.items() if not key.endswith("_config") and key not in _OUTER_ONLY}
    for key in _LANGUAGE:
        own = overrides.get(key, {})
        if isinstance(values.get(key), dict) and isinstance(own, dict):
            result[key] = overridden(overridden(values[key], shared), own)
        elif key in overrides:
            result[key] = own
    return result


def _merged(values: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    result = dict(values)
    for key, value in overrides.items():
        if isinstance(value, dict) and isinstance(values.get(key), dict):
            value = _merged(values[key], value)
        synonyms = (name for names in _SYNONYMS if key in names for name in names if name in values)
        result |= dict.fromkeys((key, *synonyms), value)
    return result


def _rope(values: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    """One dict, under each of the names in use: given two, transformers would drop all that the newer one says."""
    names = [name for name in _ROPES if name in values or name in overrides]
    layers = [values[name] for name in _ROPES if values.get(name)]
    layers += [{key: overrides[key] for key in _ROPE_NUMBERS if key in overrides}] if layers else []
    layers += [overrides[name] for name in _ROPES if name in overrides]
    rope: dict[str, Any] = {}
    for layer in layers:
        if not isinstance(layer, dict | None):
            return dict.fromkeys(names, layer)  # whoever reads it will refuse it
        rope = _laid_over(rope, layer)
    return dict.fromkeys(names, rope or None)


def _laid_over(rope: dict[str, Any], given: dict[str, Any] | None) -> dict[str, Any]:
    """None switches scaling off. Where each kind of layer has its own rope, a plain one means full attention's."""
    if isinstance(rope.get("full_attention"), dict) and not any(key in rope for key in given or ()):
        return rope | {"full_attention": _laid_over(rope["full_attention"], given)}
    if given is None:
        return {key: value for key, value in rope.items() if key in _UNSCALED}
    return _merged(rope, given)
