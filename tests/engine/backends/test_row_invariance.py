"""Under `RowInvariant`, torch gives a row the same bits wherever it stands."""

import random

import pytest
import torch
import torch.nn.functional as F

from nbinfer_engine.backends.transformers.invariance import Audit, RowInvariant


def matrix(x):
    return torch.randn(7, x.shape[-1], generator=torch.Generator().manual_seed(0))


OPERATIONS = {
    **{name: getattr(torch, name) for name in ("tanh", "sigmoid", "erf", "exp", "expm1", "sin", "cos")},
    **{name: getattr(F, name) for name in ("silu", "gelu", "softplus", "mish", "elu", "logsigmoid")},
    "tanh gelu": lambda x: F.gelu(x, approximate="tanh"),
    "silu in place": lambda x: [F.silu(y := x.clone(), inplace=True), y][1],
    "sigmoid in place": lambda x: [(y := x.clone()).sigmoid_(), y][1],
    "gated half": lambda x: F.silu(x[..., : x.shape[-1] // 2]) * x[..., -(x.shape[-1] // 2) :],
    "powers": lambda x: x**3 + x.abs().pow(0.3) + 2**x + (x.abs() + 1).log() / x.abs().sqrt(),
    "rms norm": lambda x: x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6),
    "norms": lambda x: F.layer_norm(x, x.shape[-1:]) + F.rms_norm(x, x.shape[-1:]) + F.normalize(x, dim=-1),
    "sums": lambda x: x.sum(dim=1) + x.var(-1, keepdim=True).mean(dim=1),
    "router": lambda x: F.linear(x, matrix(x)).softmax(-1).topk(2).values,
    "product": lambda x: x @ matrix(x).T,
}


@pytest.fixture(autouse=True)
def one_thread():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


def differences(operation):
    """Between rows within a batch and the same rows in a part of it, over random shapes."""
    chance, count = random.Random(0), 0
    for seed in range(40):
        rows, heads, width = chance.randint(1, 70), chance.choice([1, 3]), chance.choice([2, 7, 24, 50, 64, 200, 577])
        x = torch.randn(rows, heads, width, generator=torch.Generator().manual_seed(seed)) * 3
        first = chance.randrange(rows)
        part = slice(first, chance.choice([first + 1, rows]))
        count += not operation(x)[part].equal(operation(x[part].clone()))
    return count


@pytest.mark.parametrize("name", OPERATIONS)
def test_a_row_has_the_same_bits_in_any_batch_and_the_value_that_torch_gives(name):
    operation, x = OPERATIONS[name], torch.linspace(-3, 3, 150).view(5, 3, 10)
    with RowInvariant():
        assert differences(operation) == 0
    with Audit() as audit:
        result = operation(x)
    assert audit.uncovered <= {"randn"}
    torch.testing.assert_close(result, operation(x))


def test_without_it_some_do_not():
    assert any(map(differences, OPERATIONS.values()))


def test_an_audit_names_what_no_rule_covers_and_what_waits_for_the_device():
    x = torch.ones(3, 4)
    with Audit() as audit:
        x.sum(dim=0), x.mean(), x.pow(x), x.clone().atan_(), x[:, None] @ x[:, :, None], x.T.contiguous()
        assert audit.recordable
        x.max().item()
    assert audit.uncovered == {"sum", "mean", "pow", "atan", "matmul"} and not audit.recordable
