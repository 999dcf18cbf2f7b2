"""The start-up check catches a kernel that runs but is wrong."""

from dataclasses import replace

import pytest

from nbinfer_engine.failures import BrokenKernel
from nbinfer_kernels import cpu
from nbinfer_kernels.weights import CodebookWeight, FloatWeight, Fp8Weight, QuantWeight
from tests.engine.harness import LocalEngine
from tests.support import DATA, GPTQ


def wrong_linear(kind, change):
    return lambda own: {"linear": lambda weight: own.linear(change(weight) if isinstance(weight, kind) else weight)}


MISTAKES = {
    "quant_linear": wrong_linear(QuantWeight, lambda weight: replace(weight, zeros=weight.zeros - 1)),
    "float_linear": wrong_linear(FloatWeight, lambda weight: FloatWeight(weight.values.roll(1, 1))),
    "fp8_linear": wrong_linear(Fp8Weight, lambda weight: replace(weight, scales=weight.scales * 2)),
    "codebook_linear": wrong_linear(CodebookWeight, lambda weight: replace(weight, codes=weight.codes ^ 1)),
    "grouped_linear": lambda own: {"grouped": lambda weights, columns: own.grouped(weights[::-1], columns)},
    "best_outputs": lambda own: {"best": lambda weight: own.best(FloatWeight(weight.values.roll(1, 0)))},
    "add_norm": lambda own: {"add_norm": lambda x, residual, *rest: own.add_norm(x, residual.clone(), *rest)},
    "rope": lambda own: {"rope": lambda qkv, rotation, *rest: own.rope(qkv, rotation.abs(), *rest)},
    "silu_mul": lambda own: {"silu_mul": lambda x: own.silu_mul(x.flip(1))},
    "attention": lambda own: {"attention": lambda *arguments: own.attention(*arguments[:-1], 50)},
}
MODELS = {"fp8_linear": "llama-fp8", "codebook_linear": "qwen2-vptq", "grouped_linear": "mixtral-awq"}


@pytest.mark.parametrize("kernel", MISTAKES)
def test_a_wrong_kernel_is_named(monkeypatch, kernel):
    own = cpu.kernel_set(exact=False, threads=1)
    monkeypatch.setattr(cpu, "kernel_set", lambda **options: replace(own, **MISTAKES[kernel](own)))
    with pytest.raises(BrokenKernel, match=f"{kernel} is off by"):
        LocalEngine(DATA / MODELS[kernel] if kernel in MODELS else GPTQ, quant_policy=4)
