"""GPTQ: `qweight` packs consecutive inputs into a word, and `qzeros` consecutive outputs."""

from __future__ import annotations

import torch
from torch import Tensor

from nbinfer.errors import ModelError
from nbinfer_engine.checkpoints.packing import group_size, setting, unpack_words
from nbinfer_engine.checkpoints.reader import Checkpoint, Projection, Stored
from nbinfer_kernels.weights import QuantWeight


def read(checkpoint: Checkpoint, projection: Projection) -> Stored:
    name, outputs, inputs, *_ = projection
    bits = 4 if setting(checkpoint, "bits", (4, 8)) == 4 else 8
    size = group_size(checkpoint, projection)
    groups = -(-inputs // size)
    codes = unpack_words(checkpoint.integers(f"{name}.qweight", inputs * bits // 32, outputs).T, bits)
    zeros = _zeros(checkpoint, checkpoint.integers(f"{name}.qzeros", groups, outputs * bits // 32), bits)
    scales = checkpoint.floats(f"{name}.scales", groups, outputs, dtype=torch.float16)
    columns = _act_order(checkpoint, projection, size)
    if columns is not None:
        codes = codes[:, columns]
    weight = QuantWeight(
        codes, scales.T.contiguous(), zeros.T.half().contiguous(), bits, size, checkpoint.bias(projection)
    )
    return Stored(weight, columns)


def _zeros(checkpoint: Checkpoint, words: Tensor, bits: int) -> Tensor:
    """The first version of the format stores each zero point less one."""
    config = checkpoint.spec.quantization
    if setting(checkpoint, "checkpoint_format", ("gptq", "gptq_v2"), config.get("format", "gptq")) == "gptq_v2":
        return unpack_words(words, bits)
    # GPTQModel subtracts from whole words, so that a zero point of 0 borrows from its neighbour.
    if "gptqmodel" in str(config.get("meta", "")):
        return unpack_words(words + (0x11111111 if bits == 4 else 0x01010101), bits)
    return (unpack_words(words, bits) + 1) & (2**bits - 1)


def _act_order(checkpoint: Checkpoint, projection: Projection, size: int) -> Tensor | None:
    """The order of the inputs that brings each group together, unless they are in it already."""
    name = f"{projection.name}.g_idx"
    if name not in checkpoint and not checkpoint.spec.quantization.get("desc_act"):
        return None
    groups = checkpoint.integers(name, projection.inputs)
    in_order = torch.arange(projection.inputs, dtype=torch.int32, device=groups.device) // size
    if groups.equal(in_order):
        return None
    ordered, columns = groups.sort(stable=True)
    if not ordered.equal(in_order):
        raise ModelError(f"{name} does not put {size} inputs in each group, as group_size says. Check config.json.")
    return columns
