from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import pytest
import torch

from nbinfer_kernels.cuda.device import DeviceProperties
from nbinfer_kernels.weights import Fp8Weight, QuantWeight, Weight
from tests.kernels.cuda.targets import Target, on_both_types, on_every_target, on_gpu, on_main_targets, ordered_dots
from tests.kernels.harness import Harness

FORMATS: dict[str, Callable[[Harness, int, int], Weight]] = {
    "float": lambda t, outputs, inputs: t.float_weight(outputs, inputs, t.kernels.dtype, bias=True),
    "int4": lambda t, outputs, inputs: t.quant_weight(outputs, inputs, 4, 128, bias=True),
    "int8": lambda t, outputs, inputs: t.quant_weight(outputs, inputs, 8, 32),
    "fp8": lambda t, outputs, inputs: t.fp8_weight(outputs, inputs, 64, bias=True),
    "codebook": lambda t, outputs, inputs: t.codebook_weight(outputs, inputs, 6, 256, 32, bias=True),
}


@on_main_targets
@pytest.mark.parametrize(
    ("outputs", "inputs", "bits", "group_size"),
    [(64, 32, 4, 32), (70, 416, 4, 128), (3, 320, 4, 64), (130, 160, 4, 96), (33, 288, 8, 32), (64, 224, 8, 256)],
)
def test_integer_groups(target: Target, outputs: int, inputs: int, bits: int, group_size: int) -> None:
    target.check(lambda t: t.linear(t.quant_weight(outputs, inputs, bits, group_size, bias=bits == 4), [2]))


@on_main_targets
@pytest.mark.parametrize(
    ("outputs", "inputs", "length", "centroids", "residuals"),
    [(70, 45, 8, 65536, 65536), (61, 33, 12, 2048, 0), (50, 20, 20, 4096, 256), (9, 70, 1, 2, 0), (5, 3, 3, 1, 0)],
)
def test_codebooks(target: Target, outputs: int, inputs: int, length: int, centroids: int, residuals: int) -> None:
    target.check(lambda t: t.linear(t.codebook_weight(outputs, inputs, length, centroids, residuals), [1, 3]))


@on_every_target
@pytest.mark.parametrize("kind", ["int4", "fp8", "codebook"])
def test_every_way_of_multiplying(target: Target, kind: str) -> None:
    inputs = {"int4": 288, "fp8": 160, "codebook": 70}[kind]  # three steps, which are split in two
    target.check(lambda t: t.linear(FORMATS[kind](t, 40, inputs), [1, 9, 40, 257]))


