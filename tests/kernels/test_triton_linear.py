from __future__ import annotations

from dataclasses import replace

import pytest
import torch
from torch import Tensor

from nbinfer_kernels.trials import Trials
from nbinfer_kernels.weights import Weight
from tests.kernels.triton_targets import Target, on_every_target, on_gpu, on_main_targets, ordered_dots


def multiply(trials: Trials, weight: Weight, rows: int) -> Tensor:
    return trials.kernels.linear(weight)(trials.activations(rows, weight.shape[1]))


@on_every_target
@pytest.mark.parametrize(
    ("outputs", "inputs", "bits", "group_size"),
    [(64, 32, 4, 32), (70, 416, 4, 128), (3, 320, 4, 64), (260, 160, 4, 96), (33, 288, 8, 32), (64, 224, 8, 256)],
)
def test_quantized_formats(target: Target, outputs: int, inputs: int, bits: int, group_size: int) -> None:
    target.check(lambda t: multiply(t, t.quant_weight(outputs, inputs, bits, group_size, bias=bits == 4), rows=2))


@on_every_target
@pytest.mark.parametrize("rows", [1, 5, 40, 257])
def test_quantized_row_counts(target: Target, rows: int) -> None:
    target.check(lambda t: multiply(t, t.quant_weight(70, 416, 4, 64, bias=True), rows))


@on_main_targets
@pytest.mark.parametrize(("bits", "bias"), [(4, True), (8, False)])
def test_widening_in_parts(target: Target, bits: int, bias: bool, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setattr("nbinfer_kernels.cuda.quant_linear._WIDENED_AT_ONCE", 128 * 96)
    target.check(lambda t: multiply(t, t.quant_weight(300, 96, bits, 32, bias), rows=300))


@on_every_target
@pytest.mark.parametrize("bits", [4, 8])
def test_every_code_is_widened_exactly(target: Target, bits: int) -> None:
    trials = target.trials()
    weight = trials.quant_weight(64, 128, bits, 128)
    weight = replace(weight, scales=torch.ones_like(weight.scales), zeros=torch.zeros_like(weight.zeros))
    identity = torch.eye(128, dtype=target.dtype, device=target.device)
    assert torch.equal(trials.kernels.linear(weight)(identity).T, weight.codes.to(target.dtype))


@on_every_target
@pytest.mark.parametrize("deterministic", [False, True])
def test_float_weights(target: Target, deterministic: bool) -> None:
    for stored in [torch.float16, torch.bfloat16, torch.float32] if target.dtype == torch.float32 else [target.dtype]:
        target.check(lambda t, d=stored: multiply(t, t.float_weight(70, 300, d, bias=True), 35), deterministic)
        target.check(lambda t, d=stored: multiply(t, t.float_weight(300, 24, d), 1), deterministic)


@on_every_target
@pytest.mark.parametrize("quantized", [False, True])
@ordered_dots()
def test_a_row_does_not_depend_on_its_batch(target: Target, quantized: bool) -> None:
    trials = target.trials(deterministic=True)
    weight = trials.quant_weight(40, 384, 4, 128) if quantized else trials.float_weight(40, 200, target.dtype)
    linear = trials.kernels.linear(weight)
    x = trials.activations(270, weight.shape[1])
    x[1] = torch.nan
    together = linear(x)
    assert together[1].isnan().all()
    for rows in (slice(0, 1), slice(7, 47), slice(269, 270)):
        assert torch.equal(linear(x[rows]), together[rows])


@on_main_targets
def test_bad_operands_are_refused(target: Target) -> None:
    trials = target.trials()
    linear = trials.kernels.linear(trials.quant_weight(8, 64, 4, 32))
    for x in (trials.activations(2, 32), trials.activations(2, 128)[:, ::2], trials.activations(2, 64).double()):
        with pytest.raises(ValueError, match="x must be a contiguous"):
            linear(x)
    with pytest.raises(ValueError, match="48 inputs"):
        trials.kernels.linear(trials.quant_weight(8, 48, 4, 32))
    assert linear(trials.activations(0, 64)).shape == (0, 8)


@on_gpu
@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize(("outputs", "inputs"), [(1152, 896), (896, 4864), (28672, 4096)])
def test_real_shapes(target: Target, outputs: int, inputs: int, deterministic: bool) -> None:
    def trial(trials: Trials) -> Tensor:
        linear = trials.kernels.linear(trials.quant_weight(outputs, inputs, 4, 128, bias=True))
        return torch.cat([linear(trials.activations(rows, inputs)) for rows in (1, 16, 100, 300)])

    target.check(trial, deterministic)
