"""What a PEFT LoRA adapter does to each module, from its config and tensor headers."""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from nbinfer.errors import ModelError
from nbinfer.model.adapter import CONFIG, weights_file
from nbinfer.model.source.files import TensorLocation, file_tensors, read_json

EMBEDDINGS, HEADS = ("embed_tokens", "tok_embeddings"), ("lm_head", "output")  # as `module_key` gives them
MERGE = "Merge it into the float model with PEFT's merge_and_unload(), and load that."

_TENSOR = re.compile(
    r"(?P<module>.+?)(?:\.token_adapter)?\.(?:"
    r"lora_(?P<low_rank>[AB]\.weight|B\.bias|embedding_[AB]|magnitude_vector)(?:\.weight)?"
    r"|(?P<rows>trainable_tokens_delta)"
    r"|(?:(?P<copy>base_layer|original_module|modules_to_save)(?:\.default)?\.)?(?P<whole>weight|bias))"
)
_TOWER = re.compile(r"vision|visual|vpm|audio|encoder|projector|resampler")
# Options that change the arithmetic, whether or not they bring tensors of their own.
_VARIANTS = (
    "use_qalora",
    "use_bdlora",
    "alora_invocation_tokens",
    "arrow_config",
    "kasa_config",
    "layer_replication",
    "target_parameters",
)
_ALTERS_THE_BASE = ("pissa", "olora", "corda", "astra", "loftq", "lora_ga")


class LowRank(NamedTuple):
    """The weight gains `scale * B @ A`. With a `magnitude`, as in DoRA, each row is then given that length."""

    a: TensorLocation
    b: TensorLocation
    scale: float
    bias: TensorLocation | None = None  # also times `scale`
    magnitude: TensorLocation | None = None

    @property
    def shape(self) -> tuple[int, int]:
        return self.b.info.shape[0], self.a.info.shape[1]


class Edit(NamedTuple):
    """A change to a module that cannot be added to its result. The parts apply in this order."""

    tensors: dict[str, TensorLocation]  # in place of its weight or its bias
    is_copy: bool = False  # they were trained apart from any weight that the module is tied to
    low_rank: LowRank | None = None
    rows: tuple[list[int], TensorLocation] | None = None  # those of some tokens, and their new values


class AdapterTensors(NamedTuple):
    """Both are by `module_key`."""

    terms: dict[str, LowRank]
    edits: dict[str, Edit]

    @property
    def is_plain(self) -> bool:
        return not self.edits and not any(term.magnitude for term in self.terms.values())

    @property
    def vocab_size(self) -> int | None:
        """If it brings an embedding or a head, which may have rows for added tokens."""
        weights = (edit.tensors.get("weight") for key, edit in self.edits.items() if key in (*EMBEDDINGS, *HEADS))
        return next((weight.info.shape[0] for weight in weights if weight and weight.info.shape), None)


def module_key(name: str) -> str:
    """PEFT's and the checkpoint's names for a module differ in what comes before the layers.

    A tower may have layers with the same names as the language model's, so its modules keep their whole names.
    """
    start = name.find("layers.") if "layers." in name else 0 if re.search(r"\.\d+\.", name) else name.rfind(".") + 1
    return name if _TOWER.search(name[:start]) else name[start:]


def read_adapter(folder: Path) -> AdapterTensors:
    """Anything that would not be applied is an error."""
    config, file = _read_config(folder), weights_file(folder)
    modules: dict[str, dict[str, TensorLocation]] = defaultdict(dict)
    for name, info in file_tensors(file).items():
        if not (match := _TENSOR.fullmatch(name)):
            raise ModelError(f"{file} holds {name}, which nbinfer cannot apply. {MERGE}")
        if match["copy"] != "original_module":  # that one is what the trained copy began as
            modules[match["module"]][match["low_rank"] or match["rows"] or match["whole"]] = TensorLocation(info, name)
    if not modules:
        raise ModelError(f"{file} holds no tensor. Save the adapter again.")
    found = AdapterTensors({}, {})
    for module, tensors in modules.items():
        key, name = module_key(module), module.removeprefix("base_model.model.")
        if key in found.terms or key in found.edits:
            raise ModelError(f"{file} adapts two modules called {key}, which nbinfer cannot tell apart. {MERGE}")
        low_rank, whole = _low_rank(folder, config, name, tensors), tensors.keys() & {"weight", "bias"}
        if low_rank and key not in (*EMBEDDINGS, *HEADS):
            found.terms[key], low_rank = low_rank, None
        rows = _token_rows(folder, config, name, tensors)
        if whole or low_rank or rows:
            is_copy = name.endswith(tuple(config.get("modules_to_save") or ()))
            found.edits[key] = Edit({ending: tensors[ending] for ending in whole}, is_copy, low_rank, rows)
    return found


