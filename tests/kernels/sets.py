"""Runs a test on each kernel set. It takes `make_harness`, which gives a harness of that set."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import pytest
import torch
from torch import Tensor

from nbinfer_kernels import cpu, plain, reference
from nbinfer_kernels.trials import relative_error
from tests.kernels.harness import Harness

TOLERANCES = {torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}


def _plain(device: str, dtype: torch.dtype) -> Harness:
    return Harness(plain.kernel_set(dtype=dtype, device=torch.device(device), deterministic=True), device)


def _c(isa: str) -> Harness:
    return Harness(cpu.kernel_set(exact=True, threads=2, isa=isa))


def _triton(device: str, dtype: torch.dtype) -> Harness:
    from tests.kernels.cuda.targets import Target  # skips the test if there is no Triton

    return Target(device, dtype).harness(deterministic=True)


_DETERMINISTIC = [
    pytest.param(partial(_plain, "cpu", torch.float32), id="plain"),
    *(pytest.param(partial(_c, isa), id=isa) for isa in cpu.instruction_sets()),
    pytest.param(partial(_triton, "cpu", torch.float16), id="interpreter", marks=pytest.mark.slow),
    pytest.param(partial(_plain, "cuda", torch.float16), id="plain-gpu", marks=pytest.mark.gpu),
    *(pytest.param(partial(_triton, "cuda", dtype), id=f"gpu-{dtype}", marks=pytest.mark.gpu) for dtype in TOLERANCES),
]
on_deterministic_sets = pytest.mark.parametrize("make_harness", _DETERMINISTIC)
on_every_set = pytest.mark.parametrize(
    "make_harness",
    [pytest.param(lambda: Harness(reference.kernel_set(torch.float16)), id="reference"), *_DETERMINISTIC],
)


def assert_matches_reference(harness: Harness, trial: Callable[[Harness], Tensor]) -> None:
    dtype = harness.kernels.dtype
    expected = trial(replace(harness, kernels=reference.kernel_set(dtype), device="cpu"))
    actual = trial(harness).cpu()
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    assert relative_error(actual, expected) < TOLERANCES[dtype]
