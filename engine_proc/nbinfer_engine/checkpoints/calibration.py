"""How large each linear layer's inputs are on a short sample text, which tells rounding where to be careful."""

from __future__ import annotations

import torch
from torch import Tensor

from nbinfer_engine.checkpoints.reader import Checkpoint, Projection
from nbinfer_engine.inputs import Inputs
from nbinfer_engine.models.llama import Llama
from nbinfer_kernels import reference
from nbinfer_kernels.interface import Linear
from nbinfer_kernels.paging import PAGE, Batch, CacheLayout, Span


def measure_inputs(checkpoint: Checkpoint, tokens: list[int]) -> dict[str, Tensor]:
    """The mean square of each input, by projection.

    Only one layer's weights are in memory at a time. The reference kernels run it in float32, so that the rounded
    model is the same whichever kernels and dtype then run it.
    """
    squares: dict[str, Tensor] = {}

    def observed(*projections: Projection) -> Linear:
        def apply(x: Tensor) -> Tensor:
            # The first token is an attention sink, whose huge activations are like no other's.
            squares.update(dict.fromkeys((projection.name for projection in projections), x[1:].square().mean(dim=0)))
            return torch.cat([reference.linear(checkpoint.float_weight(one))(x) for one in projections], dim=1)

        return apply

    spec, device = checkpoint.spec, checkpoint.device
    layout = CacheLayout(spec.heads, spec.kv_heads, spec.head_size, torch.float32)
    starts = range(0, len(tokens), PAGE)
    spans = [Span(start, min(PAGE, len(tokens) - start), start, 0, page, 0) for page, start in enumerate(starts)]
    batch = Batch(torch.tensor(spans, dtype=torch.int32), torch.arange(len(spans), dtype=torch.int32, device=device), 0)
    inputs = Inputs(torch.tensor(tokens, device=device), torch.arange(len(tokens), device=device), batch)
    # There is no later step, so the layers can all write to one cache.
    cache = torch.empty(len(spans), layout.kv_heads, layout.block_bytes, dtype=torch.uint8, device=device)
    Llama(checkpoint, reference.kernel_set(), observed, layout, len(tokens)).forward(inputs, [cache] * spec.layers)
    return squares