def require_fit(folder: Path, terms: Mapping[str, LowRank], modules: Mapping[str, tuple[int, int]]) -> None:
    """`modules` has the outputs and inputs of each that can be adapted, by `module_key`."""
    for key, term in terms.items():
        if key not in modules:
            raise ModelError(
                f"The adapter in {folder} adapts {key}, but adapters apply only to this model's attention, dense MLP "
                f"layers, embedding and head. If it was trained for this model: {MERGE}"
            )
        if modules[key] != term.shape:
            raise ModelError(
                f"The adapter in {folder} is for a {key} of shape {list(term.shape)}, but this model's is "
                f"{list(modules[key])}. Load the model that it was trained for."
            )


def require_switchable(folder: Path, adapter: AdapterTensors, vocab_size: int | None = None) -> None:
    """That rows with and without it can run side by side, in a model of that vocabulary."""
    changes = [f"replaces {key}" for key in adapter.edits if key not in (*EMBEDDINGS, *HEADS)]
    if vocab_size and adapter.vocab_size not in (None, vocab_size):
        changes.append(f"has a vocabulary of {adapter.vocab_size} tokens in place of {vocab_size}")
    for change in changes:
        raise ModelError(
            f"The adapter in {folder} {change}, so it cannot run beside its base model. Load it as a model of its "
            f"own, with pipeline({str(folder)!r})."
        )


def _read_config(folder: Path) -> dict[str, Any]:
    path = folder / CONFIG
    if not path.exists():
        raise ModelError(f"{folder} has no {CONFIG}. Give the folder that PEFT's save_pretrained() wrote.")
    config = read_json(path, required=True)
    if config.get("peft_type", "LORA") != "LORA":
        raise ModelError(f"{path} has peft_type={config['peft_type']!r}, but nbinfer applies only LoRA. {MERGE}")
    for name in filter(config.get, _VARIANTS):
        raise ModelError(f"{path} sets {name}, but nbinfer applies only LoRA and DoRA. {MERGE}")
    if str(config.get("init_lora_weights")).lower().startswith(_ALTERS_THE_BASE):
        raise ModelError(
            f"{path} has init_lora_weights={config['init_lora_weights']!r}, which alters the base model's weights too. "
            f"{MERGE} If this model has the altered weights already, set that field to true."
        )
    return config


def _low_rank(folder: Path, config: dict[str, Any], module: str, tensors: dict[str, TensorLocation]) -> LowRank | None:
    if not tensors.keys() - {"weight", "bias", "trainable_tokens_delta"}:
        return None
    a, b, magnitude = tensors.get("A.weight"), tensors.get("B.weight"), tensors.get("magnitude_vector")
    if "embedding_A" in tensors:  # an embedding's rows are its inputs
        if magnitude:
            raise ModelError(f"The adapter in {folder} has DoRA on its embedding, which nbinfer lacks. {MERGE}")
        a, b = (_transposed(tensors.get(f"embedding_{side}")) for side in "BA")
    shapes = [each and each.info.shape for each in (a, b)]
    if not (a and b and len(a.info.shape) == len(b.info.shape) == 2 and a.info.shape[0] == b.info.shape[1] > 0):
        raise ModelError(
            f"{weights_file(folder)}: A and B of {module} have the shapes {shapes}. Save the adapter again."
        )
    if bool(config.get("use_dora")) != bool(magnitude) or (magnitude and magnitude.info.shape != b.info.shape[:1]):
        raise ModelError(f"The magnitudes of {module} in {folder} do not fit its use_dora. Save the adapter again.")
    return LowRank(a, b, _scale(folder, config, module, a.info.shape[0]), tensors.get("B.bias"), magnitude)


def _transposed(tensor: TensorLocation | None) -> TensorLocation | None:
    return tensor and tensor._replace(info=tensor.info._replace(shape=tensor.info.shape[::-1]), transposed=True)


def _token_rows(
    folder: Path, config: dict[str, Any], module: str, tensors: dict[str, TensorLocation]
) -> tuple[list[int], TensorLocation] | None:
    if not (values := tensors.get("trainable_tokens_delta")):
        return None
    tokens = config.get("trainable_token_indices")
    if isinstance(tokens, dict):  # a tied head is not listed, and has the embedding's
        tokens = next((own for name, own in tokens.items() if module.endswith(name)), next(iter(tokens.values()), None))
    if not isinstance(tokens, list) or values.info.shape[:1] != (len(tokens),):
        raise ModelError(f"trainable_token_indices in {folder / CONFIG} does not fit {values.key}. Save it again.")
    return tokens, values


def _scale(folder: Path, config: dict[str, Any], module: str, rank: int) -> float:
    try:
        patterns = (config.get("alpha_pattern") or {}).items()
        alphas = (alpha for pattern, alpha in patterns if re.fullmatch(rf"(.*\.)?({pattern})", module))
        return float(next(alphas, config.get("lora_alpha", 8))) / (
            math.sqrt(rank) if config.get("use_rslora") else rank
        )
    except (AttributeError, TypeError, ValueError, re.error) as error:
        raise ModelError(f"{folder / CONFIG} has an invalid lora_alpha or alpha_pattern: {error}.") from None
