"""Gemma 4's per-layer embeddings: each layer gets a short vector of its own for each token. Every rank runs all."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from nbinfer.model.layers.scope import Declared, Parameter, Scope
from nbinfer.model.projection import Projection
from nbinfer_kernels.operations import Trial


@dataclass(frozen=True)
class PerLayerEmbedding:
    """Makes all layers' vectors, from a table and from the token's main embedding."""

    layers: int
    size: int
    vocab_size: int
    stand_ins: dict[int, int]  # for the tokens of images and sounds, the token whose row of the table is taken

    def tensors(self, scope: Scope) -> Iterator[Declared]:
        yield from (self.projection(scope), *[self.table(scope)] * (scope.rank == 0))
        yield self.norm(scope)

    def table(self, scope: Scope) -> Projection:
        name = scope.name("model.embed_tokens_per_layer")
        return Projection.whole(name, self.vocab_size, self.layers * self.size, stays_float=True)._replace(
            is_table=True
        )

    def projection(self, scope: Scope) -> Projection:
        return scope.replicated("model.per_layer_model_projection", self.layers * self.size)

    def norm(self, scope: Scope) -> Parameter:
        return scope.norm("model.per_layer_projection_norm", self.size)


@dataclass(frozen=True)
class PerLayerInput:
    """`projection(activation(gate(x), vector))`, with the vector of one layer."""

    layer: int
    size: int
    activation: str

    def validate(self) -> None:
        pass

    def tensors(self, scope: Scope) -> Iterator[Declared]:
        yield from (self.gate(scope), self.projection(scope))

    def trials(self, scope: Scope) -> Iterator[Trial]:
        yield Trial(self.activation, width=self.size)

    def working_width(self, scope: Scope) -> int:
        return 6 * (self.layer + 1) * self.size  # the last layer's stands for all layers' vectors, and their copies

    def gate(self, scope: Scope) -> Projection:
        return scope.replicated("per_layer_input_gate", self.size)

    def projection(self, scope: Scope) -> Projection:
        return Projection.whole(scope.name("per_layer_projection"), scope.hidden_size, self.size, stays_float=True)
