"""Block weights in every kernel set, against their definition."""

from dataclasses import replace

import pytest
import torch

from nbinfer_kernels import cpu, plain, reference
from nbinfer_kernels.planes import FIELDS, from_planes, to_planes
from nbinfer_kernels.trials import relative_error
from tests.kernels.cpu.test_invariance import assert_linear_is_independent
from tests.kernels.cuda.targets import on_main_targets
from tests.kernels.harness import Harness

SMALL_LEVELS = [0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12]
LARGE_LEVELS = [-127, *(level**3 // 4 for level in range(-6, 8)), 127]
FORMS = {
    "2 bits in halves": (2, 16),
    "3 bits": (3, 32, 64),
    "4 bits": (4, 32),
    "5 bits, float16 scales": (5, 32, 4096, torch.float16),
    "6 bits in halves": (6, 16),
    "8 bits": (8, 32, 96, torch.float16),
    "small levels in halves": (4, 16, 4096, torch.float16, SMALL_LEVELS),
    "large levels, no scales": (4, 32, 64, None, LARGE_LEVELS),
}
each_form = pytest.mark.parametrize("form", FORMS)


def drawn(harness, form, outputs=70, inputs=352):
    return harness.block_weight(outputs, inputs, *FORMS[form], bias=True)


@pytest.mark.parametrize("bits", FIELDS)
def test_planes_hold_every_code_in_so_many_bits(bits):
    codes = torch.randint(2**bits, (5, 96), dtype=torch.uint8, generator=torch.Generator().manual_seed(bits))
    planes = to_planes(codes, bits)
    assert planes.nbytes * 8 == codes.numel() * bits and from_planes(planes).equal(codes)


@each_form
@pytest.mark.parametrize("exact", [False, True])
@pytest.mark.parametrize("isa", cpu.instruction_sets())
def test_c(isa, exact, form):
    kernels, harness = cpu.kernel_set(exact=exact, threads=2, isa=isa), Harness(reference.kernel_set())
    weight, ids = drawn(harness, form, outputs=900), harness.integers(900, 40, 1)
    look_up, linear = kernels.embedding(weight), kernels.linear(weight)
    assert relative_error(look_up(ids), weight.dequantize()[ids[:, 0]]) < 1e-6
    for x in (harness.exact_activations(rows, 352) for rows in (1, 2, 17, 130)):
        assert relative_error(linear(x), x @ weight.dequantize().T + weight.bias) < 2e-5
    assert_linear_is_independent(isa, 0, weight.part(0, 70), exact=exact)


@pytest.mark.parametrize("isa", cpu.instruction_sets())
@pytest.mark.parametrize("bits", [4, 5, 6, 8])
def test_the_largest_products_do_not_overflow(isa, bits):
    weight = Harness(reference.kernel_set()).block_weight(8, 64, bits)
    weight = replace(weight, planes=torch.full_like(weight.planes, -1))
    for x in (torch.ones(1, 64), -torch.ones(3, 64)):
        y = cpu.kernel_set(exact=False, threads=1, isa=isa).linear(weight)(x)
        assert relative_error(y, x @ weight.dequantize().T) < 1e-5


def test_levels_that_are_no_whole_numbers_are_rounded_only_with_the_activations():
    harness = Harness(reference.kernel_set())
    weight = harness.block_weight(70, 128, 4, levels=torch.linspace(-1.3, 1.3, 16).tan().tolist())
    x = harness.exact_activations(3, 128)
    errors = [
        relative_error(cpu.kernel_set(exact=exact, threads=1).linear(weight)(x), x @ weight.dequantize().T)
        for exact in (True, False)
    ]
    assert errors[0] < 1e-5 < errors[1] < 0.01


def test_an_id_outside_the_embedding_and_an_impossible_form_are_refused():
    kernels, weight = cpu.kernel_set(exact=False, threads=1), drawn(Harness(reference.kernel_set()), "4 bits")
    for outside in (-1, 70):
        with pytest.raises(ValueError, match="a row that the embedding lacks"):
            kernels.embedding(weight)(torch.tensor([[outside]], dtype=torch.int32))
    for change in ({"span": 48}, {"span": 64}, {"group_size": 8}, {"span_mins": None}, {"scales": None}):
        with pytest.raises(ValueError, match=r"cannot have|must be a contiguous"):
            kernels.linear(replace(weight, **change))


@each_form
def test_plain_torch(form):
    harness = Harness(plain.kernel_set(dtype=torch.float32, device=torch.device("cpu"), deterministic=True))
    weight, x = drawn(harness, form), harness.activations(3, 352)
    assert relative_error(harness.kernels.linear(weight)(x), x @ weight.dequantize().T + weight.bias) < 1e-5


@each_form
@on_main_targets
def test_triton(target, form):
    target.check(lambda harness: harness.linear(drawn(harness, form, 70, 160), [1, 9]))


@on_main_targets
def test_triton_for_experts_and_for_many_rows(target):
    target.check(lambda harness: harness.grouped(lambda each: drawn(each, "small levels in halves", 40, 96), 3, [2], 2))
    target.check(lambda harness: harness.linear(drawn(harness, "6 bits in halves", 70, 96), [300]))
