"""A model from its folder, with every weight accounted for."""

from __future__ import annotations

import inspect
import json
import re
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
import transformers
from torch.nn.modules.module import register_module_parameter_registration_hook
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming, rename_source_key

from nbinfer.config.engine import EngineConfig
from nbinfer.errors import ModelError
from nbinfer.model import adapter
from nbinfer.model.adapter_tensors import read_adapter
from nbinfer.model.source.config import language_config, read_config
from nbinfer.model.source.files import TensorInfo, file_tensors
from nbinfer_engine.backends.interface import Setup
from nbinfer_engine.backends.transformers.weights import OwnWeights
from nbinfer_engine.diagnostics.failures import fatal_kind
from nbinfer_engine.loading.linears import Wrap
from nbinfer_kernels.interface import KernelSet
from nbinfer_kernels.weights import FloatWeight

_SPELLINGS = (
    "rope_theta",
    "rope_scaling",
    "partial_rotary_factor",
    "attn_implementation",
    "eos_token_id",
)  # of no class
_QUANTIZATION_KEYS = ("quantization_config", "compression_config")
_ONLY_FOR_TRAINING = ("output_attentions", "output_hidden_states", "output_router_logits")
_AFTER_STEM = re.compile(r"\.(?:\d+\.|lora_|base_layer\.|token_adapter\.|weight$|bias$)")


def load_with_own_weights(
    setup: Setup, headers: dict[str, TensorInfo], kernels: KernelSet, dtype: torch.dtype, wrap: Wrap
) -> tuple[Any, FloatWeight | None]:
    """Also gives the head, if that is in float. transformers loads only what is no matrix of the language model."""
    with _loading(setup.folder):
        settings = _settings(setup, without=_QUANTIZATION_KEYS)
        with torch.device("meta"):
            trusts = setup.config.trust_remote_code
            skeleton = _auto_class(settings).from_config(settings, dtype=kernels.dtype, trust_remote_code=trusts)
        weights = OwnWeights(setup, skeleton, headers, kernels, dtype)
        model, report = type(skeleton).from_pretrained(
            None, config=skeleton.config, state_dict=weights.state_dict(), dtype=kernels.dtype, **_options()
        )
        weights.find_modules(model)
        _complete(setup, model, settings, report)
        # A row's adapter would come on top of the model's own, instead of replacing it.
        weights.install(model, (lambda linear, _: linear) if (setup.folder / adapter.CONFIG).exists() else wrap)
    return model, weights.head


def load_pretrained(setup: Setup, dtype: torch.dtype, total: int) -> Any:
    """All of it by transformers and its libraries. `total` is its size in bytes."""
    folder, loaded, done = setup.folder, dict[tuple[int, str], int](), 0

    def count(module: torch.nn.Module, name: str, parameter: torch.Tensor) -> None:
        nonlocal done
        size = 0 if parameter.is_meta else parameter.nbytes
        done += size - loaded.get((id(module), name), 0)
        loaded[id(module), name] = size
        setup.note_read(done, total)

    options = _options() | {"trust_remote_code": setup.config.trust_remote_code}
    if setup.device.type == "cuda" and find_spec("accelerate"):  # else the weights pass through main memory
        options["device_map"] = str(setup.device)
    with _loading(folder):
        settings = _settings(setup)
        base = _without_adapter(folder, Path(setup.load.scratch)) if (folder / adapter.CONFIG).exists() else folder
        with register_module_parameter_registration_hook(count):
            model, report = _auto_class(settings).from_pretrained(base, config=settings, dtype=dtype, **options)
        _complete(setup, model, settings, report)
    return model if "device_map" in options else model.to(setup.device)


def _options() -> dict[str, Any]:
    return {
        "local_files_only": True,
        "use_kernels": False,  # on a GPU it would download native code from the hub, and run it
        # The folder's own would choose a cache, beams or a length, which are the engine's to choose.
        "generation_config": transformers.GenerationConfig(),
        "weights_only": True,
        "output_loading_info": True,
        "ignore_mismatched_sizes": True,  # they are refused later, by name
    }


@contextmanager
def _loading(folder: Path) -> Iterator[None]:
    transformers.logging.disable_progress_bar()
    try:
        yield
    except Exception as error:  # a model's own code can raise anything
        if fatal_kind(error) or isinstance(error, ModelError):
            raise
        raise cannot(f"load {folder}", error) from None


def _complete(setup: Setup, model: Any, settings: Any, report: dict[str, Any]) -> None:
    if (setup.folder / adapter.CONFIG).exists():
        more = _apply_adapter(model, setup.folder)
        report = {kind: [*report[kind], *getattr(more, kind, ())] for kind in report}
    _check(report, setup.folder, setup.notify)
    _check_overrides(setup.folder, setup.config, settings, setup.notify)
    model.generation_config = transformers.GenerationConfig()
    model.eval()


def _apply_adapter(model: Any, folder: Path) -> Any:
    """In place, by PEFT, since transformers loses DoRA's magnitudes. Gives the keys that did not match."""
    import peft

    settings = peft.PeftConfig.from_pretrained(str(folder))
    if settings.is_prompt_learning:
        raise ModelError(f"{folder} holds a learnt prompt, which nbinfer cannot apply. Train a LoRA adapter instead.")
    with suppress(ModelError):  # it is no LoRA
        if tokens := read_adapter(folder).vocab_size:
            model.resize_token_embeddings(tokens, mean_resizing=False)
    names = _present_names(model, folder)
    return peft.PeftModel(model, settings).load_adapter(str(folder), "default", torch_device="cpu", key_mapping=names)


def _present_names(model: Any, folder: Path) -> dict[str, str]:
    """Patterns for the adapter's modules that transformers has moved since it was trained, which PEFT would miss."""
    renamings = [each for each in get_model_conversion_mapping(model) if isinstance(each, WeightRenaming)]
    modules, keys = dict(model.named_modules(remove_duplicate=False)), file_tensors(adapter.weights_file(folder))
    stems = {_AFTER_STEM.split(key.removeprefix("base_model.model."))[0] for key in keys} - modules.keys()
    moved = {stem: rename_source_key(f"{stem}.", renamings, [])[0] for stem in sorted(stems)}
    return {rf"^{re.escape(stem)}\.": name for stem, name in moved.items() if name[:-1] in modules}


def cannot(action: str, error: Exception) -> ModelError:
    reason = " ".join(str(error).split())[:600]
    return ModelError(f"transformers {transformers.__version__} cannot {action}. {type(error).__name__}: {reason}")


def _settings(setup: Setup, without: tuple[str, ...] = ()) -> Any:
    """From a copy of config.json with the overrides in it, since transformers takes only flat ones, and no BOM."""
    folder, config, scratch = setup.folder, setup.config, Path(setup.load.scratch)
    values = _omitting(read_config(folder, config.hf_overrides), (*without, *_ONLY_FOR_TRAINING))
    options: dict[str, Any] = {"trust_remote_code": config.trust_remote_code, "local_files_only": True}
    kind = transformers.AutoConfig
    if config.trust_remote_code and values.get("auto_map"):
        kind = type(kind.from_pretrained(folder, **options))
    scratch.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=scratch) as copy:
        (Path(copy) / "config.json").write_text(json.dumps(values))
        settings = kind.from_pretrained(copy, **options)
    settings.name_or_path = str(folder)
    return settings


def _omitting(values: dict[str, Any], keys: tuple[str, ...]) -> dict[str, Any]:
    kept = {key: value for key, value in values.items() if key not in keys}
    return {key: _omitting(value, keys) if isinstance(value, dict) else value for key, value in kept.items()}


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
