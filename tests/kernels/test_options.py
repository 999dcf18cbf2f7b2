"""The options of `add_norm`, `rope`, `attention` and experts, in every set, against formulas or the reference."""

from dataclasses import replace

import pytest
import torch

from nbinfer_kernels import cpu, reference
from nbinfer_kernels.operations import ACTIVATIONS, Trial
from nbinfer_kernels.paging import AttentionParams, CacheLayout
from nbinfer_kernels.trials import EPS, error_limit, largest_error, relative_error
from tests.kernels.harness import Harness
from tests.kernels.sets import TOLERANCES, assert_matches_reference, on_deterministic_sets, on_every_set

LAYOUT = CacheLayout(4, 2, 32, torch.float16)


def rms_norm(x):
    return x / (x.square().mean(-1, keepdim=True) + EPS).sqrt()


def test_the_reference_caps_scaled_scores_and_adds_the_sink():
    harness, layout = Harness(reference.kernel_set()), replace(LAYOUT, dtype=torch.float32)
    qkv, sinks = harness.activations(40, layout.qkv_width), harness.normal(4)
    [attended] = harness.attend(layout, [qkv], [[39], [1]], AttentionParams(5, 0.5, 2.0), sinks=sinks)
    heads = qkv.view(40, 8, 32)
    for head in range(4):
        weights = (2 * torch.tanh(heads[-5:, 4 + head // 2] @ heads[-1, head] * 0.5 / 2)).exp()
        expected = weights @ heads[-5:, 6 + head // 2] / (weights.sum() + sinks[head].exp())
        torch.testing.assert_close(attended[-1].view(4, 32)[head], expected)


@on_every_set
@pytest.mark.parametrize(
    ("bits", "params", "sinks"),
    [
        (0, AttentionParams(20, 0.3), True),
        (0, AttentionParams(softcap=2.0), False),
        (4, AttentionParams(0, 0.1, 1.0), True),
    ],
)
def test_attention(make_harness, bits, params, sinks):

    def trial(harness):
        layout = CacheLayout(2, 1, 32, harness.kernels.dtype, bits)
        qkv, logits = harness.activations(66, layout.qkv_width), harness.normal(2) * 3 if sinks else None
        return harness.attend(layout, [qkv], [[65], [1]], params, sinks=logits)[0]

    assert_matches_reference(make_harness(), trial)


@on_every_set
@pytest.mark.parametrize("window", [0, 5, 45])
def test_an_image_sees_itself_and_its_rows_keep_their_windows(make_harness, window):
    harness, image = make_harness(), range(60, 68)
    layout = CacheLayout(1, 1, 16, harness.kernels.dtype)
    qkv = harness.activations(70, layout.qkv_width)
    [attended] = harness.attend(layout, [qkv], [[58], [12]], AttentionParams(window), image=image)
    queries, keys, values = qkv.float().split(16, dim=1)
    for position in range(58, 70):
        seen = slice(max(0, position + 1 - window) if window else 0, image.stop if position in image else position + 1)
        expected = (keys[seen] @ queries[position] / 4).softmax(0) @ values[seen]
        assert relative_error(attended[position], expected) < TOLERANCES[qkv.dtype]


@pytest.mark.parametrize("isa", cpu.instruction_sets())
@pytest.mark.parametrize(("bits", "exact"), [(0, True), (8, True), (4, False)])
def test_the_rows_of_an_image_may_come_in_any_order(isa, bits, exact):
    """In order, the C kernels take them together."""
    kernels, layout = cpu.kernel_set(exact=exact, threads=2, isa=isa), replace(LAYOUT, bits=bits)

    def backwards(qkv, cache, layout, batch, *rest):
        flipped = replace(batch, spans=batch.spans.flip(0), lookahead=batch.lookahead.flip(0))
        return kernels.attention(qkv, cache, layout, flipped, *rest)

    trial = Trial("attention", layout=layout, params=AttentionParams(100, softcap=3.0), sinks=True, lookahead=True)
    expected = Harness(reference.kernel_set(), thorough=False).run(trial)[0]
    results = Harness(kernels).run(trial) + Harness(kernels.with_functions(attention=backwards)).run(trial)
    assert all(result.equal(results[0]) for result in results)
    assert largest_error(results, expected) < error_limit(kernels, trial)


@on_deterministic_sets
@pytest.mark.parametrize(("bits", "window"), [(0, 33), (4, 8)])
def test_pages_before_the_window_are_not_read(make_harness, bits, window):
    """The harness puts NaN in their place. Each later step starts just after a page has left the window."""
    harness, steps = make_harness(), [[31 + window], [1], [31], [2]]
    layout = CacheLayout(1, 1, 16, harness.kernels.dtype, bits)
    assert_matches_reference(harness, lambda each: each.attention(layout, steps, window))


@on_every_set
def test_a_post_norm_may_exceed_float16(make_harness):
    harness = make_harness()
    x, residual, weight = harness.activations(3, 100), harness.normal(3, 100), harness.normal(100)
    post_weight = harness.normal(100) * 1e6
    expected = (residual + rms_norm(x.float()) * post_weight) * 0.5
    normed = harness.kernels.add_norm(x, residual, weight, EPS, post_weight, 0.5)
    torch.testing.assert_close(residual, expected)
    torch.testing.assert_close(normed, (rms_norm(expected) * weight).to(harness.kernels.dtype))


@on_every_set
def test_without_a_weight_the_result_is_a_copy_of_the_residual(make_harness):
    harness = make_harness()
    x, residual = harness.normal(3, 100), harness.normal(3, 100)
    expected = x + residual
    result = harness.kernels.add_norm(x, residual, None, EPS)
    assert torch.equal(residual, expected)
    residual.zero_()
    torch.testing.assert_close(result, expected.to(harness.kernels.dtype), rtol=0, atol=0)


@on_every_set
def test_values_are_normed_and_not_rotated(make_harness):
    harness = make_harness()
    qkv, norm, angles = (
        harness.activations(3, LAYOUT.qkv_width),
        harness.head_norms(LAYOUT, True),
        harness.normal(3, 16),
    )
    expected = harness.rope_of(qkv.clone(), angles, LAYOUT, norm[:6]).view(3, 8, 32)
    expected[:, 6:] = rms_norm(expected[:, 6:].float()) * norm[6:]
    torch.testing.assert_close(harness.rope_of(qkv, angles, LAYOUT, norm).view(3, 8, 32), expected)


@on_every_set
@pytest.mark.parametrize("operation", ["add_norm", "rope"])
def test_the_trials_of_the_norms(make_harness, operation):
    trial = Trial(operation, 100, LAYOUT, normed=True, values_normed=True)
    assert_matches_reference(replace(make_harness(), row_counts=(2,)), lambda harness: harness.run(trial)[0])


@on_every_set
def test_the_clamps_of_swiglu(make_harness):
    harness = make_harness()
    gate_up = torch.tensor([[9.0, -9, 1, 1, 2, 2, 9, -9]]).to(harness.device, harness.kernels.dtype)
    gate, up = torch.tensor([[7.0, -9, 1, 1], [2, 2, 7, -7]])
    expected = gate * torch.sigmoid(1.702 * gate) * (up + 1)
    torch.testing.assert_close(harness.kernels.clamped_swiglu(gate_up)[0], expected.to(gate_up))


@on_every_set
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_nan_in_either_half_survives_each_activation(make_harness):
    harness = make_harness()
    gate_up = harness.activations(1, 6)
    gate_up[0, 0] = gate_up[0, 4] = torch.nan
    for name in ACTIVATIONS:
        assert harness.kernels.functions[name](gate_up).isnan().tolist() == [[True, True, False]], name


@on_every_set
@pytest.mark.parametrize("bits", [0, 4])
def test_each_expert_adds_its_own_bias(make_harness, bits):
    harness = make_harness()
    dtype = harness.kernels.dtype
    weights = [
        harness.quant_weight(40, 64, 4, 32, True) if bits else harness.float_weight(40, 64, dtype, True)
        for _ in range(3)
    ]
    choice = harness.choice(3, 3, 2)
    y = harness.kernels.grouped(weights, None)(harness.activations(3, 64).zero_(), choice)
    torch.testing.assert_close(y, torch.stack([weights[expert].bias for expert in choice.flatten()]).to(dtype))
