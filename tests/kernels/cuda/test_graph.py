from __future__ import annotations

import pytest
import torch
from torch import Tensor

from nbinfer_kernels.paging import PAGE, AttentionParams, Batch, CacheLayout, Span
from nbinfer_kernels.trials import EPS
from tests.kernels.cuda.targets import Target, on_gpu

ROWS, WIDTH, PAGES = 4, 256, 4


@on_gpu
@pytest.mark.parametrize("deterministic", [False, True])
def test_a_replayed_decode_step_matches_an_eager_one(target: Target, deterministic: bool) -> None:
    """One padded batch through every kernel, while its only sequence grows and quantizes pages."""
    harness = target.harness(deterministic)
    kernels, layout = harness.kernels, CacheLayout(4, 2, 64, target.dtype, bits=4)
    project = kernels.linear(harness.quant_weight(layout.qkv_width, WIDTH, 4, 128, bias=True))
    expand = kernels.linear(harness.float_weight(2 * WIDTH, WIDTH, target.dtype))
    experts = kernels.grouped(
        [harness.fp8_weight(WIDTH, WIDTH, 64) for _ in range(5)], harness.integers(WIDTH, 5, WIDTH)
    )
    x, gain, angles = harness.activations(ROWS, WIDTH), harness.normal(WIDTH), harness.normal(ROWS, 32)
    rotation = torch.cat([angles.cos(), angles.sin()], dim=1)
    raw_blocks = PAGE // layout.raw_tokens
    blocks = torch.arange(PAGES * (1 + raw_blocks), dtype=torch.int32, device=target.device)
    batch = Batch(blocks.new_zeros(ROWS, 6), blocks, decodes=ROWS)
    eager_cache, graph_cache = blocks.new_full((2, len(blocks), 2, layout.block_bytes), 255, dtype=torch.uint8)

    def step(cache: Tensor) -> Tensor:
        qkv = project(kernels.add_norm(x, torch.zeros_like(x, dtype=torch.float32), gain, EPS))
        kernels.rope(qkv, rotation, layout, None, EPS)
        kernels.cache_write(qkv, cache, layout, batch)
        attended = kernels.attention(qkv, cache, layout, batch, AttentionParams())
        return experts(kernels.silu_mul(expand(attended)), x[:, :5].topk(2).indices.int()).view(ROWS, -1)

    step(graph_cache)  # compiles
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = step(graph_cache)

    for position in range(PAGES * PAGE):
        x.copy_(harness.activations(ROWS, WIDTH))
        batch.spans[0] = torch.tensor(Span(0, 1, position, 0, PAGES + position // PAGE * raw_blocks, PAGES))
        graph.replay()
        assert torch.equal(replayed[0], step(eager_cache)[0])
