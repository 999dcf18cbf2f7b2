from __future__ import annotations

from dataclasses import replace

import pytest
import torch
from torch import Tensor

from nbinfer_kernels.paging import PAGE, AttentionParams, Batch, CacheLayout, Span
from tests.kernels.cuda.targets import Target, on_both_types, on_every_target, on_gpu, on_main_targets, ordered_dots
from tests.kernels.harness import Harness

# Pages are quantized by a whole prefill span, by the rest of a begun page and by a decode; decodes ride with prefills.
MIXED_STEPS = [[63, 5], [1, 28], [1, 1]]
ONE_FULL_PAGE = [[34], [1]]


def int32(harness: Harness, values: object) -> Tensor:
    return torch.tensor(values, dtype=torch.int32, device=harness.device)


@on_every_target
@pytest.mark.parametrize("bits", [0, 8, 4])
def test_prefill_and_decode(target: Target, bits: int) -> None:
    target.check(lambda t: t.attention(CacheLayout(6, 2, 64, target.dtype, bits), MIXED_STEPS))


@on_main_targets
@pytest.mark.parametrize("bits", [0, pytest.param(8, marks=pytest.mark.gpu), 4])
@pytest.mark.parametrize(("group", "head_size"), [(7, 32), (1, 80), (3, 96), (4, 128), (1, 256), (20, 16)])
@pytest.mark.slow
def test_head_shapes(target: Target, group: int, head_size: int, bits: int) -> None:
    target.check(lambda t: t.attention(CacheLayout(group, 1, head_size, target.dtype, bits), ONE_FULL_PAGE))


@on_main_targets
@pytest.mark.parametrize(("head_size", "bits"), [(512, 0), (272, 4), pytest.param(512, 8, marks=pytest.mark.gpu)])
@pytest.mark.slow
def test_heads_that_need_slices_without_tensor_cores(target: Target, head_size: int, bits: int) -> None:
    target = replace(target, as_sm_75=True) if target.device == "cpu" else target
    target.check(lambda t: t.attention(CacheLayout(1, 1, head_size, target.dtype, bits), [[32], [2], [1]]))


@on_main_targets
@pytest.mark.parametrize(("bits", "window"), [(0, 1), (0, 40), (4, 7), (4, 64)])
def test_sliding_window(target: Target, bits: int, window: int) -> None:
    target.check(lambda t: t.attention(CacheLayout(2, 1, 32, target.dtype, bits), [[66], [1], [33], [1]], window))


@on_main_targets
@pytest.mark.parametrize("bits", [0, 4])
def test_decode_in_splits(target: Target, bits: int) -> None:
    target.check(lambda t: t.attention(CacheLayout(1, 1, 32, target.dtype, bits), [[170, 3], [1, 0], [1, 1]]))


@on_both_types
@pytest.mark.parametrize("bits", [0, 8, 4])
def test_outlying_and_constant_channels(target: Target, bits: int) -> None:
    layout = CacheLayout(2, 1, 32, target.dtype, bits)

    def trial(harness: Harness) -> Tensor:
        qkv = harness.activations(66, layout.qkv_width)
        queries, keys, values = qkv.split([64, 32, 32], dim=1)
        queries[:, 3] += 8
        keys[:, 3:6] += 100
        keys[:, 9] = 0.5
        values[20] = 1
        return harness.attend(layout, [qkv], [[65], [1]])[0]

    target.check(trial, floor=2e-4)  # float32 itself rounds scores this large by about 1e-5


@pytest.mark.parametrize(
    "target", [Target("cpu", torch.float32), pytest.param(Target("cuda", torch.float32), marks=pytest.mark.gpu)]
)
@pytest.mark.parametrize("bits", [0, 4])
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("column", [40, 70], ids=["key", "value"])
def test_what_a_float16_cache_cannot_hold_becomes_nan(target: Target, bits: int, column: int) -> None:
    harness, layout = target.harness(), CacheLayout(1, 1, 32, torch.float16, bits)
    qkv = harness.activations(35, layout.qkv_width)
    qkv[10, column] = -1e6
    assert harness.attend(layout, [qkv], ONE_FULL_PAGE)[0][10:].isnan().any(dim=1).all()


@on_both_types
@pytest.mark.parametrize("bits", [8, 4])
def test_a_quantized_page_holds_the_limits_of_float16(target: Target, bits: int) -> None:
    layout, limit = CacheLayout(1, 1, 32, target.dtype, bits), torch.finfo(torch.float16).max

    def trial(harness: Harness) -> Tensor:
        qkv = harness.activations(34, layout.qkv_width)
        queries, keys, values = qkv.split(32, dim=1)
        queries[:, 0] = 1  # so later rows attend to token 20 alone
        keys[20, 0], keys[21, 0] = limit, -limit
        values[20, 0], values[20, 1] = limit, -limit
        attended = harness.attend(layout, [qkv], [[33], [1]])[0][-2:]
        # The reference rounds a value just past the limit to infinity.
        return attended.nan_to_num(torch.nan) if harness.kernels.name.startswith("reference") else attended

    target.check(trial)


