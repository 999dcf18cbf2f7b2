"""AWQ's GEMM layout: `qweight` and `qzeros` both pack eight outputs into a word, interleaved."""

from __future__ import annotations

import torch
from torch import Tensor

from nbinfer_engine.checkpoints.packing import group_size, setting, unpack_words
from nbinfer_engine.checkpoints.reader import Checkpoint, Projection, Stored
from nbinfer_kernels.weights import QuantWeight


def read(checkpoint: Checkpoint, projection: Projection) -> Stored:
    name, outputs, inputs, *_ = projection
    setting(checkpoint, "bits", (4,), default=4)
    setting(checkpoint, "version", ("gemm",), default="gemm")
    size = group_size(checkpoint, projection)
    groups = -(-inputs // size)
    codes = _by_output(checkpoint.integers(f"{name}.qweight", inputs, outputs // 8))
    zeros = _by_output(checkpoint.integers(f"{name}.qzeros", groups, outputs // 8))
    scales = checkpoint.floats(f"{name}.scales", groups, outputs, dtype=torch.float16)
    return Stored(QuantWeight(codes, scales.T.contiguous(), zeros.half(), 4, size, checkpoint.bias(projection)))


def _by_output(words: Tensor) -> Tensor:
    """`[rows, outputs / 8]` words as `[outputs, rows]` codes. A word's nibbles hold outputs 0, 2, 4, 6, 1, 3, 5, 7."""
    nibbles = unpack_words(words.T, 4).view(words.shape[1], words.shape[0], 2, 4)
    return nibbles.permute(0, 3, 2, 1).reshape(-1, words.shape[0]).contiguous()
