"""What a PEFT LoRA adapter holds, from its config and tensor headers."""

from __future__ import annotations

import hashlib
import json
import math
import re
import shutil
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from safetensors import SafetensorError, safe_open

from nbinfer.errors import ModelError
from nbinfer.model.source.chat_format import read_chat_format
from nbinfer.model.source.files import read_json
from nbinfer.protocol.messages import Adapter

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
# What a trainer may save beside them.
TEMPLATE_FILES = (
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/*.jinja",
    "tokenizer_config.json",
    "special_tokens_map.json",
)
TOKENIZER_FILES = (*TEMPLATE_FILES, "added_tokens.json", "tokenizer.json", "*.model", "vocab.*", "merges.txt")

_ROOM_FOR_COPY = 20  # times its size
_TENSOR = re.compile(r"(.+)\.lora_([AB])\.weight")
_TOWER = re.compile(r"vision|visual|vpm|audio|encoder")
_MERGE = "Merge it into the float model with PEFT's merge_and_unload(), and load that."
# Options that change the arithmetic, whether or not they bring tensors of their own.
_VARIANTS = (
    "use_dora",
    "use_qalora",
    "use_bdlora",
    "alora_invocation_tokens",
    "arrow_config",
    "kasa_config",
    "layer_replication",
    "target_parameters",
)
_ALTERS_THE_BASE = ("pissa", "olora", "corda", "astra", "loftq", "lora_ga")


class Pair(NamedTuple):
    """`y += scale * x @ A.T @ B.T`"""

    a: str  # the tensors' names
    b: str
    outputs: int
    inputs: int
    scale: float


def module_key(name: str) -> str:
    """PEFT's and the checkpoint's names for a module differ in what comes before the layers.

    A tower may have layers with the same names as the language model's, so its modules keep their whole names.
    """
    start = max(0, name.find("layers."))
    return name if _TOWER.search(name[:start]) else name[start:]


def read_pairs(folder: Path) -> dict[str, Pair]:
    """By `module_key`. Anything that would not be applied is an error."""
    config, shapes = _read_config(folder), _read_shapes(folder / WEIGHTS)
    pairs = {}
    for name in shapes:
        if not (match := _TENSOR.fullmatch(name)):
            raise ModelError(f"{folder / WEIGHTS} holds {name}, which is no LoRA matrix of a linear layer. {_MERGE}")
        a, b = (f"{match[1]}.lora_{side}.weight" for side in "AB")
        match shapes.get(a), shapes.get(b):
            case [rank, inputs], [outputs, other] if rank == other > 0:
                scale = _scale(folder, config, match[1].removeprefix("base_model.model."), rank)
                pairs[module_key(match[1])] = Pair(a, b, outputs, inputs, scale)
            case found:
                raise ModelError(f"{folder / WEIGHTS}: {a} and {b} have the shapes {found}. Save the adapter again.")
    if not pairs:
        raise ModelError(f"{folder / WEIGHTS} holds no tensor. Save the adapter again.")
    return pairs


def require_fit(folder: Path, pairs: Mapping[str, Pair], modules: Mapping[str, tuple[int, int]]) -> None:
    """`modules` has the outputs and inputs of each that can be adapted, by `module_key`."""
    for key, pair in pairs.items():
        if key not in modules:
            raise ModelError(
                f"The adapter in {folder} adapts {key}, but adapters apply only to this model's attention and dense "
                f"MLP layers. If it was trained for this model: {_MERGE}"
            )
        if modules[key] != (pair.outputs, pair.inputs):
            raise ModelError(
                f"The adapter in {folder} is for a {key} of shape {[pair.outputs, pair.inputs]}, but this model's is "
                f"{list(modules[key])}. Load the model that it was trained for."
            )


def identify(folder: Path) -> Adapter:
    return Adapter(str(folder), digest(folder), template_digest(folder))


def unchanged_files(adapter: Adapter, copies: Path | None) -> Path:
    """A folder with the adapter as it was loaded. It is copied into `copies`, since training may overwrite it."""
    folder = Path(adapter.folder)
    if copies:
        copy = copies / (adapter.digest + adapter.template)
        with suppress(OSError):
            if not copy.exists():
                _copy(adapter, copy)
        if copy.exists():
            return copy
    _require_same(adapter, folder)
    return folder


def digest(folder: Path) -> str:
    """Stored keys and replays depend on it."""
    hashed = hashlib.sha256()
    for path in (folder / CONFIG, folder / WEIGHTS):
        try:
            with path.open("rb") as stream:
                hashlib.file_digest(stream, lambda: hashed)
        except OSError as error:
            raise ModelError(f"{path} cannot be read: {error.strerror}. Save the adapter again.") from None
    return hashed.hexdigest()


def template_digest(folder: Path) -> str:
    """Of the chat templates in an adapter's or a model's folder, and the tokens that they name; "" if it has none.

    It is the same in whichever file a template is kept, since trainers save the base model's own anew.
    """
    found = read_chat_format(folder)
    return hashlib.sha256(json.dumps(found, sort_keys=True).encode()).hexdigest() if found.templates else ""


def _copy(adapter: Adapter, copy: Path) -> None:
    folder = Path(adapter.folder)
    copy.parent.mkdir(exist_ok=True)
    if shutil.disk_usage(copy.parent).free < _ROOM_FOR_COPY * (folder / WEIGHTS).stat().st_size:
        return
    with tempfile.TemporaryDirectory(dir=copy.parent) as unfinished:
        for path in (path for pattern in (CONFIG, WEIGHTS, *TOKENIZER_FILES) for path in folder.glob(pattern)):
            (target := unfinished / path.relative_to(folder)).parent.mkdir(exist_ok=True)
            shutil.copyfile(path, target)
        _require_same(adapter, Path(unfinished))
        Path(unfinished).rename(copy)


def _require_same(adapter: Adapter, folder: Path) -> None:
    if digest(folder) != adapter.digest or (adapter.template and template_digest(folder) != adapter.template):
        raise ModelError(f"The adapter in {adapter.folder} has changed since it was loaded. Load it again.")


def _read_config(folder: Path) -> dict[str, Any]:
    path = folder / CONFIG
    if not path.exists():
        raise ModelError(f"{folder} has no {CONFIG}. Give the folder that PEFT's save_pretrained() wrote.")
    config = read_json(path, required=True)
    if config.get("peft_type", "LORA") != "LORA":
        raise ModelError(f"{path} has peft_type={config['peft_type']!r}, but nbinfer applies only LoRA. {_MERGE}")
    for name in _VARIANTS:
        if config.get(name):
            raise ModelError(f"{path} sets {name}, but nbinfer applies only plain LoRA. {_MERGE}")
    if str(config.get("init_lora_weights")).lower().startswith(_ALTERS_THE_BASE):
        raise ModelError(
            f"{path} has init_lora_weights={config['init_lora_weights']!r}, which alters the base model's weights too. "
            f"{_MERGE} If this model has the altered weights already, set that field to true."
        )
    return config


def _read_shapes(path: Path) -> dict[str, list[int]]:
    try:
        with safe_open(path, framework="numpy") as opened:
            return {name: opened.get_slice(name).get_shape() for name in opened.keys()}  # noqa: SIM118 (it is no dict)
    except (OSError, SafetensorError) as error:
        raise ModelError(
            f"{path} cannot be read ({error}). Save the adapter as safetensors, or run `git lfs pull` in its folder."
        ) from None


def _scale(folder: Path, config: dict[str, Any], module: str, rank: int) -> float:
    try:
        patterns = (config.get("alpha_pattern") or {}).items()
        alphas = (alpha for pattern, alpha in patterns if re.fullmatch(rf"(.*\.)?({pattern})", module))
        return float(next(alphas, config.get("lora_alpha", 8))) / (
            math.sqrt(rank) if config.get("use_rslora") else rank
        )
    except (AttributeError, TypeError, ValueError, re.error) as error:
        raise ModelError(f"{folder / CONFIG} has an invalid lora_alpha or alpha_pattern: {error}.") from None