@on_both_types
@pytest.mark.parametrize(("bits", "window"), [(0, 150), (4, 0)])
@ordered_dots()
@pytest.mark.slow
def test_a_row_depends_on_neither_batch_nor_chunks(target: Target, bits: int, window: int) -> None:
    """Two segments, taken in turn by the prefill's tile and by a decode's, and split among programs."""
    harness = target.harness()
    layout = CacheLayout(1, 1, 32, target.dtype, bits)
    qkv, other = harness.activations(196, layout.qkv_width), harness.activations(9, layout.qkv_width)
    [whole] = harness.attend(layout, [qkv], [[196]], AttentionParams(window))
    for padding in (0, 1024 if target.device == "cuda" else 3):
        _, chunked = harness.attend(
            layout, [other, qkv], [[7, 31], [1, 1], [1, 159], [0, 1], [0, 3], [0, 1]], AttentionParams(window), padding
        )
        assert torch.equal(whole, chunked)


@on_main_targets
def test_the_spare_tile(target: Target) -> None:
    target.check(lambda t: t.attention(CacheLayout(2, 1, 32, target.dtype, 4), MIXED_STEPS), spare=True)


@on_main_targets
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("column", [40, 70], ids=["key", "value"])
def test_nan_survives_quantizing_and_stays_in_its_sequence(target: Target, column: int) -> None:
    harness = target.harness()
    layout = CacheLayout(1, 1, 32, target.dtype, bits=4)
    poisoned, healthy = harness.activations(33, layout.qkv_width), harness.activations(5, layout.qkv_width)
    poisoned[20, column] = torch.nan
    poisoned, healthy = harness.attend(layout, [poisoned, healthy], [[32, 4], [1, 1]])
    assert poisoned[-1].isnan().any()
    assert healthy.isfinite().all()


@on_main_targets
def test_padding_spans_are_skipped(target: Target) -> None:
    harness = target.harness()
    layout = CacheLayout(1, 1, 32, target.dtype, bits=4)
    cache = torch.full((2, 1, layout.block_bytes), 255, dtype=torch.uint8, device=target.device)
    padding = Span(row=0, rows=0, position=PAGE, history=0, raw=1, sinks=1)
    batch = Batch(int32(harness, [padding, Span(1, 1, 0, 0, 0, 0), padding]), int32(harness, [0, 1]), decodes=2)
    qkv = harness.activations(3, layout.qkv_width)
    harness.kernels.cache_write(qkv, cache, layout, batch)
    assert torch.equal(harness.kernels.attention(qkv, cache, layout, batch, AttentionParams())[1], qkv[1, -32:])
    assert (cache[1] == 255).all()


@on_main_targets
def test_mismatched_caches_are_refused(target: Target) -> None:
    harness = target.harness()
    layout = CacheLayout(1, 1, 32, target.dtype)
    cache = torch.zeros((1, 1, layout.block_bytes), dtype=torch.uint8, device=target.device)
    batch = Batch(int32(harness, [Span(0, 1, 0, 0, 0, 0)]), int32(harness, [0]), decodes=1)
    qkv = harness.activations(1, layout.qkv_width)
    with pytest.raises(ValueError, match="cache must be"):
        harness.kernels.cache_write(qkv, cache, replace(layout, bits=4), batch)
    with pytest.raises(ValueError, match="spans must be"):
        harness.kernels.attention(qkv, cache, layout, replace(batch, spans=batch.spans.long()), AttentionParams())


@on_gpu
@pytest.mark.parametrize("bits", [0, 8, 4])
@pytest.mark.parametrize(("heads", "kv_heads", "head_size"), [(14, 2, 64), (32, 8, 128)])
def test_real_shapes(target: Target, heads: int, kv_heads: int, head_size: int, bits: int) -> None:
    layout = CacheLayout(heads, kv_heads, head_size, target.dtype, bits)
    target.check(lambda t: t.attention(layout, [[2047, 5, 300], [1, 1, 200], [1, 1, 1], [1, 0, 0]]))


@on_gpu
def test_blocks_beyond_four_gibibytes(target: Target) -> None:
    layout = CacheLayout(2, 2, 128, target.dtype, bits=4)
    if torch.cuda.mem_get_info()[0] < 10 << 30:
        pytest.skip("needs 10 GiB of free GPU memory")

    def attend(first_block: int) -> Tensor:
        harness = target.harness()
        cache = torch.empty((first_block + 18, 2, layout.block_bytes), dtype=torch.uint8, device=target.device)
        spans = [Span(0, PAGE, 0, 0, 1, first_block + 1), Span(PAGE, 2, PAGE, 0, 17, first_block + 1)]
        batch = Batch(int32(harness, spans), int32(harness, range(first_block, first_block + 18)), decodes=0)
        qkv = harness.activations(PAGE + 2, layout.qkv_width)
        harness.kernels.cache_write(qkv, cache, layout, batch)
        return harness.kernels.attention(qkv, cache, layout, batch, AttentionParams())

    assert torch.equal(attend((9 << 30) // (2 * layout.block_bytes)), attend(0))
