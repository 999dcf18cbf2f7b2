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
from nbinfer.model.layers.mlp import Experts, Mlp, MlpAndExperts
from nbinfer.model.layers.per_layer_input import PerLayerEmbedding, PerLayerInput
from nbinfer.model.layers.recurrent import GatedDeltaNet, ShortConv
from nbinfer.model.layers.rope import Rope
from nbinfer.model.layers.scope import Declared, Parameter, Scope, Spelling
from nbinfer.model.plugins import find_module, module_names
from nbinfer.model.projection import Projection
from nbinfer.model.source.config import NotNative, quantization_method, read_config
from nbinfer_kernels.operations import Trial

Recurrent = GatedDeltaNet | ShortConv
Part = Attention | Recurrent | Mlp | Experts | MlpAndExperts | PerLayerInput


class Block(NamedTuple):
    """`x = (x + post_norm(part(norm(x))) * multiplier) * scale`. Norms and the scale are given by their names."""

    part: Part
    norm: str | None
    post_norm: str | None = None
    multiplier: float = 1
    scale: str | None = None

    def parameters(self, scope: Scope) -> list[Parameter | None]:
        norms = [scope.norm(name) if name else None for name in (self.norm, self.post_norm)]
        return [*norms, scope.parameter(self.scale, 1) if self.scale else None]

    def tensors(self, scope: Scope) -> Iterator[Declared]:
        yield from filter(None, self.parameters(scope))
        yield from self.part.tensors(scope)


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
    per_layer_embedding: PerLayerEmbedding | None = None
    logit_scale: float = 1
    logit_softcap: float | None = None
    spellings: tuple[Spelling, ...] = ({},)  # a checkpoint follows one of them
    tower: tuple[str, ...] = ()  # how the names of a vision tower's tensors begin
    spare: tuple[str, ...] = ()  # regular expressions that find tensors which play no part in generating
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
    def experts(self) -> list[Experts]:
        parts = (part.experts if isinstance(part, MlpAndExperts) else part for part in self.parts)
        return [part for part in parts if isinstance(part, Experts)]

    @property
    def ropes(self) -> list[Rope]:
        """Each distinct one, once."""
        ropes = [attention.rope for attention in self.attentions if attention.rope]
        return [rope for place, rope in enumerate(ropes) if ropes.index(rope) == place]

    def working_widths(self, scope: Scope) -> list[list[int]]:
        return [[block.part.working_width(scope) for block in layer] for layer in self.layers]

    def scope(self, rank: int = 0, ranks: int = 1, cache_dtype: Any = None, cache_bits: int = 0) -> Scope:
        return Scope(self.hidden_size, self.norm_offset, {}, rank, ranks, cache_dtype, cache_bits)

    def scoped(self, scope: Scope) -> Iterator[tuple[Layer, Scope]]:
        return ((layer, scope.within(f"model.layers.{index}")) for index, layer in enumerate(self.layers))

    def ends(self, scope: Scope) -> tuple[Projection, Projection]:
        """The embedding and the head."""
        embedding, head = (scope.replicated(name, self.vocab_size) for name in ("model.embed_tokens", "lm_head"))
        return embedding._replace(is_table=True), head._replace(is_table=True)

    def cache(self, scope: Scope) -> CacheSpec:
        """Raises ConfigError if so many ranks cannot share a layer."""
        attentions = [attention for attention in self.attentions if attention.shared_cache is None]
        states = [size for part in self.parts if isinstance(part, Recurrent) for size in part.state_sizes(scope)]
        return CacheSpec([each.layout(scope) for each in attentions], [each.window for each in attentions], states)

    def trials(self, scope: Scope) -> Iterator[Trial]:
        is_plain = all(block.norm and not block.post_norm for layer in self.layers for block in layer)
        yield Trial("add_norm", width=self.hidden_size, normed=not is_plain or self.embedding_scale != 1)
        for part in self.parts:
            yield from part.trials(scope)


def read_spec(folder: Path, overrides: dict[str, Any] | None = None) -> ModelSpec:
    path, values = folder / "config.json", read_config(folder, overrides)
    try:
        spec = describe(values)
        for part in spec.parts:
            part.validate()
    except NotNative as error:
        raise NotNative(f"{path} has {error}.") from None
    except (msgspec.ValidationError, ValueError) as error:
        raise ModelError(f"{path}{' with hf_overrides' if overrides else ''} is not valid: {error}.") from None
    return replace(
        spec,
        architecture=str(values["model_type"]),
        format=(method := quantization_method(values)),
        norm_offset=0 if method == "gguf" else spec.norm_offset,  # its converter has added the offset already
        quantization=values.get("quantization_config"),
    )


def describe(values: dict[str, Any]) -> ModelSpec:
    kind = str(values.get("model_type"))
    if not (architecture := find_module(architectures, kind)):
        raise NotNative(
            f"model_type={kind!r}, but the native backend runs only {', '.join(module_names(architectures))}"
        )
    return architecture.describe(values)
