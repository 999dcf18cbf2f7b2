"""A model's shape and options, from its config.json."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import msgspec

from nbinfer.errors import ModelError
from nbinfer.model.files import read_json

_Size = Annotated[int, msgspec.Meta(gt=0)]
_ATTENTION = ("q_proj", "k_proj", "v_proj", "o_proj")
_MLP = ("gate_proj", "up_proj", "down_proj")

# For each model_type, the values that its config class in transformers gives to keys that the file leaves out.
_ARCHITECTURES: dict[str, dict[str, Any]] = {
    "llama": {},
    "mistral": {"num_key_value_heads": 8, "sliding_window": 4096, "max_position_embeddings": 131072},
    "qwen2": {"sliding_window": 4096, "max_window_layers": 28, "max_position_embeddings": 32768},
    "qwen3": {"sliding_window": 4096, "max_window_layers": 28, "max_position_embeddings": 32768, "head_dim": 128},
}


class _Config(msgspec.Struct):
    model_type: str
    vocab_size: _Size
    hidden_size: _Size
    intermediate_size: _Size
    num_hidden_layers: _Size
    num_attention_heads: _Size
    num_key_value_heads: _Size | None = None
    head_dim: _Size | None = None
    max_position_embeddings: _Size = 2048
    rms_norm_eps: float = 1e-6
    hidden_act: str = "silu"
    tie_word_embeddings: bool = False
    attention_bias: bool = False
    mlp_bias: bool = False
    rope_theta: float = 10000.0
    rope_scaling: dict[str, Any] | None = None
    rope_parameters: dict[str, Any] | None = None
    partial_rotary_factor: float | None = None
    sliding_window: Annotated[int, msgspec.Meta(ge=0)] | None = None
    use_sliding_window: bool = False
    max_window_layers: int | None = None
    layer_types: list[str] | None = None
    dtype: str | None = None
    torch_dtype: str | None = None
    quantization_config: dict[str, Any] | None = None


@dataclass(frozen=True)
class ModelSpec:
    architecture: str
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    heads: int
    kv_heads: int
    head_size: int
    windows: tuple[int, ...]  # each layer's sliding window; 0 for none
    trained_length: int
    norm_eps: float
    tied_embeddings: bool
    biased: tuple[str, ...]  # the projections that must have a bias
    head_norms: bool
    rope: dict[str, Any]  # rope_type, rope_theta and the type's own keys
    dtype: str
    format: str  # "hf" for float weights, else the quantization method
    quantization: dict[str, Any]

    @property
    def layers(self) -> int:
        return len(self.windows)


def read_spec(folder: Path, overrides: dict[str, Any] | None = None) -> ModelSpec:
    path = folder / "config.json"
    config = _read_config(path, overrides or {})
    heads, kv_heads = config.num_attention_heads, config.num_key_value_heads or config.num_attention_heads
    rope = _rope(config)
    if config.hidden_act not in ("silu", "swish"):
        raise ModelError(f"{path} has hidden_act={config.hidden_act!r}, but nbinfer supports only 'silu'.")
    if heads % kv_heads:
        raise ModelError(f"{path}: num_attention_heads ({heads}) is no multiple of num_key_value_heads ({kv_heads}).")
    if (rope.get("partial_rotary_factor") or config.partial_rotary_factor or 1) != 1:
        raise ModelError(f"{path} has a partial_rotary_factor, but nbinfer rotates only whole heads.")
    quantization = config.quantization_config or _separate_quantization(folder)
    biased = _ATTENTION[:3] if config.model_type == "qwen2" else _ATTENTION * config.attention_bias
    return ModelSpec(
        architecture=config.model_type,
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        intermediate_size=config.intermediate_size,
        heads=heads,
        kv_heads=kv_heads,
        head_size=config.head_dim or config.hidden_size // heads,
        windows=_windows(config, path),
        trained_length=config.max_position_embeddings,
        norm_eps=config.rms_norm_eps,
        tied_embeddings=config.tie_word_embeddings,
        biased=biased + _MLP * config.mlp_bias,
        head_norms=config.model_type == "qwen3",
        rope=rope,
        dtype=config.dtype or config.torch_dtype or "float32",
        format=str(quantization.get("quant_method", "gptq")).lower() if quantization else "hf",
        quantization=quantization,
    )


def _read_config(path: Path, overrides: dict[str, Any]) -> _Config:
    if not path.exists():
        inner = next(
            (found.parent for pattern in ("*", "*/*") for found in path.parent.glob(f"{pattern}/config.json")), 0
        )
        hint = f"Did you mean {inner}?" if inner else "Give the folder that holds it and the .safetensors files."
        raise ModelError(f"{path.parent} has no config.json. {hint}")
    values = read_json(path, required=True)
    for key, value in overrides.items():
        merges = isinstance(value, dict) and isinstance(values.get(key), dict)
        values[key] = values[key] | value if merges else value
    architecture = str(values.get("model_type"))
    if architecture not in _ARCHITECTURES:
        raise ModelError(f"{path} has model_type={architecture!r}, but nbinfer runs only {', '.join(_ARCHITECTURES)}.")
    try:
        return msgspec.convert(_ARCHITECTURES[architecture] | values, _Config)
    except msgspec.ValidationError as error:
        raise ModelError(f"{path}{' with hf_overrides' if overrides else ''} is not valid: {error}.") from None


def _separate_quantization(folder: Path) -> dict[str, Any]:
    """Early releases of auto-gptq and AutoAWQ kept their settings out of config.json."""
    if awq := read_json(folder / "quant_config.json"):
        return {"quant_method": "awq", "bits": awq.get("w_bit", 4), "group_size": awq.get("q_group_size", 128)} | awq
    return read_json(folder / "quantize_config.json")


def _rope(config: _Config) -> dict[str, Any]:
    """transformers 5 writes rope_parameters; earlier ones wrote rope_theta and rope_scaling, at first with `type`."""
    rope: dict[str, Any] = {"rope_theta": config.rope_theta, "rope_type": "default"}
    for given in (config.rope_parameters or {}, config.rope_scaling or {}):
        rope |= {"rope_type": given.get("type", rope["rope_type"])} | given
    return {key: value for key, value in rope.items() if value is not None}


def _windows(config: _Config, path: Path) -> tuple[int, ...]:
    layers = range(config.num_hidden_layers)
    if not config.model_type.startswith("qwen"):
        sliding = [config.model_type == "mistral" for _ in layers]
    elif config.layer_types is None:
        sliding = [config.use_sliding_window and layer >= (config.max_window_layers or 0) for layer in layers]
    elif len(config.layer_types) >= len(layers):
        sliding = [config.use_sliding_window and config.layer_types[layer] == "sliding_attention" for layer in layers]
    else:
        raise ModelError(f"{path} has fewer layer_types than num_hidden_layers. Download the model again.")
    return tuple((config.sliding_window or 0) * slides for slides in sliding)
