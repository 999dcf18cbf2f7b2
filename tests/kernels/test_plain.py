"""The plain torch kernels against the reference. They are the same code on a CPU and on a GPU."""

from dataclasses import replace
from operator import methodcaller

import pytest
import torch

from nbinfer_kernels import plain, reference
from nbinfer_kernels.operations import ACTIVATIONS
from nbinfer_kernels.paging import AttentionParams, CacheLayout
from nbinfer_kernels.trials import relative_error
from tests.kernels.harness import Harness

TOLERANCES = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1.5e-2}
WEIGHTS = {
    "float": lambda t: t.float_weight(70, 96, t.kernels.dtype, bias=True),
    "float16 in storage": lambda t: t.float_weight(70, 96, torch.float16),
    "int4, a short last group": lambda t: t.quant_weight(71, 160, 4, 64, bias=True),
    "int4, one group": lambda t: t.quant_weight(1, 96, 4, 128),
    "int8": lambda t: t.quant_weight(33, 96, 8, 32),
    "fp8": lambda t: t.fp8_weight(70, 96, 64, bias=True),
    "codebook": lambda t: t.codebook_weight(130, 45, 6, 256, 32, bias=True),
}
STEPS = [[200, 1, 31], [1, 40, 1], [1, 1, 1], [27, 0, 64]]


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return torch.device(request.param)


@pytest.fixture(params=TOLERANCES, ids=str)
def kernels(request, device):
    if request.param == torch.bfloat16 and device.type == "cuda" and torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("this GPU has no bfloat16")
    return plain.kernel_set(dtype=request.param, device=device, deterministic=True)


def check(kernels, device, trial):
    actual, expected = (
        trial(Harness(kernels, device)).cpu(),
        trial(Harness(reference.kernel_set(kernels.dtype))),
    )
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype) and actual.is_contiguous()
    assert relative_error(actual, expected, expected.float().norm(dim=1).mean()) < TOLERANCES[kernels.dtype]


@pytest.mark.parametrize("kind", WEIGHTS)
def test_linear_in_slices(kernels, device, kind, monkeypatch):
    monkeypatch.setattr(plain.linear, "_SMALL_SLICE", 32 * 96)
    monkeypatch.setattr(plain.linear, "GPU_SLICE", 32 * 96)
    check(kernels, device, lambda t: t.linear(WEIGHTS[kind](t), [1, 16, 130]))


@pytest.mark.parametrize(("kind", "width"), [("float", 0), ("int8", 50), ("fp8", 0)])
def test_experts(kernels, device, kind, width):
    check(kernels, device, lambda t: t.grouped(WEIGHTS[kind], 5, [1, 40], 2, width))


def test_rowwise(kernels, device):
    check(kernels, device, lambda t: t.add_norm(5, 100))
    for name in ACTIVATIONS:
        check(kernels, device, methodcaller("activate", name, 5, 100))
    check(kernels, device, lambda t: t.rope(5, CacheLayout(6, 2, 80, kernels.dtype), normed=True))


@pytest.mark.parametrize(("bits", "window"), [(0, 0), (0, 1), (0, 70), (8, 0), (4, 0), (4, 40)])
@pytest.mark.parametrize("deterministic", [True, False])
def test_attention(kernels, device, bits, window, deterministic):
    kernels = plain.kernel_set(dtype=kernels.dtype, device=device, deterministic=deterministic)
    layout = CacheLayout(6, 2, 48, torch.float16 if bits and kernels.dtype == torch.float32 else kernels.dtype, bits)
    check(kernels, device, lambda t: t.attention(layout, STEPS, window))


def test_long_contexts_are_gathered_in_turns(device, monkeypatch):
    monkeypatch.setattr(plain.attention, "_GATHERED_AT_ONCE", 1 << 16)
    kernels = plain.kernel_set(dtype=torch.float32, device=device, deterministic=True)
    check(kernels, device, lambda t: t.attention(CacheLayout(2, 1, 32, torch.float32), [[700, 40], [1, 1]]))


@pytest.mark.parametrize("kind", WEIGHTS)
def test_a_product_does_not_depend_on_its_batch(kernels, device, kind):
    harness = Harness(kernels, device)
    linear = kernels.linear(weight := WEIGHTS[kind](harness))
    x = harness.activations(270, weight.shape[1])
    x[1] = torch.nan
    together = linear(x)
    assert together[1].isnan().all()
    for rows in (slice(0, 1), slice(7, 40), slice(269, 270)):
        assert torch.equal(linear(x[rows].clone()), together[rows])


@pytest.mark.parametrize(("bits", "window"), [(0, 0), (0, 50), (4, 0)])
def test_attention_depends_on_neither_batch_nor_chunks(kernels, device, bits, window):
    harness, layout = Harness(kernels, device), CacheLayout(3, 1, 32, kernels.dtype, bits)
    layout = replace(layout, dtype=torch.float16) if bits and kernels.dtype == torch.float32 else layout
    qkv, other = harness.activations(300, layout.qkv_width), harness.activations(9, layout.qkv_width)
    other[3] = torch.nan
    [whole] = harness.attend(layout, [qkv], [[300]], AttentionParams(window))
    _, chunked = harness.attend(
        layout, [other, qkv], [[7, 31], [1, 1], [1, 223], [0, 1], [0, 43], [0, 1]], AttentionParams(window)
    )
    assert torch.equal(whole, chunked)
