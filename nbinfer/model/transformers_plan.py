"""How much of nbinfer a model on transformers' code gets, as far as its files tell. The engine tries out the rest."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from nbinfer.config.engine import EngineConfig
from nbinfer.errors import ConfigError, ModelError
from nbinfer.model import adapter, formats
from nbinfer.model.adapter_tensors import read_adapter
from nbinfer.model.formats import FLOATS
from nbinfer.model.layers.attention import Attention
from nbinfer.model.layers.mlp import Mlp
from nbinfer.model.plugins import find_module
from nbinfer.model.source.config import language_config, quantization_method
from nbinfer.model.source.files import TensorInfo
from nbinfer.model.spec import Block, Layer
from nbinfer_kernels.paging import HEAD_SIZE_MULTIPLE

TOWER = re.compile(r"vision|visual|audio|image|speech|vqmodel|connector|modal_projector|perceiver|resampler")
"""Finds the modules that are no part of the language model. They stay in float."""

_EMBEDDING = re.compile(r"embed|\bw[tp]e\b|lm_head")
_ATTENTION = {"full_attention", "sliding_attention", "attention"}
_RECURRENT_KEY = re.compile(r"mamba_|ssm_|state_size$")
_NEED_OWN_WEIGHTS = ("quantization", "kernels")
_NEED_PAGES = ("quant_policy", "adapters", "speculative_tokens")


class TransformersPlan(NamedTuple):
    own_weights: bool  # nbinfer reads and multiplies the matrices; else transformers and its libraries do
    obstacle: str  # a clause that says why it cannot have the paged cache; empty if it may

    @property
    def notice(self) -> str:
        if self.obstacle:
            return f"It runs on the transformers backend. {unpaged_notice(self.obstacle)}"
        return (
            "It runs on the transformers backend, which is slower, with nbinfer's linear layers and, if a trial at "
            "start-up passes, its paged cache."
        )

    def require_settings(self, folder: Path, config: EngineConfig, reason: str = "") -> None:
        """`reason` says why the model is not native."""
        needs_pages = _NEED_PAGES if self.obstacle else ("adapters",) * (folder / adapter.CONFIG).exists()
        names, defaults = (*needs_pages, *_NEED_OWN_WEIGHTS * (not self.own_weights), "tp"), EngineConfig()
        if given := [name for name in names if (getattr(config, name) or None) != (getattr(defaults, name) or None)]:
            settings = ", ".join(f"{name}={getattr(config, name)!r}" for name in given)
            cause = "" if given == ["tp"] else f", since {self.obstacle or 'the model comes with an adapter'}"
            raise ConfigError(
                f"{reason}The transformers backend cannot honour {settings}{cause}. Leave that out, or use a model "
                "that runs on the native backend."
            )

    def weight_bytes(
        self, headers: dict[str, TensorInfo], quantization: str | None, float_bytes: int, computed: int
    ) -> int:
        """An estimate, where floats are kept in `float_bytes` and used in `computed`."""
        total = 0.0
        for name, info in headers.items():
            size: float = info.itemsize
            if info.dtype in FLOATS and not self.own_weights:
                size = float_bytes
            elif info.dtype in FLOATS and (TOWER.search(name) or len(info.shape) < 2):
                size = computed
            elif info.dtype in FLOATS:
                rounds = quantization and not _EMBEDDING.search(name)  # a scale and a zero add a bit to each weight
                size = (int(str(quantization)[3:]) + 1) / 8 if rounds else min(size, float_bytes)
            total += math.prod(info.shape) * size
        return int(total)


def unpaged_notice(obstacle: str) -> str:
    return (
        f"The model runs in padded batches, since {obstacle}. So it has no paged or quantized cache, reuses no "
        "prefixes, and does not promise the same tokens in every batch or after a crash."
    )


def make_plan(folder: Path, config: EngineConfig, values: dict[str, Any], session_len: int) -> TransformersPlan:
    if cause := next(_needs_libraries(folder, values), ""):
        return TransformersPlan(False, cause)
    return TransformersPlan(True, next(_obstacles(config, language_config(values), session_len), ""))


def outline(attentions: list[Attention], widest: int) -> tuple[Layer, ...]:
    """Layers that take as much memory as the model's, of which no linear one has more than `widest` outputs."""
    return tuple((Block(attention, None), Block(Mlp(widest), None)) for attention in attentions)


def stated_outline(language: dict[str, Any]) -> tuple[int, tuple[Layer, ...]]:
    """The hidden size and the layers, if the config gives them by their usual names. The engine sees the real ones."""

    def number(*keys: str) -> int:
        return next((language[key] for key in keys if isinstance(language.get(key), int)), 0)

    hidden, heads = number("hidden_size", "n_embd"), number("num_attention_heads", "n_head")
    if not (hidden and heads):
        return hidden, ()
    kv_heads = number("num_key_value_heads") or (1 if language.get("multi_query") else heads)
    size = number("qk_nope_head_dim") + number("qk_rope_head_dim") or number("head_dim") or hidden // heads
    size, kinds = -(-size // HEAD_SIZE_MULTIPLE) * HEAD_SIZE_MULTIPLE, language.get("layer_types")
    kinds = kinds if isinstance(kinds, list) else ["full_attention"] * number("num_hidden_layers", "n_layer")
    windows = [number("sliding_window") * (kind == "sliding_attention") for kind in kinds]
    attentions = [Attention(heads, kv_heads, size, None, window) for window in windows if not heads % kv_heads]
    return hidden, outline(attentions, max(number("intermediate_size"), 4 * hidden))


def _needs_libraries(folder: Path, values: dict[str, Any]) -> Iterator[str]:
    if (method := quantization_method(values)) != "hf":
        try:
            if not (module := find_module(formats, method)):
                raise ModelError(method)
            module.FORMAT(values["quantization_config"])
        except ModelError:
            yield f"only transformers' own libraries read its kind of {method} weights"
    if (folder / adapter.CONFIG).exists():
        with suppress(ModelError):
            if read_adapter(folder).is_plain:
                return
        yield "its adapter is more than plain LoRA"


def _obstacles(config: EngineConfig, language: dict[str, Any], session_len: int) -> Iterator[str]:
    if chosen := (config.hf_overrides or {}).get("attn_implementation"):
        yield f"hf_overrides asks for transformers' {chosen} attention"
    kinds = language.get("layer_types") or language.get("layers_block_type") or language.get("block_types")
    if isinstance(kinds, list) and (others := sorted({*map(str, kinds)} - _ATTENTION)):
        yield f"it has {others[0]} layers"
    if not isinstance(kinds, list) and any(map(_RECURRENT_KEY.match, language)):
        yield "it has recurrent layers"
    if (switch := rope_switch(language)) and session_len > switch:
        yield f"its rotations change after {switch} tokens, which session_len={switch} avoids"


def rope_switch(language: dict[str, Any]) -> int | None:
    """The length past which dynamic and long rope change their frequencies."""
    rope, key = language.get("rope_parameters") or language.get("rope_scaling"), "original_max_position_embeddings"
    kind = rope.get("rope_type", rope.get("type")) if isinstance(rope, dict) else None
    original = (language.get(key) or rope.get(key)) if rope and kind in ("longrope", "su") else None
    switch = original or language.get("max_position_embeddings")
    return switch if kind in ("longrope", "su", "dynamic") and isinstance(switch, int) else None
