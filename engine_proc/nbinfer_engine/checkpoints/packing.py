"""What the integer formats have in common."""

from __future__ import annotations

import torch
from torch import Tensor

from nbinfer.errors import ModelError
from nbinfer_engine.checkpoints.reader import Checkpoint, Projection
from nbinfer_kernels.weights import GROUP_MULTIPLE


def unpack_words(words: Tensor, bits: int) -> Tensor:
    """The fields of each word along the last axis, lowest first, as uint8."""
    octets = words.contiguous().view(torch.uint8)
    if bits == 8:
        return octets
    # Spreading each byte over 16 bits interleaves the nibbles several times faster than stacking them.
    pairs = octets.to(torch.int16)
    return pairs.bitwise_or_(pairs << 4).bitwise_and_(0x0F0F).view(torch.uint8)


def setting(checkpoint: Checkpoint, key: str, supported: tuple[object, ...], default: object = None) -> object:
    """A value of the quantization config, which must be one of `supported`."""
    value = checkpoint.spec.quantization.get(key, default)
    value = value.lower() if isinstance(value, str) else value
    if value not in supported:
        raise ModelError(
            f"This {checkpoint.spec.format.upper()} checkpoint has {key}={value!r}, but nbinfer reads only "
            f"{' or '.join(map(repr, supported))}. Use another release of the model."
        )
    return value


def group_size(checkpoint: Checkpoint, projection: Projection) -> int:
    size = checkpoint.spec.quantization.get("group_size", 128)
    size = projection.inputs if size == -1 else size
    if not isinstance(size, int) or size <= 0 or size % GROUP_MULTIPLE or projection.inputs % GROUP_MULTIPLE:
        raise ModelError(
            f"{projection.name} has group_size={size!r} and {projection.inputs} inputs, but nbinfer needs multiples "
            f"of {GROUP_MULTIPLE} for both. Use another release of the model."
        )
    return size
