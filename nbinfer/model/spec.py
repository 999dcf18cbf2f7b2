"""A model as a list of layer descriptions, which an architecture makes from config.json."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from nbinfer.errors import ModelError
from nbinfer.model import architectures
from nbinfer.model.cache import CacheSpec
from nbinfer.model.layers.attention import Attention
from nbinfer.model.layers.mlp import Experts, Mlp
from nbinfer.model.layers.rope import Rope
from nbinfer.model.layers.scope import Declared, Scope, Spelling
from nbinfer.model.plugins import find_module, module_names
from nbinfer.model.source.config import NotNative, quantization_method, read_config
from nbinfer_kernels.operations import Trial

Part = Attention | Mlp | Experts


class Block(NamedTuple):
    """`x += part(norm(x))`. The norm is given by its module's name."""

    part: Part
    norm: str

    def tensors(self, scope: Scope) -> Iterator[Declared]:
        yield from (scope.norm(self.norm), *self.part.tensors(scope))


Layer = tuple[Block, ...]  # usually a mixer, such as attention, and then a feed-forward part


@dataclass(frozen=True)
class ModelSpec:
    vocab_size: int
    hidden_size: int
    layers: tuple[Layer, ...]
    trained_length: int
    norm_eps: float
    tied_embeddings: bool
    dtype: str
    norm_offset: float = 0  # added to each norm's stored weight
    embedding_scale: float = 1
    spellings: tuple[Spelling, ...] = ({},)  # a checkpoint follows one of them
    tower: tuple[str, ...] = ()  # how the names of a vision tower's tensors begin
    architecture: str = ""
    format: str = "hf"  # "hf" for float weights, else the quantization method
    quantization: dict[str, Any] | None = None

    @property
    def sees_images(self) -> bool:
        return bool(self.tower)

    @property
    def parts(self) -> list[Part]:
        return [block.part for layer in self.layers for block in layer]

    @property
    def attentions(self) -> list[Attention]:
        return [part for part in self.parts if isinstance(part, Attention)]

    @property
    def ropes(self) -> list[Rope]:
        """Each distinct one, once."""
        ropes = [attention.rope for attention in self.attentions]
        return [rope for place, rope in enumerate(ropes) if ropes.index(rope) == place]

    def working_widths(self, scope: Scope) -> list[list[int]]:
        return [[block.part.working_width(scope) for block in layer] for layer in self.layers]

    def scope(self, rank: int = 0, ranks: int = 1, cache_dtype: Any = None, cache_bits: int = 0) -> Scope:
        return Scope(self.hidden_size, self.norm_offset, {}, rank, ranks, cache_dtype, cache_bits)

    def blocks(self, scope: Scope) -> Iterator[tuple[Block, Scope]]:
        for index, layer in enumerate(self.layers):
            yield from ((block, scope.within(f"model.layers.{index}")) for block in layer)

    def cache(self, scope: Scope) -> CacheSpec:
        """Raises ConfigError if so many ranks cannot share a layer."""
        attentions = self.attentions
        return CacheSpec([each.layout(scope) for each in attentions], [each.window for each in attentions], [])

    def trials(self, scope: Scope) -> Iterator[Trial]:
        yield Trial("add_norm", width=self.hidden_size)
        for part in self.parts:
            yield from part.trials(scope)


def read_spec(folder: Path, overrides: dict[str, Any] | None = None) -> ModelSpec:
    path, values = folder / "config.json", read_config(folder, overrides)
    kind = str(values.get("model_type"))
    if not (architecture := find_module(architectures, kind)):
        native = ", ".join(module_names(architectures))
        raise NotNative(f"{path} has model_type={kind!r}, but the native backend runs only {native}.")
    try:
        spec: ModelSpec = architecture.describe(values)
        for part in spec.parts:
            part.validate()
    except NotNative as error:
        raise NotNative(f"{path} has {error}.") from None
    except (msgspec.ValidationError, ValueError) as error:
        raise ModelError(f"{path}{' with hf_overrides' if overrides else ''} is not valid: {error}.") from None
    return replace(
        spec, architecture=kind, format=quantization_method(values), quantization=values.get("quantization_config")
    )
