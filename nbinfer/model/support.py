"""Whether a model can run with given settings, and on which backend. Every load begins with this."""

from __future__ import annotations

import math
import re
from contextlib import suppress
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from nbinfer.config.engine import EngineConfig
from nbinfer.errors import ConfigError, ModelError
from nbinfer.model import formats
from nbinfer.model.budget import require_room
from nbinfer.model.config import NotNative, language_config, quantization_method, read_config
from nbinfer.model.files import TensorInfo, tensor_headers
from nbinfer.model.formats import FLOATS
from nbinfer.model.hardware import Device, Notify, choose_devices, choose_dtype, visible_cards, wants_cpu
from nbinfer.model.plan import heads_of
from nbinfer.model.plugins import find_module
from nbinfer.model.spec import ModelSpec, read_spec
from nbinfer.model.stored import StoredModel, UnknownMethod
from nbinfer.vl.tower import tower_tensors

_NATIVE_ONLY = ("quant_policy", "quantization", "tp", "kernels", "adapters", "speculative_tokens")
_LENGTH_KEYS = ("max_position_embeddings", "n_positions", "max_seq_len", "seq_length", "max_sequence_length", "n_ctx")
_UNSTATED_LENGTH = 2048
_CHAT_METHOD_ONLY = {
    "internvl_chat|internvlchat": "InternVL",
    r"minicpm[vo]\b": "MiniCPM-V",
    "internlmxcomposer": "InternLM-XComposer",
}


@dataclass(frozen=True)
class Support:
    backend: str  # "native" or "transformers"
    architecture: str
    format: str
    dtype: str  # that it was trained in
    vocab_size: int
    trained_length: int
    sees_images: bool
    headers: dict[str, TensorInfo]
    stored: StoredModel | None = None  # on the native backend
    notices: list[str] = field(default_factory=list)

    @property
    def spec(self) -> ModelSpec | None:
        return self.stored.spec if self.stored else None

    def choose_dtype(self, config: EngineConfig, device: Device, notify: Notify) -> str:
        if not self.stored and not device.capability and config.dtype == "auto":
            return "float32"  # torch's own 16-bit arithmetic is slow on most CPUs
        return choose_dtype(config, self.dtype, device.model, device.capability, notify)

    def weight_bytes(self, config: EngineConfig, device: Device, float_bytes: int, rank: int) -> int:
        computed = float_bytes if device.capability else 4
        if self.stored:
            return self.stored.weight_bytes(float_bytes, config.quantization, rank, config.tp, computed)
        sizes = ((info.shape, float_bytes if info.dtype in FLOATS else info.itemsize) for info in self.headers.values())
        return sum(math.prod(shape) * size for shape, size in sizes)


def examine(folder: Path, config: EngineConfig) -> Support:
    """Raises ModelError or ConfigError. Memory that is merely in use is left to the engine, which can ask for it."""
    support = choose_backend(folder, config)
    cards = None if wants_cpu(config) else visible_cards()
    if cards is not None or wants_cpu(config) or config.tp * config.dp > 1:  # else only torch can tell
        needs: dict[str, int] = {}
        for place, device in enumerate(choose_devices(config, cards or [])):
            size = support.weight_bytes(config, device, 4 if config.dtype == "float32" else 2, place % config.tp)
            needs[device.name] = needs.get(device.name, 0) + size
            if needs[device.name] > device.total_bytes:
                require_room(needs[device.name], device.free_bytes, device.name, config, support.spec)
    return support


def choose_backend(folder: Path, config: EngineConfig, headers: dict[str, TensorInfo] | None = None) -> Support:
    """All that depends only on the model and the settings."""
    values = read_config(folder, config.hf_overrides)
    _refuse_by_name(folder, values)
    method, headers = quantization_method(values), headers or tensor_headers(folder)
    if method != "hf" and config.backend != "transformers" and not find_module(formats, method):
        raise UnknownMethod(folder, method)
    _check_format(config, method)
    if config.backend == "transformers":
        return _on_transformers(folder, config, values, headers, "")
    try:
        spec = native_spec(folder, config)
    except NotNative as error:
        if config.backend == "native":
            raise ModelError(f"{error} Use backend='auto' or 'transformers'.") from None
        return _on_transformers(folder, config, values, headers, f"{error} ")
    heads_of(spec, 0, config.tp)
    stored = StoredModel(folder, spec, headers)
    if spec.sees_images:
        tower_tensors(folder, values, headers, spec.hidden_size)
    facts = spec.architecture, method, spec.dtype, spec.vocab_size, spec.trained_length, spec.sees_images
    return Support("native", *facts, headers, stored)


