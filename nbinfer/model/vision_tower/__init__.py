"""Each family's vision tower as the tensors that it needs, checked long before the first image loads them."""

from __future__ import annotations

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from nbinfer.errors import ModelError
from nbinfer.model.projection import Projection
from nbinfer.model.source.files import TensorInfo
from nbinfer.model.stored import StoredTensors
from nbinfer.model.vision_tower import gemma, internvl, minicpmv, mistral3, qwen
from nbinfer.model.vision_tower.shapes import TowerSpec

_FAMILIES: dict[str, Callable[[dict[str, Any], int], TowerSpec | None]] = {
    "gemma3": gemma.describe_gemma3,
    "gemma4": gemma.describe_gemma4,
    "internvl_chat": internvl.describe,
    "minicpmv": minicpmv.describe,
    "mistral3": mistral3.describe,
    **dict.fromkeys(("qwen2_vl", "qwen2_5_vl"), qwen.describe_qwen2),
    **dict.fromkeys(("qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"), qwen.describe_qwen3),
}
_OPTIONAL_LEVELS = re.compile(r"^model\.|(?<=vision_tower\.)vision_model\.")  # they differ between releases
_MARKER_IDS = ("vision_start_token_id", "image_token_id", "image_token_index", "vision_end_token_id")
_WORDED_MARKERS = {"internvl_chat": internvl.MARKER, "minicpmv": minicpmv.MARKER}


class StoredTower(NamedTuple):
    spec: TowerSpec
    stored: StoredTensors
    names: dict[str, str]  # the stored name of each of its float tensors
    packed: dict[str, Projection]  # its quantized matrices, which run in float too
    unused: list[str]


def tower_tensors(
    folder: Path, config: dict[str, Any], headers: dict[str, TensorInfo], language_width: int
) -> StoredTower | None:
    """None if only the language model can run, as when the checkpoint has no tower. Raises ModelError."""
    describe = _FAMILIES.get(str(config.get("model_type")))
    try:
        spec = describe(config, language_width) if describe else None
    except (AttributeError, TypeError, ValueError, ZeroDivisionError) as error:
        raise ModelError(f"The settings for images in {folder / 'config.json'} are not valid: {error}.") from None
    if spec is None:
        return None
    roots = tuple({name.partition(".")[0] + "." for name in spec.shapes})
    found = {short: name for name in headers if (short := _OPTIONAL_LEVELS.sub("", name)).startswith(roots)}
    if not found:
        return None
    matrices, packed = StoredTensors.of(folder, config, headers), {}
    modules = {short.rpartition(".")[0]: name.rpartition(".")[0] for short, name in found.items()}
    for name, shape in spec.shapes.items():
        if len(shape) == 2 and (module := modules.get(name.removesuffix(".weight"))) and not matrices.is_float(module):
            packed[name] = Projection.whole(module, *shape)
            matrices.match(packed[name])
        elif name not in found:
            raise ModelError(f"The checkpoint in {folder} lacks the tensor {name}. Download the model again.")
        elif (info := headers[found[name]]).shape != shape:
            raise ModelError(
                f"{found[name]} in {info.file} has shape {list(info.shape)}, but config.json implies {list(shape)}. "
                "Check vision_config, or download the model again."
            )
    names = {name: found[name] for name in spec.shapes if name not in packed}
    used = {*names.values(), *matrices.used()}
    unused = (name for short, name in found.items() if name not in used and not short.startswith(spec.spare))
    return StoredTower(spec, matrices, names, packed, sorted(name for name in unused if not matrices.is_spare(name)))


def image_marker(config: dict[str, Any], token_name: Callable[[int], str | None]) -> str:
    """What stands for an image in a prompt's text, where the chat template writes nothing for it."""
    kind = str(config.get("model_type"))
    if kind in _WORDED_MARKERS:
        return _WORDED_MARKERS[kind] + "\n"
    ids = gemma.image_token_ids(config)[:1] if kind == "gemma3" else [config.get(name) for name in _MARKER_IDS]
    known = [number for number in dict.fromkeys(ids) if isinstance(number, int) and number >= 0]
    return "".join(token_name(number) or "" for number in known)
