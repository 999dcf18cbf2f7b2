"""Decode attention over a long context, at each width of the cache."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.checkpoint import SHAPES
from benchmarks.gpu.results import OURS, Row
from benchmarks.gpu.stage import DTYPE, TOLERANCE, Stage, check
from nbinfer_kernels.paging import PAGE, AttentionParams, Batch, CacheLayout, Span

TOLERANCES = {0: TOLERANCE, 8: 0.03, 4: 0.3}  # against unquantized keys and values, which are pure noise here
_CASES = ((1, 32768), (16, 8192))  # sequences, and the tokens of each


class DecodeCase:
    """Sequences in shuffled blocks of a cache, and the step that decodes the last token of each."""

    def __init__(self, stage: Stage, config: dict[str, Any], bits: int, sequences: int, tokens: int) -> None:
        heads, device = config["num_attention_heads"], stage.device
        self.layout = layout = CacheLayout(
            heads, config["num_key_value_heads"], config["hidden_size"] // heads, DTYPE, bits
        )
        pages, raw_blocks = tokens // PAGE, PAGE // layout.raw_tokens
        entries = pages * (1 + raw_blocks) if bits else pages
        order = torch.randperm(sequences * entries).tolist()
        blocks = torch.tensor(order, dtype=torch.int32, device=device)
        self.size = sequences * pages * layout.kv_heads * layout.block_bytes  # that a step reads
        self.cache = blocks.new_zeros(len(blocks), layout.kv_heads, layout.block_bytes, dtype=torch.uint8)
        decodes, last_rows, stored = [], [], []
        for number in range(sequences):
            history = number * entries
            raw = history + pages * bool(bits)
            spans = [Span(p * PAGE, PAGE, p * PAGE, history, raw + p * raw_blocks, order[raw]) for p in range(pages)]
            qkv = torch.randn(tokens, layout.qkv_width, dtype=DTYPE, device=device)
            stage.kernels.cache_write(qkv, self.cache, layout, Batch(blocks.new_tensor(spans), blocks, decodes=0))
            decodes.append(spans[-1]._replace(row=number, rows=1, position=tokens - 1))
            last_rows.append(qkv[-1].clone())
            stored.append(qkv.view(tokens, -1, layout.head_size)[:, heads:].transpose(0, 1).contiguous())
        self.qkv, self.batch = torch.stack(last_rows), Batch(blocks.new_tensor(decodes), blocks, sequences)
        self._stored = torch.stack(stored)

    def ours(self, attention: Callable[..., Tensor], copies: range) -> list[Callable[[], Tensor]]:
        return [
            partial(attention, self.qkv, self.cache.clone(), self.layout, self.batch, AttentionParams()) for _ in copies
        ]

    def sdpa(self, copies: range = range(1)) -> list[Callable[[], Tensor]]:
        """The heads that share a key head pose as its queries, which every backend takes without copying keys."""
        layout = self.layout
        queries = self.qkv[:, : layout.heads * layout.head_size].unflatten(1, (layout.kv_heads, -1, layout.head_size))
        pairs = (self._stored.clone().chunk(2, dim=1) for _ in copies)
        return [partial(F.scaled_dot_product_attention, queries.contiguous(), keys, values) for keys, values in pairs]

    def expected(self) -> Tensor:
        return self.sdpa()[0]().flatten(1)


def cases(stage: Stage) -> tuple[tuple[int, int], ...]:
    return ((1, 2 * PAGE),) if stage.tiny else _CASES


def rows(stage: Stage, shape: str) -> Iterator[Row]:
    for sequences, tokens in cases(stage):
        plain, *quantized = (DecodeCase(stage, SHAPES[shape], bits, sequences, tokens) for bits in TOLERANCES)
        work, wide = f"decode attention, {shape}, {sequences} x {tokens} tokens", "16-bit cache"

        def ours(context: DecodeCase) -> list[Callable[[], Tensor]]:
            return context.ours(stage.kernels.attention, stage.copies(context.size))

        for context in (plain, *quantized):
            bits, calls = context.layout.bits, ours(context)
            peers = (
                {wide: partial(ours, plain)} if bits else {"torch SDPA": partial(plain.sdpa, stage.copies(plain.size))}
            )
            row = stage.compare(f"{work}, {bits or 16} bits", calls, peers)
            check(row, calls[0](), context.expected(), TOLERANCES[bits])
            share = stage.share_of_bandwidth(row, context.size)
            if not bits:
                stage.aim(row, "of the bandwidth", share, 0.75)
            elif bits == 4:
                stage.aim(row, f"times the {wide}", row.ratio(wide, OURS), 2)
            yield row
        del plain, quantized, context, calls, peers
