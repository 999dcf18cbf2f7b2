"""A language model inside a model that also sees."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from nbinfer.model.spec import ModelSpec


def language_values(values: dict[str, Any], tied: bool = False) -> dict[str, Any]:
    """The nested config. `tied` is the outer class's default for tie_word_embeddings, which either config may set."""
    nested = values.get("text_config") or values.get("llm_config") or {}
    if not isinstance(nested, dict):
        raise ValueError("its text_config must be an object")
    dtypes = (each.get(key) for each in (nested, values) for key in ("dtype", "torch_dtype"))
    is_tied = bool(values.get("tie_word_embeddings", tied) or nested.get("tie_word_embeddings"))
    return nested | {"dtype": next(filter(None, dtypes), None), "tie_word_embeddings": is_tied}


def with_tower(spec: ModelSpec, *modules: str, wrapper: str = "language_model") -> ModelSpec:
    """`modules` are all but the language model. Writers put that one in any of three places."""
    places = ({"^": f"{wrapper}."}, {r"^model\.": f"model.{wrapper}."}, {r"^model\.": f"{wrapper}."})
    spellings = tuple(spelling | place for spelling in spec.spellings for place in places)
    return replace(
        spec, spellings=spellings, tower=tuple(f"{outer}{name}." for outer in ("", "model.") for name in modules)
    )