@on_main_targets
@pytest.mark.parametrize("kind", ["int4", "int8", "codebook"])
def test_dequantizing_in_parts(target: Target, kind: str, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setattr("nbinfer_kernels.plain.linear.GPU_SLICE", 256 * 32)
    target.check(lambda t: t.linear(FORMATS[kind](t, 410, 32), [300]))


@on_both_types
@pytest.mark.parametrize("bits", [4, 8])
def test_every_integer_code_is_dequantized_exactly(target: Target, bits: int) -> None:
    harness = target.harness()
    weight = harness.quant_weight(64, 128, bits, 128)
    weight = replace(weight, scales=torch.ones_like(weight.scales), zeros=torch.zeros_like(weight.zeros))
    identity = torch.eye(128, dtype=target.dtype, device=target.device)
    assert torch.equal(harness.kernels.linear(weight)(identity).T, weight.codes.to(target.dtype))


@on_both_types
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_every_fp8_code_is_dequantized_exactly(target: Target) -> None:
    """Each in both bytes of a word. The last two outputs each hold a NaN."""
    finite = torch.tensor([code for code in range(256) if code & 0x7F != 0x7F] + [0, 0], dtype=torch.uint8)
    codes = torch.cat([finite, finite.roll(32), finite[:128]]).view(10, 64)
    codes[8, 3], codes[9, 40] = 0x7F, 0xFF
    values = codes.to(target.device).view(torch.float8_e4m3fn)
    linear = target.harness().kernels.linear(Fp8Weight(values, torch.ones(10, 1, device=target.device), 64))
    dequantized = linear(torch.eye(64, dtype=target.dtype, device=target.device)).T
    assert torch.equal(dequantized[:8], values[:8].to(target.dtype))
    assert dequantized[8:].isnan().all()


@on_both_types
@pytest.mark.parametrize("deterministic", [False, True])
def test_float_weights(target: Target, deterministic: bool) -> None:
    for stored in [torch.float16, torch.bfloat16, torch.float32] if target.dtype == torch.float32 else [target.dtype]:
        target.check(lambda t, d=stored: t.linear(t.float_weight(70, 100, d, bias=True), [3]), deterministic)


@on_every_target
def test_the_spare_tile(target: Target) -> None:
    for kind in ("float", "int4"):
        target.check(lambda t, draw=FORMATS[kind]: t.linear(draw(t, 40, 288), [1, 17]), spare=True)
    target.check(lambda t: t.grouped(lambda t: FORMATS["int8"](t, 40, 96), 3, [3], k=2), spare=True)


@pytest.mark.parametrize("capability", [75, 80])
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("deterministic", [False, True])
def test_the_start_up_check_reaches_every_tile(capability: int, dtype: torch.dtype, deterministic: bool) -> None:
    from nbinfer_kernels.cuda import WARM_UP_ROWS, linear, tiles

    gpu = DeviceProperties(capability, 40)
    tensor_cores = gpu.has_tensor_cores_for(dtype)
    experts = tiles.for_any_rows(tiles.tile_table(tensor_cores, deterministic), tensor_cores)
    for table in (experts, *(linear.tile_table(gpu, dtype, deterministic, look_ups) for look_ups in (False, True))):
        reached = {tiles.choose(table, rows) for rows in WARM_UP_ROWS}
        assert reached == {tiles.choose(table, rows) for rows in range(1, 1000)}


@on_every_target
@pytest.mark.parametrize(("kind", "inputs"), [("int4", 544), ("codebook", 70)])
@ordered_dots()
def test_a_row_does_not_depend_on_its_batch(target: Target, kind: str, inputs: int) -> None:
    harness = target.harness(deterministic=True)
    linear = harness.kernels.linear(FORMATS[kind](harness, 40, inputs))
    x = harness.activations(270, inputs)
    x[1] = torch.nan
    together = linear(x)
    assert together[1].isnan().all()
    for rows in (slice(0, 1), slice(20, 40), slice(100, 140), slice(269, 270)):
        assert torch.equal(linear(x[rows].clone()), together[rows])


@on_main_targets
@pytest.mark.parametrize(("kind", "width"), [("float", 0), ("int4", 0), ("int8", 50), ("fp8", 0)])
def test_experts(target: Target, kind: str, width: int) -> None:
    target.check(lambda t: t.grouped(lambda t: FORMATS[kind](t, 40, 96), experts=3, row_counts=[3], k=2, width=width))


@on_every_target
def test_experts_in_splits(target: Target) -> None:
    target.check(lambda t: t.grouped(lambda t: t.quant_weight(8, 160, 8, 32), experts=5, row_counts=[1], k=1))


@on_main_targets
def test_many_rows_crowd_on_few_experts(target: Target) -> None:
    """More choices than the routing takes at once, for more tiles than a band. The first and last experts are idle."""

    def trial(harness: Harness) -> torch.Tensor:
        experts = harness.kernels.grouped([FORMATS["float"](harness, 20, 16) for _ in range(5)], None)
        return experts(harness.activations(600, 16), harness.integers(8, 600, 2).clamp(1, 3))

    target.check(trial)


@on_main_targets
@ordered_dots()
def test_an_experts_row_does_not_depend_on_its_batch(target: Target) -> None:
    harness = target.harness(deterministic=True)
    experts = harness.kernels.grouped([FORMATS["fp8"](harness, 40, 288) for _ in range(3)], None)
    x, choice = harness.activations(60, 288), harness.choice(60, 3, 2)
    x[1] = torch.nan
    choice[2] = torch.tensor([-1, 3])  # rows that are padding may choose anything
    together = experts(x, choice)
    assert together[2:4].isnan().all()
    for row in (0, 59):
        assert torch.equal(experts(x[row, None].clone(), choice[row, None]), together[2 * row : 2 * row + 2])


@pytest.mark.parametrize(
    "gpu", [DeviceProperties(75, 40), DeviceProperties(80, 108), DeviceProperties(90, 132)], ids=["T4", "A100", "H100"]
)
def test_decoding_fills_the_gpu(gpu: DeviceProperties) -> None:
    """Every layer of Llama-3-8B, and the large one of Qwen2.5-0.5B."""
    from nbinfer_kernels.cuda import matmul, tiles

    for outputs, inputs in [(6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336), (9728, 896)]:
        codes = torch.empty(outputs, inputs, dtype=torch.uint8, device="meta")
        groups = codes[:, ::128].half()
        layer = matmul.Matmul([QuantWeight(codes, groups, groups, 4, 128)], gpu, torch.float16)
        for rows in (1, 16):
            tile = tiles.choose(tiles.tile_table(layer.tensor_cores, deterministic=False), rows)
            assert outputs // tile.lanes * layer.splits(tile, 1) > 3 * gpu.multiprocessors


@on_main_targets
def test_bad_operands_are_refused(target: Target) -> None:
    harness = target.harness()
    weight = harness.quant_weight(8, 64, 4, 32)
    linear, experts = harness.kernels.linear(weight), harness.kernels.grouped([weight, weight], None)
    for x in (harness.activations(2, 32), harness.activations(2, 128)[:, ::2], harness.activations(2, 64).double()):
        with pytest.raises(ValueError, match="x must be a contiguous"):
            linear(x)
    with pytest.raises(ValueError, match="x must be a contiguous"):
        experts(harness.activations(3, 64), harness.choice(2, 2, 2))
    with pytest.raises(ValueError, match="choice must be"):
        experts(harness.activations(2, 64), harness.choice(2, 2, 2).long())
    with pytest.raises(ValueError, match="48 inputs"):
        harness.kernels.linear(harness.quant_weight(8, 48, 4, 32))
    with pytest.raises(ValueError, match="one shape and form"):
        harness.kernels.grouped([weight, harness.quant_weight(8, 64, 8, 32)], None)
    assert linear(harness.activations(0, 64)).shape == (0, 8)
    assert experts(harness.activations(0, 64), harness.choice(0, 2, 2)).shape == (0, 8)


@on_gpu
@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize("kind", FORMATS)
@pytest.mark.parametrize(("outputs", "inputs"), [(1152, 896), (896, 4864), (28672, 4096)])
def test_real_shapes(target: Target, outputs: int, inputs: int, kind: str, deterministic: bool) -> None:
    target.check(lambda t: t.linear(FORMATS[kind](t, outputs, inputs), [1, 8, 16, 30, 100, 300]), deterministic)


@on_gpu
@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize("kind", ["float", "int4", "int8", "fp8"])
def test_real_experts(target: Target, kind: str, deterministic: bool) -> None:
    rows = [1, 16, 100, 1500]
    target.check(lambda t: t.grouped(lambda t: FORMATS[kind](t, 1536, 2048), 16, rows, k=4), deterministic)


@on_gpu
def test_split_sums_never_vary(target: Target) -> None:
    """The interpreter runs programs in turn, and so cannot show that the last split sees the others' sums."""
    harness = target.harness()
    linear = harness.kernels.linear(harness.quant_weight(4096, 4096, 4, 128))
    inputs = [harness.activations(16, 4096) for _ in range(2)]
    results = torch.stack([linear(inputs[turn % 2]) for turn in range(1000)]).unflatten(0, (-1, 2))
    assert (results == results[0]).all()