def native_spec(folder: Path, config: EngineConfig) -> ModelSpec:
    """Raises NotNative if only transformers can run the model as it is meant."""
    return read_spec(folder, config.hf_overrides)


def _refuse_by_name(folder: Path, values: dict[str, Any]) -> None:
    called = f"{values.get('model_type')} {values.get('architectures')}".lower()
    for pattern, family in _CHAT_METHOD_ONLY.items():
        if re.search(pattern, called):
            raise ModelError(
                f"{folder} holds {family} (model_type={values.get('model_type')!r}), whose own code takes images only "
                "through a chat() method, not through transformers' processors. Use one of InternVL's -hf releases, "
                "or Qwen2.5-VL."
            )
    if values.get("is_encoder_decoder"):
        raise ModelError(f"{folder / 'config.json'} has is_encoder_decoder, but nbinfer runs only decoder models.")


def _check_format(config: EngineConfig, found: str) -> None:
    if config.model_format not in (None, found):
        raise ConfigError(f"model_format={config.model_format!r}, but the checkpoint is {found!r}. Leave it at None.")
    if config.quantization and found != "hf":
        raise ConfigError(
            f"quantization={config.quantization!r} is for float checkpoints, and this one is already quantized "
            f"({found}). Leave it at None."
        )


def _on_transformers(
    folder: Path, config: EngineConfig, values: dict[str, Any], headers: dict[str, TensorInfo], reason: str
) -> Support:
    path, kind, language = folder / "config.json", str(values.get("model_type")), language_config(values)
    _require_code(path, config, values, reason)
    defaults = EngineConfig()
    if given := [name for name in _NATIVE_ONLY if (getattr(config, name) or None) != (getattr(defaults, name) or None)]:
        settings = ", ".join(f"{name}={getattr(config, name)!r}" for name in given)
        way_out = "use a native architecture" if reason else "use backend='native'"
        raise ConfigError(f"{reason}The transformers backend cannot honour {settings}. Leave that out, or {way_out}.")
    vocabulary = language.get("vocab_size") or language.get("padded_vocab_size")
    if not isinstance(vocabulary, int):  # a config may leave out what its class has as the default
        tables = (info.shape[0] for name, info in headers.items() if re.search(r"(embed_tokens|wte)\.weight$", name))
        vocabulary = next(tables, None)
    if not vocabulary:
        raise ModelError(f"{path} has no vocab_size. Add it, or give it in hf_overrides.")
    length = next((language[key] for key in _LENGTH_KEYS if isinstance(language.get(key), int)), 0)
    notice = (
        f"{reason}It runs on the transformers backend, which is slower, has no paged or quantized cache, reuses no "
        "prefixes, and does not promise the same tokens after a crash."
    )
    return Support(
        "transformers",
        kind,
        quantization_method(values),
        str(language.get("dtype") or language.get("torch_dtype") or "float32"),
        vocabulary,
        length if length > 0 else config.session_len or _UNSTATED_LENGTH,
        bool(values.get("vision_config")),
        headers,
        notices=[notice] if reason else [],
    )


def _require_code(path: Path, config: EngineConfig, values: dict[str, Any], reason: str) -> None:
    """transformers' table of model types is read as text, since importing it would import torch."""
    package = find_spec("transformers")
    if not package or not package.origin:
        raise ModelError(f"{reason}The transformers backend is missing: run `pip install 'nbinfer[transformers]'`.")
    kind = str(values.get("model_type"))
    with suppress(OSError):
        table = (Path(package.origin).parent / "models" / "auto" / "modeling_auto.py").read_text(encoding="utf-8")
        if f'"{kind}"' in table or (values.get("auto_map") and config.trust_remote_code):
            return
        if values.get("auto_map"):
            raise ModelError(
                f"{path} has model_type={kind!r}, which only the code in the model's own repository can run. Read "
                "that code, and if you trust it, pass trust_remote_code=True."
            )
        raise ModelError(
            f"{path} has model_type={kind!r}, which neither nbinfer nor the installed transformers knows. Check the "
            "config, or upgrade transformers."
        )
