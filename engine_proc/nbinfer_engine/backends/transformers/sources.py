"""Where in a checkpoint the matrices of a transformers model lie, under whichever names it gives them."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key
from transformers.pytorch_utils import Conv1D

from nbinfer.model.formats import FLOATS
from nbinfer.model.projection import Projection
from nbinfer.model.source.files import TensorInfo, TensorLocation
from nbinfer.model.transformers_plan import TOWER

_ROUTER = re.compile(r"(^|\.)(gate|router|shared_expert_gate|wg)(\.(classifier|layer))?$")
_STACKINGS = ([("MergeModulelist", 0)], [("MergeModulelist", 0), ("Concatenate", 1)])
_EXPERT_TENSOR = re.compile(r"(.*\.(?:gate_up|up|down)_proj)(\w*)")

Experts = list[list[Projection]]  # for each expert, the projections whose outputs lie side by side


class ExpertSources(NamedTuple):
    up: Experts
    down: Experts


class Sources:
    """Modules go by the model's names, and projections by the checkpoint's. What is not here, transformers loads."""

    def __init__(self, skeleton: Any, headers: dict[str, TensorInfo]) -> None:
        """`skeleton` is the model on the meta device."""
        self.tensors = {name: TensorLocation(info, name) for name, info in headers.items()}
        self.matrices: dict[str, Projection] = {}  # of linear layers, and of the embedding
        self.experts: dict[str, ExpertSources] = {}
        self.replaced: list[str] = []  # the parameters that these stand for, but for those that are tied to another
        self._skeleton, self._headers = skeleton, headers
        self._modules: dict[str, str] = {}  # the checkpoint's, by the parameter that is their weight
        self._stacked: dict[str, dict[int, list[str]]] = defaultdict(lambda: defaultdict(list))  # or is made of theirs
        self._fused: dict[str, dict[str, str]] = defaultdict(dict)  # its tensors that hold all experts, by their ends
        self._follow_renamings()
        self._find_matrices()
        for name, module in skeleton.named_modules():
            if hasattr(module, "has_gate") and hasattr(module, "is_transposed") and not TOWER.search(name):
                self._find_experts(name, module)

    def projections(self) -> Iterator[Projection]:
        yield from self.matrices.values()
        yield from (one for sources in self.experts.values() for side in sources for expert in side for one in expert)

    def _follow_renamings(self) -> None:
        transforms, state = get_model_conversion_mapping(self._skeleton), self._skeleton.state_dict()
        renamings = [each for each in transforms if isinstance(each, WeightRenaming)]
        converters = [each for each in transforms if isinstance(each, WeightConverter)]
        by_pattern = {pattern: each for each in converters for pattern in each.source_patterns}

        def renamed(key: str) -> tuple[str, str | None]:
            target, pattern = rename_source_key(key, renamings, converters, self._skeleton.base_model_prefix, state)
            return (key, None) if target not in state and key in state else (target, pattern)

        modules = {key.rpartition(".")[0] for key in self._headers if not key.endswith(".bias")}
        for module in sorted(modules, key=_natural_order):
            target, pattern = renamed(f"{module}.weight")
            if pattern is None:
                self._modules[target] = module
                continue
            steps = [(type(step).__name__, getattr(step, "dim", None)) for step in by_pattern[pattern].operations]
            if steps in _STACKINGS:
                self._stacked[target][by_pattern[pattern].source_patterns.index(pattern)].append(module)
        for key in (key for key, info in self._headers.items() if len(info.shape) == 3 or "_proj_" in key):
            target, pattern = renamed(key)
            if pattern is None and (parts := _EXPERT_TENSOR.fullmatch(target)):
                self._fused[parts[1]]["bias" if parts[2] == "_bias" else f"weight{parts[2]}"] = key

    def _find_matrices(self) -> None:
        ends = self._skeleton.get_input_embeddings(), self._skeleton.get_output_embeddings()
        modules = {
            name: module
            for name, module in self._skeleton.named_modules()
            if isinstance(module, nn.Linear | Conv1D) or (module is ends[0] and isinstance(module, nn.Embedding))
        }
        own = {name: self._modules[f"{name}.weight"] for name in modules if f"{name}.weight" in self._modules}
        tied = {id(modules[name].weight): stored for name, stored in own.items()}
        for name, module in modules.items():
            if not (stored := own.get(name) or tied.get(id(module.weight))):
                continue
            weight = self._headers.get(f"{stored}.weight")
            is_float = weight is not None and weight.dtype in FLOATS
            if is_float if TOWER.search(name) else isinstance(module, nn.Embedding) and not is_float:
                continue
            outputs, inputs = module.weight.shape[:: -1 if isinstance(module, Conv1D) else 1]
            if weight and is_float and isinstance(module, Conv1D):  # quantizers store its codes as they do a Linear's
                info = weight._replace(shape=weight.shape[::-1])
                self.tensors[f"{stored}.weight"] = TensorLocation(info, f"{stored}.weight", transposed=True)
            has_bias = name in own and f"{stored}.bias" in self._headers
            projection = Projection.whole(
                stored, outputs, inputs, stays_float=module in ends or bool(_ROUTER.search(name))
            )
            biased = has_bias and getattr(module, "bias", None) is not None
            self.matrices[name] = projection._replace(biased=biased, adds_bias=has_bias)
            self.replaced += [f"{name}.weight"] * (name in own)

    def _find_experts(self, name: str, module: Any) -> None:
        """`module` follows transformers' interface for experts."""
        sides = "gate_up_proj" if module.has_gate else "up_proj", "down_proj"
        if not all(hasattr(module, side) for side in sides):
            return
        up, down = (self._expert_side(f"{name}.{side}", getattr(module, side).shape, module) for side in sides)
        if up and down:
            self.experts[name] = ExpertSources(up, down)
            self.replaced += [f"{name}.{side}{end}" for side in sides for end in ("", "_bias")[: 1 + module.has_bias]]

    def _expert_side(self, parameter: str, shape: tuple[int, ...], module: Any) -> Experts:
        count, (outputs, inputs) = shape[0], shape[1:][:: -1 if module.is_transposed else 1]
        parts = [names for _, names in sorted(self._stacked[parameter].items())]
        if parts and not (module.is_transposed or module.has_bias) and all(len(names) == count for names in parts):
            experts = zip(*parts, strict=True)
            return [[Projection.whole(name, outputs // len(parts), inputs) for name in names] for names in experts]
        fused = self._fused[parameter]
        if "weight" not in fused or any(self._headers[key].shape[:1] != (count,) for key in fused.values()):
            return []
        for ending, key in fused.items():
            whole = self._headers[key]
            transposed = module.is_transposed and len(whole.shape) == 3
            info = whole._replace(shape=whole.shape[1:][:: -1 if transposed else 1])
            for expert in range(count):
                self.tensors[f"{fused['weight']}.{expert}.{ending}"] = TensorLocation(info, key, (expert,), transposed)
        names = (f"{fused['weight']}.{expert}" for expert in range(count))
        return [[Projection.whole(name, outputs, inputs)._replace(biased=module.has_bias)] for name in names]


def _natural_order(name: str) -> list[tuple[int, str]]:
    return [(int(part), "") if part.isdigit() else (-1, part) for part in name.split(".")]
