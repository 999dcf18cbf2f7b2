"""What a family says about its tower, and the pieces that several towers share."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

Shapes = dict[str, tuple[int, ...]]

_NOT_ARITHMETIC = ("model_type", "attn_implementation", "_attn_implementation")


class TowerSpec(NamedTuple):
    family: str  # the engine's module that runs it
    width: int
    shapes: Shapes
    spare: tuple[str, ...] = ()  # how the names begin of tensors that may be there, and are not needed
    overflows_float16: bool = False

    @property
    def weights(self) -> int:
        return sum(map(math.prod, self.shapes.values()))


def biased(modules: Shapes) -> Shapes:
    """The weight and the bias of each module, given the shape of its weight."""
    return weights(modules) | {f"{name}.bias": shape[:1] for name, shape in modules.items()}


def weights(modules: Shapes) -> Shapes:
    return {f"{name}.weight": shape for name, shape in modules.items()}


def repeated(prefix: str, count: int, shapes: Shapes) -> Shapes:
    return {f"{prefix}.{index}.{name}": shape for index in range(count) for name, shape in shapes.items()}


def siglip(prefix: str, vision: dict[str, Any], depth: int) -> Shapes:
    width, inner, patch = vision["hidden_size"], vision["intermediate_size"], vision["patch_size"]
    layer: Shapes = {f"self_attn.{name}_proj": (width, width) for name in ("q", "k", "v", "out")}
    layer |= {"layer_norm1": (width,), "layer_norm2": (width,), "mlp.fc1": (inner, width), "mlp.fc2": (width, inner)}
    ends = {f"{prefix}.embeddings.patch_embedding": (width, 3, patch, patch), f"{prefix}.post_layernorm": (width,)}
    positions: Shapes = {f"{prefix}.embeddings.position_embedding": ((vision["image_size"] // patch) ** 2, width)}
    return biased(ends | repeated(f"{prefix}.encoder.layers", depth, layer)) | weights(positions)


def vision_config(config: dict[str, Any], **defaults: Any) -> dict[str, Any]:
    """Published configs leave out what their class has as the default."""
    given = config.get("vision_config") or {}
    return defaults | {name: value for name, value in given.items() if name not in _NOT_ARITHMETIC}


def siglip_config(config: dict[str, Any]) -> dict[str, Any]:
    sizes = {"hidden_size": 768, "intermediate_size": 3072, "num_hidden_layers": 12}
    return vision_config(config, **sizes, image_size=224, patch_size=16)


def layers_up_to(vision: dict[str, Any], config: dict[str, Any], key: str) -> dict[str, Any]:
    """`vision` without the layers after the one whose output `config[key]` selects."""
    layers, selected = vision["num_hidden_layers"], config.get(key, -1)
    if not (isinstance(selected, int) and -layers - 1 <= selected <= layers):
        raise ValueError(f"{key} is {selected}, but must be the number of one of the tower's {layers} layers")
    return vision | {"num_hidden_layers": selected % (layers + 1)}
