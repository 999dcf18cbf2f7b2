"""The interpreter skips the inline PTX that dequantizes codes, so its few instructions are emulated here."""

from __future__ import annotations

from types import SimpleNamespace
from typing import Any

import pytest
import torch
from torch import Tensor

tl = pytest.importorskip("triton.language")
codes = pytest.importorskip("nbinfer_kernels.cuda.codes")

WORDS = torch.arange(1 << 16)[torch.randperm(1 << 16, generator=torch.Generator().manual_seed(0))].to(torch.int16)
TYPES = {"fp16": torch.float16, "bf16": torch.bfloat16}


def permute(a: Tensor, b: Tensor, selector: Tensor) -> Tensor:
    both = torch.cat([a.view(torch.uint8).view(-1, 4), b.view(torch.uint8).view(-1, 4)], dim=1)
    return both[:, [int(selector[0]) >> shift & 15 for shift in (0, 4, 8, 12)]].flatten().view(torch.int32)


def logic(a: Tensor, b: Tensor, c: Tensor, table: Tensor) -> Tensor:
    rows = [row for row in range(8) if table[0] >> row & 1]
    return sum((a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c) for row in rows)


INSTRUCTIONS = {
    "mov.b32": lambda a: a,
    "and.b32": lambda a, b: a & b,
    "shl.b32": lambda a, b: a << b,
    "shr.b32": lambda a, b: ((a.long() & 0xFFFFFFFF) >> b).int(),
    "lop3.b32": logic,
    "prmt.b32": permute,
    "sub.f16x2": lambda a, b: (a.view(torch.float16) - b.view(torch.float16)).view(torch.int32),
}


def emulate(assembly: str, outputs: int, operand: Tensor) -> Tensor:
    registers = {f"${outputs}": operand.view(torch.int32)}
    size = len(registers[f"${outputs}"])
    for statement in assembly.strip("{} ").split(";")[1:-1]:
        name, target, *sources = statement.replace(",", " ").split()
        values = [registers[s] if s in registers else torch.full((size,), int(s, 0)).int() for s in sources]
        registers[target] = INSTRUCTIONS[name](*values)
    return torch.stack([registers[f"${index}"] for index in range(outputs)], dim=1).flatten()


@pytest.fixture
def emulated(monkeypatch: pytest.MonkeyPatch) -> None:
    def assemble(assembly: str, constraints: str, operands: list[Tensor], dtype: Any, **options: Any) -> Tensor:
        return emulate(assembly, constraints.count("="), *operands).view(TYPES[dtype.name])

    monkeypatch.setattr(codes, "_INTERPRETED", False)
    monkeypatch.setattr(codes, "tl", SimpleNamespace(inline_asm_elementwise=assemble, float16=tl.float16))


@pytest.mark.usefixtures("emulated")
@pytest.mark.parametrize(("name", "bits"), [("fp16", 4), ("bf16", 4), ("fp16", 8)])
def test_integer_weights(name: str, bits: int) -> None:
    dtype = tl.dtype(name)
    constant = SimpleNamespace(value=dtype, **vars(dtype))
    for shift in range(0, 16, bits):
        expected = (WORDS >> shift & 2**bits - 1) - 2 ** (bits - 1)
        assert torch.equal(codes.centred.fn(WORDS, shift, bits, constant), expected.to(TYPES[name]))


@pytest.mark.usefixtures("emulated")
@pytest.mark.parametrize("byte", [0, 1])
def test_fp8_weights(byte: int) -> None:
    expected = WORDS.view(torch.float8_e4m3fn)[byte::2].float()
    finite = expected.isfinite()
    assert torch.equal(codes.fp8_as_float16.fn(WORDS, byte).float()[finite] * 256, expected[finite])


def test_quantized_pages() -> None:
    packed = WORDS.view(torch.uint8)
    halves = torch.stack([packed & 15, packed >> 4], dim=1).flatten()
    assert torch.equal(emulate(codes._QUARTER_BYTES.value, 2, packed).view(torch.float16) * 4, packed.half())
    assert torch.equal(emulate(codes._QUARTER_HALVES.value, 4, packed).view(torch.float16) * 4, halves.half())
