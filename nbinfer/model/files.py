"""The JSON files and tensor headers in a model's folder."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any, NamedTuple

from safetensors import SafetensorError, safe_open

from nbinfer.errors import ModelError


class TensorInfo(NamedTuple):
    file: Path
    dtype: str  # as safetensors spells it: "F16", "I32", ...
    shape: tuple[int, ...]


def read_json(path: Path, *, required: bool = False) -> dict[str, Any]:
    if not required and not path.exists():
        return {}
    try:
        content = json.loads(path.read_bytes())  # from bytes, json works out the encoding and skips a BOM
    except OSError as error:
        raise ModelError(f"{path} cannot be read: {error.strerror}. Download the model again.") from None
    except ValueError as error:
        raise ModelError(f"{path} is not valid JSON: {error}. Fix it, or download the model again.") from None
    if not isinstance(content, dict):
        raise ModelError(f"{path} must hold a JSON object. Download the model again.")
    return content


def weight_files(folder: Path) -> list[Path]:
    """The files that should hold the weights; a shard that the index names may be missing."""
    indexes = sorted(folder.glob("*.safetensors.index.json"), key=lambda path: not path.name.startswith("model."))
    if (folder / "model.safetensors").exists():
        return [folder / "model.safetensors"]
    if not indexes:
        return sorted(path for path in folder.glob("*.safetensors") if not path.name.startswith("."))
    weight_map = read_json(indexes[0]).get("weight_map")
    if not isinstance(weight_map, dict):
        raise ModelError(f"{indexes[0]} has no weight_map. Download the model again.")
    return sorted({folder / str(name) for name in weight_map.values()})


def tensor_headers(folder: Path) -> dict[str, TensorInfo]:
    files = weight_files(folder)
    if not files:
        others = sorted(path.name for pattern in ("*.gguf", "*.bin", "*.pt", "*.pth") for path in folder.glob(pattern))
        found = f", only {others[0]}, a format that nbinfer does not read" if others else ""
        raise ModelError(f"{folder} has no .safetensors file{found}. Use the model's safetensors release.")
    tensors: dict[str, TensorInfo] = {}
    for file in files:
        for name, info in _read_header(file).items():
            if name in tensors:
                raise ModelError(f"Both {tensors[name].file} and {file} hold {name}. Remove the one that is not meant.")
            tensors[name] = info
    return tensors


def _read_header(file: Path) -> dict[str, TensorInfo]:
    try:
        with file.open("rb") as stream:
            if stream.read(23) == b"version https://git-lfs":
                raise ModelError(f"{file} is a Git LFS pointer, not the weights. Run `git lfs pull` in its folder.")
        with safe_open(file, framework="numpy") as opened:
            slices = {name: opened.get_slice(name) for name in opened.keys()}  # noqa: SIM118 (it is no dict)
            return {name: TensorInfo(file, part.get_dtype(), tuple(part.get_shape())) for name, part in slices.items()}
    except OSError as error:
        raise ModelError(f"{file} cannot be read: {error.strerror or error}. Download the model again.") from None
    except SafetensorError as error:
        size = file.stat().st_size
        raise ModelError(f"{file} is truncated or damaged ({size:,} bytes; {error}). Download it again.") from None
