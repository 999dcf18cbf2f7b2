"""A model from its folder, with every weight accounted for."""

from __future__ import annotations

import inspect
import json
import tempfile
from collections.abc import Callable
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
import transformers
from torch.nn.modules.module import register_module_parameter_registration_hook

from nbinfer.config.engine import EngineConfig
from nbinfer.errors import ModelError
from nbinfer.model import adapter
from nbinfer.model.source.config import language_config, read_config
from nbinfer_engine.diagnostics.failures import fatal_kind

_SPELLINGS = (
    "rope_theta",
    "rope_scaling",
    "partial_rotary_factor",
    "attn_implementation",
    "eos_token_id",
)  # of no class


def load_pretrained(
    folder: Path,
    config: EngineConfig,
    device: torch.device,
    dtype: torch.dtype,
    scratch: Path,
    on_read: Callable[[int], None],
    notify: Callable[[str], None],
) -> Any:
    transformers.logging.disable_progress_bar()
    loaded: dict[tuple[int, str], int] = {}
    done = 0

    def count(module: torch.nn.Module, name: str, parameter: torch.Tensor) -> None:
        nonlocal done
        size = 0 if parameter.is_meta else parameter.nbytes
        done += size - loaded.get((id(module), name), 0)
        loaded[id(module), name] = size
        on_read(done)

    options: dict[str, Any] = {"trust_remote_code": config.trust_remote_code, "local_files_only": True}
    adapted = (folder / adapter.CONFIG).exists()
    try:
        settings = _settings(folder, config, scratch, options)
        if device.type == "cuda" and find_spec("accelerate"):  # else the weights pass through main memory
            options["device_map"] = str(device)
        with register_module_parameter_registration_hook(count):
            model, report = _auto_class(settings).from_pretrained(
                _without_adapter(folder, scratch) if adapted else folder,
                config=settings,
                use_kernels=False,  # on a GPU it would download native code from the hub, and run it
                # The folder's own would choose a cache, beams or a length, which are the engine's to choose.
                generation_config=transformers.GenerationConfig(),
                dtype=dtype,
                weights_only=True,
                output_loading_info=True,
                ignore_mismatched_sizes=True,  # they are refused below, by name
                **options,
            )
        if adapted:
            more = model.load_adapter(str(folder), ignore_mismatched_sizes=True).to_dict()
            report = {kind: [*report[kind], *more[kind]] for kind in report}
    except Exception as error:  # a model's own code can raise anything
        if fatal_kind(error):
            raise
        raise cannot(f"load {folder}", error) from None
    _check(report, folder, notify)
    _check_overrides(folder, config, settings, notify)
    model.generation_config = transformers.GenerationConfig()
    return (model if "device_map" in options else model.to(device)).eval()


def cannot(action: str, error: Exception) -> ModelError:
    reason = " ".join(str(error).split())[:600]
    return ModelError(f"transformers {transformers.__version__} cannot {action}. {type(error).__name__}: {reason}")


def _settings(folder: Path, config: EngineConfig, scratch: Path, options: dict[str, Any]) -> Any:
    """From a copy of config.json with the overrides in it, since transformers takes only flat ones, and no BOM."""
    values = read_config(folder, config.hf_overrides)
    kind = transformers.AutoConfig
    if config.trust_remote_code and values.get("auto_map"):
        kind = type(kind.from_pretrained(folder, **options))
    scratch.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=scratch) as copy:
        (Path(copy) / "config.json").write_text(json.dumps(values))
        settings = kind.from_pretrained(copy, **options)
    settings.name_or_path = str(folder)
    return settings


def _without_adapter(folder: Path, scratch: Path) -> Path:
    """Links to its other files. Given a folder with an adapter, transformers reports only what the adapter lacks."""
    (links := scratch / "base" / folder.name).mkdir(parents=True, exist_ok=True)
    for path in folder.iterdir():
        if not path.name.startswith("adapter_"):
            with suppress(FileExistsError):
                (links / path.name).symlink_to(path)
    return links


def _check_overrides(folder: Path, config: EngineConfig, settings: Any, notify: Callable[[str], None]) -> None:
    """transformers takes any key, and reads only those that it knows."""
    known = {*language_config(read_config(folder)), *_SPELLINGS}
    for kind in {type(settings), type(settings.get_text_config())}:
        known |= {*dir(kind), *kind.attribute_map, *inspect.signature(kind).parameters}
    if unknown := [key for key in config.hf_overrides or () if key not in known]:
        notify(f"These hf_overrides are neither in config.json nor in {type(settings).__name__}: {', '.join(unknown)}.")


def _auto_class(settings: Any) -> Any:
    own = getattr(settings, "auto_map", None) or {}
    sees = type(settings) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING or "AutoModelForImageTextToText" in own
    return transformers.AutoModelForImageTextToText if sees else transformers.AutoModelForCausalLM


def _check(report: dict[str, Any], folder: Path, notify: Callable[[str], None]) -> None:
    if missing := sorted(report["missing_keys"]):
        raise ModelError(
            f"The checkpoint in {folder} lacks {_some(missing)}, which would be left random. Download the model "
            "again, and check that it is a language model with its head."
        )
    for name, found, expected in sorted(report["mismatched_keys"]):
        raise ModelError(
            f"{name} in {folder} has shape {list(found)}, but config.json implies {list(expected)}. Check the config, "
            "or download the model again."
        )
    if unused := sorted(report["unexpected_keys"]):
        notify(f"The model has no use for {_some(unused)} in its checkpoint. If that is a surprise, check config.json.")


def _some(names: list[str]) -> str:
    return f"the tensor {names[0]}" + (f" and {len(names) - 1} more" if len(names) > 1 else "")
