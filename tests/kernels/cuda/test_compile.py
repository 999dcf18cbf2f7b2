"""What the interpreter cannot show: that the kernels compile for real GPUs, fit them, and use them well."""

from __future__ import annotations

import json
import os
import subprocess
import sys
from collections import defaultdict
from pathlib import Path
from types import SimpleNamespace

import pytest

pytest.importorskip("triton")
pytestmark = pytest.mark.slow

SHARED_BYTES = {75: 64 << 10, 80: 163 << 10, 86: 99 << 10, 89: 99 << 10, 90: 227 << 10, 100: 227 << 10, 120: 99 << 10}
MULTIPLYING = {"_matmul_kernel", "_attention_kernel"}
OLDEST = Path(sys.prefix) / "oldest-triton"  # `make test` puts Colab's version there


@pytest.fixture(scope="module", params=["installed", "oldest"])
def path(request: pytest.FixtureRequest) -> str:
    if request.param == "oldest" and not OLDEST.exists():
        pytest.skip("`make test` installs the oldest supported Triton")
    return os.pathsep.join([str(OLDEST)] * (request.param == "oldest") + sys.path)


@pytest.fixture(scope="module", params=SHARED_BYTES, ids="sm_{}".format)
def capability(request: pytest.FixtureRequest) -> int:
    return request.param


@pytest.fixture(scope="module")
def variants(capability: int, path: str) -> list[SimpleNamespace]:
    """Each has the fields of `compiler.Variant`."""
    result = subprocess.run(
        [sys.executable, "-m", "tests.kernels.cuda.compiler", str(capability)],
        cwd=Path(__file__).parents[3],
        env={**os.environ, "TRITON_INTERPRET": "0", "PYTHONPATH": path},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    found = [SimpleNamespace(**json.loads(line)) for line in result.stdout.splitlines()]
    assert {"_matmul_kernel", "_attention_kernel", "_cache_write_kernel"} <= {v.kernel for v in found}
    return found


def test_shared_memory_fits(variants: list[SimpleNamespace], capability: int) -> None:
    assert [v for v in variants if v.shared_bytes > SHARED_BYTES[capability]] == []


def test_registers_hardly_spill(variants: list[SimpleNamespace]) -> None:
    def allowed(variant: SimpleNamespace) -> int:
        """Large heads need more, above all without tensor cores."""
        by_head_size = {512: 144} if variant.tensor_cores else {256: 256, 128: 48}
        return next((most for size, most in by_head_size.items() if f" {size} " in variant.workload), 32)

    assert [v for v in variants if v.spilled_bytes > allowed(v)] == []


def test_16_bit_products_use_tensor_cores_and_load_ahead(variants: list[SimpleNamespace], capability: int) -> None:
    if capability < 80:
        pytest.skip("Triton does not use this GPU's tensor cores")
    products = [v for v in variants if v.kernel in MULTIPLYING and "float32" not in v.workload]
    assert [
        v for v in products if v.tile_rows > 1 and not (v.tensor_cores and (v.early_loads or "spare" in v.workload))
    ] == []


def test_decoding_takes_few_instructions_for_each_int4_weight(variants: list[SimpleNamespace]) -> None:
    def allowed(variant: SimpleNamespace) -> float:
        # A deterministic loop also holds the branch that ends a segment, which few of its turns take.
        return 5.5 if not variant.tensor_cores else 3.3 if "deterministic" in variant.workload else 2.8

    counted = [v for v in variants if v.instructions_per_weight and v.tile_rows <= (16 if v.tensor_cores else 1)]
    assert [v for v in counted if not 1.5 < v.instructions_per_weight < allowed(v)] == []


def test_nothing_is_rounded_to_tf32(variants: list[SimpleNamespace]) -> None:
    assert [v for v in variants if v.tf32] == []


def test_products_load_16_bytes_at_once(variants: list[SimpleNamespace]) -> None:
    assert [v for v in variants if v.kernel in MULTIPLYING and not v.wide_loads] == []


def test_nothing_compiles_after_the_warm_up(variants: list[SimpleNamespace]) -> None:
    assert [v for v in variants if v.after_warm_up] == []


def test_no_product_is_asynchronous(variants: list[SimpleNamespace]) -> None:
    """Triton 3.6 overwrites the registers that such a product reads its dequantized weights from."""
    assert [v for v in variants if v.asynchronous_products] == []


def test_the_tiles_of_a_deterministic_operation_add_in_one_order(variants: list[SimpleNamespace]) -> None:
    """An operand's width is how many consecutive inputs a thread holds, and so which ones an instruction sums."""
    orders = defaultdict(set)
    for v in variants:
        if v.kernel in MULTIPLYING and "deterministic" in v.workload:
            orders[v.workload].add((v.tensor_cores, *v.operand_widths))
    assert {workload: found for workload, found in orders.items() if len(found) > 1} == {}
