"""The tensors of Qwen2-VL's and Qwen2.5-VL's vision towers, checked long before the first image loads them."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from nbinfer.errors import ModelError
from nbinfer.model.source.files import TensorInfo

_PREFIXES = ("model.visual.", "visual.")


def tower_tensors(
    folder: Path, config: dict[str, Any], headers: dict[str, TensorInfo], language_width: int
) -> tuple[dict[str, str], list[str]]:
    """The stored name of each of the tower's tensors, and those that it has no use for."""
    prefix = next((prefix for prefix in _PREFIXES if any(name.startswith(prefix) for name in headers)), _PREFIXES[-1])
    stored = {}
    for name, shape in _shapes(config, language_width).items():
        stored[name] = prefix + name
        if (found := headers.get(prefix + name)) is None:
            raise ModelError(
                f"The checkpoint in {folder} lacks the tensor {prefix + name}. Download the model again. If its vision "
                "tower is quantized, use a release that leaves the tower in float."
            )
        if found.shape != shape:
            raise ModelError(
                f"{prefix + name} in {found.file} has shape {list(found.shape)}, but config.json implies "
                f"{list(shape)}. Check vision_config, or download the model again."
            )
    return stored, sorted({name for name in headers if name.startswith(_PREFIXES)} - set(stored.values()))


def _shapes(config: dict[str, Any], language_width: int) -> dict[str, tuple[int, ...]]:
    """The defaults are those of transformers, which published configs rely on."""
    vision, gated = config.get("vision_config") or {}, config.get("model_type") == "qwen2_5_vl"
    width = vision.get("hidden_size", 3584) if gated else vision.get("embed_dim", 1280)
    inner = vision.get("intermediate_size", 3420) if gated else int(width * vision.get("mlp_ratio", 4))
    patch, merged = vision.get("patch_size", 14), width * vision.get("spatial_merge_size", 2) ** 2
    widening, narrowing = (("gate_proj", "up_proj"), "down_proj") if gated else (("fc1",), "fc2")
    block = {"norm1": (width,), "norm2": (width,), "attn.qkv": (3 * width, width), "attn.proj": (width, width)}
    block |= {f"mlp.{name}": (inner, width) for name in widening} | {f"mlp.{narrowing}": (width, inner)}
    modules = {f"blocks.{index}.{name}": block[name] for index in range(vision.get("depth", 32)) for name in block}
    modules |= {"merger.ln_q": (width,), "merger.mlp.0": (merged, merged), "merger.mlp.2": (language_width, merged)}
    embedding = (width, vision.get("in_channels", 3), vision.get("temporal_patch_size", 2), patch, patch)
    shapes: dict[str, tuple[int, ...]] = {"patch_embed.proj.weight": embedding}
    for name, shape in modules.items():
        shapes[f"{name}.weight"] = shape
        if len(shape) == 2 or not gated:  # RMS norms have no bias
            shapes[f"{name}.bias"] = shape[:1]
    return shapes
