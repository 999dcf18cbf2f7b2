"""The keys that most decoders' configs share, and the parts of a model that follow from them."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Annotated, Any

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
        ropes = [block.part.rope for layer in layers for block in layer if isinstance(block.part, Attention)]
        length = max(rope.trained_length for rope in ropes)
        tied, dtype = bool(self.tie_word_embeddings), self.dtype or self.torch_dtype or "float32"
        return ModelSpec(self.vocab_size, self.hidden_size, layers, length, self.rms_norm_eps, tied, dtype, **fields)

    def attention(self, rope: Rope | None = None, **fields: Any) -> Attention:
        heads = self.num_attention_heads
        return Attention(heads, self.num_key_value_heads or heads, self.head_size, rope or self.rope(), **fields)

    def mlp(self, size: int = 0, **fields: Any) -> Mlp:
        if self.hidden_act not in ("silu", "swish"):
            raise NotNative(f"hidden_act={self.hidden_act!r}, but the native backend has only 'silu' for this model")
        return Mlp(size or self.intermediate_size, **fields)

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
        stated = self.max_position_embeddings
        if rope["rope_type"] in ("llama3", "yarn"):
            key = "original_max_position_embeddings"
            rope[key] = original = self.original_max_position_embeddings or rope.get(key, stated)
            if rope["rope_type"] == "yarn":
                rope.setdefault("factor", stated / msgspec.convert(original, Annotated[float, msgspec.Meta(gt=0)]))
        return Rope(rope, self.head_size, context_length({"rope_parameters": rope}, stated))

    def sliding(self, by_default: Iterable[bool]) -> Sequence[bool]:
        """Whether each layer has a sliding window: as `layer_types` says, if the config has that key."""
        if not self.layer_types:
            return list(by_default)
        kinds = self.layer_types[: self.num_hidden_layers]
        if len(kinds) < self.num_hidden_layers:
            raise ValueError("it has fewer layer_types than num_hidden_layers")
        for kind in set(kinds) - {"full_attention", "sliding_attention", "attention"}:
            raise NotNative(f"{kind!r} among its layer_types, which the native backend lacks for this model")
        return [kind == "sliding_attention" for kind in kinds]


def pre_norm_layer(mixer: Part, feed_forward: Part) -> Layer:
    """Llama's: a norm before each part."""
    return Block(mixer, "input_layernorm"), Block(feed_forward, "post_attention_layernorm")
