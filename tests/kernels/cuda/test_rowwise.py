from __future__ import annotations

import pytest
import torch

from nbinfer_kernels import reference
from nbinfer_kernels.operations import ACTIVATIONS
from nbinfer_kernels.paging import CacheLayout
from tests.kernels.cuda.targets import Target, on_both_types


@on_both_types
@pytest.mark.parametrize("width", [8, 896, 5120])
def test_add_norm(target: Target, width: int) -> None:
    target.check(lambda t: t.add_norm(3, width))


@on_both_types
@pytest.mark.parametrize("normed", [False, True])
@pytest.mark.parametrize(("heads", "kv_heads", "head_size"), [(1, 1, 32), (6, 2, 80), (32, 8, 128), (2, 1, 256)])
def test_rope(target: Target, heads: int, kv_heads: int, head_size: int, normed: bool) -> None:
    target.check(lambda t: t.rope(3, CacheLayout(heads, kv_heads, head_size, target.dtype), normed))


@on_both_types
@pytest.mark.parametrize("width", [50, 4864])
@pytest.mark.parametrize("name", ACTIVATIONS)
@pytest.mark.filterwarnings("ignore:overflow encountered")
def test_activation(target: Target, name: str, width: int) -> None:
    target.check(lambda t: t.activate(name, 3, width))


@on_both_types
@pytest.mark.filterwarnings("ignore:overflow encountered")
@pytest.mark.parametrize("name", ACTIVATIONS)
def test_an_activation_survives_extreme_gates(target: Target, name: str) -> None:
    gate_up = torch.tensor([[-1024.0, 1024.0, 2.0, 2.0]], dtype=target.dtype, device=target.device)
    torch.testing.assert_close(target.harness().kernels.functions[name](gate_up), reference.activate(name, gate_up))
