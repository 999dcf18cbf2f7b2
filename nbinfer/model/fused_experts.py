"""Finding each expert's matrices in tensors that hold those of all a layer's experts."""

from __future__ import annotations

import re

from nbinfer.errors import ModelError
from nbinfer.model.layers.mlp import Experts
from nbinfer.model.layers.scope import Scope
from nbinfer.model.source.files import TensorInfo, TensorLocation

_FUSED = re.compile(r"((.*\.experts)\.(gate_up|down)_proj)(\w*)")


def split_experts(headers: dict[str, TensorInfo], experts: Experts, scope: Scope) -> dict[str, TensorLocation]:
    """Under the names that they would have as modules of their own."""
    gate, up, down = (scope.name(f".{name}_proj").rpartition(".")[2] for name in ("gate", "up", "down"))
    shapes = {"gate_up": (2 * experts.expert.size, scope.hidden_size), "down": (scope.hidden_size, experts.expert.size)}
    found = {}
    for key, info in headers.items():
        if not (fused := _FUSED.fullmatch(key)) or len(info.shape) < 2:
            continue
        if info.shape[0] != experts.total:
            raise ModelError(f"{key} in {info.file} holds {info.shape[0]} experts, unlike what config.json says.")
        matrices, prefix, kind, suffix = fused.groups()
        # Some writers put the inputs first, and then do so in the scales too.
        transposed = len(info.shape) == 3 and matrices in headers
        transposed = transposed and (experts.interleaved or headers[matrices].shape[1:] != shapes[kind])
        total, *others = info.shape[:0:-1] if transposed else info.shape[1:]
        half = -(-total // 2)
        halves = (slice(0, None, 2), slice(1, None, 2)) if experts.interleaved else (slice(half), slice(-half, None))
        modules = dict(zip((gate, up), halves, strict=True)) if kind == "gate_up" else {down: slice(None)}
        part = info._replace(shape=(half if kind == "gate_up" else total, *others))
        for expert in range(experts.total):
            for module, rows in modules.items():
                name = f"{prefix}.{expert}.{module}.{'bias' if suffix == '_bias' else 'weight' + suffix}"
                found[name] = TensorLocation(part, key, (expert, *[slice(None)] * transposed, rows), transposed)
    return found
