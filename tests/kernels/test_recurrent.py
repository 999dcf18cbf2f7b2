"""The convolution and the delta rule: the reference against torch and transformers, and each set against it."""

import random
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from nbinfer_kernels import cpu, reference
from nbinfer_kernels.cpu.recorded_step import RecordedStep
from nbinfer_kernels.interface import DeltaParams
from nbinfer_kernels.paging import DeltaShape, Segment
from nbinfer_kernels.trials import EPS
from tests.kernels.harness import Harness
from tests.kernels.sets import assert_matches_reference, on_deterministic_sets, on_every_set

RECURRENCES = {
    "conv": lambda harness: harness.causal_conv(531, 4, bias=True, silu=True),
    "delta": lambda harness: harness.gated_delta_rule(DeltaShape(1, 2, 12, 21)),
}
OTHER_SHAPES = {
    "short conv": lambda harness: harness.causal_conv(64, 3, bias=False, silu=False),
    "conv of many taps": lambda harness: harness.causal_conv(5, 11, bias=False, silu=False),
    "delta in strips": lambda harness: harness.gated_delta_rule(DeltaShape(2, 2, 128, 9)),
}
on_both = pytest.mark.parametrize("kind", RECURRENCES)


def segments_of(harness, *segments):
    return torch.tensor(segments, dtype=torch.int32, device=harness.device)


def empty_states(harness, recurrence, slots):
    return torch.full((slots, recurrence.state_size), torch.nan, device=harness.device)


def test_the_reference_convolves_as_torch_does():
    harness = Harness(reference.kernel_set())
    x, weight, bias = harness.normal(9, 6), harness.normal(4, 6), harness.normal(6)
    y = reference.causal_conv(x, weight, bias, torch.empty(1, 18), segments_of(harness, (0, 9, -1, 0)), True)
    torch.testing.assert_close(y, F.silu(F.conv1d(x.T, weight.T[:, None], bias, padding=3, groups=6)[:, :9]).T)


@pytest.mark.slow
def test_the_reference_is_the_delta_rule_of_transformers():
    modeling = pytest.importorskip("transformers.models.qwen3_5.modeling_qwen3_5")
    harness, shape = Harness(reference.kernel_set()), DeltaShape(2, 4, 8, 12)
    qkv, gates = harness.normal(20, shape.qkv_width), harness.normal(20, shape.gates_width)
    params = DeltaParams(*shape, harness.normal(4), harness.normal(4), torch.ones(12), EPS)
    states, segments = torch.empty(1, shape.state_size), segments_of(harness, (0, 20, -1, 0))
    (q, k, v), (z, b, a) = qkv[None].split([16, 16, 48], dim=2), gates[None].split([48, 4, 4], dim=2)
    q, k = (each.view(1, 20, 2, 8).repeat_interleave(2, dim=2) for each in (q, k))
    g = -params.a_log.exp() * F.softplus(a + params.dt_bias)
    read, _ = modeling.torch_recurrent_gated_delta_rule(
        q, k, v.view(1, 20, 4, 12), g, b.sigmoid(), None, False, use_qk_l2norm_in_kernel=True
    )
    expected = modeling.Qwen3_5RMSNormGated(12, EPS)(read, z.view_as(read)).view(20, -1)
    torch.testing.assert_close(reference.gated_delta_rule(qkv, gates, params, states, segments), expected)


@on_deterministic_sets
@pytest.mark.parametrize("kind", RECURRENCES | OTHER_SHAPES)
def test_against_the_reference(make_harness, kind):
    def trial(harness):
        recurrence = (RECURRENCES | OTHER_SHAPES)[kind](harness)
        sequences = [harness.activations(length, recurrence.width) for length in (13, 3)]
        return torch.cat(harness.recur(recurrence, sequences, [[1, 2], [10, 0], [1, 1], [1, 0]]))

    assert_matches_reference(make_harness(), trial)


