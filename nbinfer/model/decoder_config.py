"""The keys that most decoders' configs share, and the parts of a model that follow from them."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Annotated, Any, ClassVar

import msgspec

from nbinfer.model.layers.attention import Attention
from nbinfer.model.layers.mlp import Mlp
from nbinfer.model.layers.rope import Rope
from nbinfer.model.source.config import NotNative, context_length
from nbinfer.model.spec import Block, Layer, ModelSpec, Part

Size = Annotated[int, msgspec.Meta(gt=0)]
Count = Annotated[int, msgspec.Meta(ge=0)]


class DecoderConfig(msgspec.Struct, kw_only=True):
    """The defaults are Llama's. An architecture subclasses this for other keys and defaults."""

    partial_rotary: ClassVar[bool] = False  # transformers' code for the model honours partial_rotary_factor
    activations: ClassVar[dict[str, str]] = {"silu": "silu_mul", "swish": "silu_mul"}

    vocab_size: Size
    hidden_size: Size
    intermediate_size: Size
    num_hidden_layers: Annotated[int, msgspec.Meta(gt=0, le=4096)]
    num_attention_heads: Size
    num_key_value_heads: Size | None = None
    head_dim: Size | None = None
    max_position_embeddings: Size = 2048
    rms_norm_eps: float = 1e-6
    hidden_act: str = "silu"
    tie_word_embeddings: bool | None = False
    attention_bias: bool = False
    sliding_window: Count | None = None
    rope_theta: float | None = 10000.0
    rope_scaling: dict[str, Any] | None = None
    rope_parameters: dict[str, Any] | None = None
    partial_rotary_factor: float | None = None
    original_max_position_embeddings: Size | None = None
    layer_types: list[str] | None = None
    per_layer_config: Any = None
    dtype: str | None = None
    torch_dtype: str | None = None

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    def model(self, layers: Iterable[Layer], **fields: Any) -> ModelSpec:
        if self.per_layer_config:
            raise NotNative("a per_layer_config, which the native backend does not read for this architecture")
        layers = tuple(layers)
        parts = (block.part for layer in layers for block in layer)
        ropes = [part.rope for part in parts if isinstance(part, Attention) and part.rope]
        if not ropes:
            raise NotNative("no attention layer with rope, which the native backend needs")
        length = max(rope.trained_length for rope in ropes)
        tied, dtype = bool(self.tie_word_embeddings), self.dtype or self.torch_dtype or "float32"
        return ModelSpec(self.vocab_size, self.hidden_size, layers, length, self.rms_norm_eps, tied, dtype, **fields)

    def attention(self, **fields: Any) -> Attention:
        heads, rope = self.num_attention_heads, fields.pop("rope") if "rope" in fields else self.rope()
        return Attention(heads, self.num_key_value_heads or heads, self.head_size, rope, **fields)

    def mlp(self, size: int = 0, **fields: Any) -> Mlp:
        if self.hidden_act not in self.activations:
            known = next(iter(self.activations))
            raise NotNative(f"hidden_act={self.hidden_act!r}, but the native backend has only {known!r} for this model")
        return Mlp(size or self.intermediate_size, self.activations[self.hidden_act], **fields)

    def rope(self, *given: dict[str, Any] | None) -> Rope:
        """Later dicts overrule earlier ones. Without any, those of the config are taken.

        transformers 5 writes rope_parameters; earlier ones wrote rope_theta and rope_scaling, at first with `type`.
        """
        rope: dict[str, Any] = {"rope_theta": self.rope_theta, "partial_rotary_factor": self.partial_rotary_factor}
        for more in filter(None, given or (self.rope_parameters, self.rope_scaling)):
            rope |= {"rope_type": more.get("type", rope.get("rope_type"))} | more
        rope = {"rope_type": "default"} | {key: value for key, value in rope.items() if value is not None}
        if any(isinstance(value, dict) for value in rope.values()):
            raise NotNative("a rope for each kind of layer, which the native backend does not read for this model")
        if rope.get("partial_rotary_factor", 1) != 1 and not (
            self.partial_rotary or rope["rope_type"] == "proportional"
        ):
            raise NotNative("a partial_rotary_factor, which the native backend does not read for this model")
        stated = self.max_position_embeddings
        if rope["rope_type"] in ("llama3", "yarn", "longrope"):
            key = "original_max_position_embeddings"
            rope[key] = original = self.original_max_position_embeddings or rope.get(key, stated)
            if rope["rope_type"] == "yarn":
                rope.setdefault("factor", stated / msgspec.convert(original, Annotated[float, msgspec.Meta(gt=0)]))
        return Rope(rope, self.head_size, context_length({"rope_parameters": rope}, stated))

    def rope_by_layer_type(self, sliding: bool, sliding_theta: float | None) -> Rope:
        """Where sliding and full attention each have their own. The older flat keys are full attention's."""
        if set(self.rope_parameters or ()) - {"sliding_attention", "full_attention"}:
            raise NotNative("one rope_parameters for all layers, where this model has one for each type of layer")
        own = (self.rope_parameters or {}).get("sliding_attention" if sliding else "full_attention")
        own = msgspec.convert(own, dict[str, Any] | None)
        return self.rope({"rope_theta": sliding_theta}, own) if sliding else self.rope(own, self.rope_scaling)

    def layers_of_type(self, kind: str, by_default: Iterable[bool]) -> list[bool]:
        """Whether each layer is of this kind, and not full attention: as `layer_types` says, if the config has it."""
        if not self.layer_types:
            return list(by_default)
        kinds = self.layer_types[: self.num_hidden_layers]
        if len(kinds) < self.num_hidden_layers:
            raise ValueError("it has fewer layer_types than num_hidden_layers")
        for other in set(kinds) - {kind, "full_attention", "attention"}:
            raise NotNative(f"{other!r} among its layer_types, which the native backend lacks for this model")
        return [each == kind for each in kinds]

    def sliding(self, by_default: Iterable[bool]) -> list[bool]:
        return self.layers_of_type("sliding_attention", by_default)

    def all_but_every(self, period: int) -> list[bool]:
        """False for the last layer of each period."""
        return [bool((layer + 1) % period) for layer in range(self.num_hidden_layers)]


def pre_norm_layer(mixer: Part, feed_forward: Part) -> Layer:
    """Llama's: a norm before each part."""
    return Block(mixer, "input_layernorm"), Block(feed_forward, "post_attention_layernorm")