@on_deterministic_sets
@on_both
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_row_depends_on_neither_its_batch_nor_the_cut(make_harness, kind):
    harness, draw = make_harness(), random.Random(1)
    recurrence = RECURRENCES[kind](harness)
    x, poisoned = harness.activations(40, recurrence.width), harness.activations(4, recurrence.width)
    poisoned[1] = torch.nan
    [whole] = harness.recur(recurrence, [x], [[40]])
    cuts = sorted(draw.sample(range(2, 40), 2))
    counts = [1, cuts[0] - 1, cuts[1] - cuts[0], 40 - cuts[1]]
    sick, chunked = harness.recur(recurrence, [poisoned, x], [[1, count] for count in counts])
    assert torch.equal(whole, chunked)
    assert sick.isnan().all(dim=1).tolist() == [False, True, True, True]


@on_every_set
@on_both
def test_a_shared_source_is_kept_and_padding_is_skipped(make_harness, kind):
    harness = make_harness()
    recurrence = RECURRENCES[kind](harness)
    x, states = harness.activations(5, recurrence.width), empty_states(harness, recurrence, 4)
    recurrence.apply(x, states, segments_of(harness, Segment(0, 3, -1, 1)))
    saved, padding = states[1].clone(), Segment(-7, 0, 2**30, 0)
    forks = segments_of(harness, padding, Segment(2, 2, 1, 3), Segment(0, 2, 1, 2))
    y = recurrence.apply(x[3:].repeat(2, 1), states, forks)
    assert torch.equal(states[1], saved) and states[0].isnan().all()
    assert torch.equal(states[2], states[3]) and torch.equal(y[:2], y[2:])
    torch.testing.assert_close(y[:2], harness.recur(recurrence, [x], [[5]])[0][3:])


@pytest.mark.parametrize("isa", cpu.instruction_sets())
def test_real_heads_on_any_number_of_threads(isa):
    def trial(harness):
        recurrence = harness.gated_delta_rule(DeltaShape(2, 4, 128, 128))
        return harness.recur(recurrence, [harness.activations(70, recurrence.width)], [[69], [1]])[0]

    alone, shared = (Harness(cpu.kernel_set(exact=True, threads=threads, isa=isa)) for threads in (1, 3))
    assert torch.equal(trial(replace(alone)), trial(shared))
    assert_matches_reference(alone, trial)


@on_both
def test_a_recorded_step_follows_its_segments(kind):
    harness = Harness(cpu.kernel_set(exact=True, threads=1))
    recurrence = RECURRENCES[kind](harness)
    x, states = harness.activations(6, recurrence.width), empty_states(harness, recurrence, 2)
    row, segments = x[:1].clone(), segments_of(harness, Segment(0, 0, 0, 0))
    step = RecordedStep(lambda: recurrence.apply(row, states, segments))
    assert step.replayable
    for token, expected in enumerate(harness.recur(recurrence, [x], [[6]])[0]):
        row[0], segments[0] = x[token], torch.tensor(Segment(0, 1, (token - 1) % 2 if token else -1, token % 2))
        assert step.replay() and torch.equal(step.result[0], expected)


@on_both
@pytest.mark.parametrize(
    "change", [{"row": 1}, {"rows": -1}, {"source": -2}, {"source": 2}, {"target": -1}, {"target": 2}], ids=str
)
def test_c_refuses_a_segment_that_points_outside(kind, change):
    harness = Harness(cpu.kernel_set(exact=True, threads=1))
    recurrence = RECURRENCES[kind](harness)
    x, segments = harness.activations(2, recurrence.width), segments_of(harness, Segment(0, 2, 0, 1)._replace(**change))
    with pytest.raises(ValueError, match="A segment points outside"):
        recurrence.apply(x, empty_states(harness, recurrence, 2), segments)
    with pytest.raises(ValueError, match="states must be"):
        recurrence.apply(x, empty_states(harness, recurrence, 2)[:, 1:], segments)
