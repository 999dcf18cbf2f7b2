"""The metadata and the table of tensors at the start of a GGUF file.

The `gguf` package's reader takes seconds over a real vocabulary, and cannot read a file that is still on a hub.
"""

from __future__ import annotations

import math
import os
import struct
from functools import cache
from pathlib import Path
from typing import IO, Any, NamedTuple

from nbinfer.errors import ModelError

MAGIC = b"GGUF"
_VERSIONS = (2, 3)
_NUMBERS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))  # for struct, by GGUF's type
_STRING, _ARRAY = 8, 9
_LENGTH = struct.Struct("<Q")
_READ_AT_ONCE = 1 << 20
_LONGEST = 1 << 28  # bytes of a header; the largest vocabularies take a tenth of this


class GgufTensor(NamedTuple):
    dtype: str  # such as "F16" or "Q4_K"
    shape: tuple[int, ...]  # with the inputs last, as in torch
    offset: int  # in the file
    size: int  # in bytes


class GgufHeader(NamedTuple):
    metadata: dict[str, Any]
    tensors: dict[str, GgufTensor]


def read_header(stream: IO[bytes], file: Path) -> GgufHeader:
    """`file` only names it in errors."""
    length = stream.seek(0, os.SEEK_END)
    stream.seek(0)
    cursor = _Cursor(stream, min(length, _LONGEST))
    try:
        if cursor.take(4) != MAGIC:
            raise ModelError(f"{file} is not a GGUF file. Download it again; in a Git clone, run `git lfs pull`.")
        if (version := cursor.number("I")) not in _VERSIONS:
            raise ModelError(f"{file} has GGUF version {version}, but nbinfer reads only 2 and 3, little-endian.")
        tensors, keys = cursor.number("Q"), cursor.number("Q")
        metadata = {cursor.string(): cursor.value(cursor.number("I")) for _ in range(keys)}
        entries = [cursor.tensor() for _ in range(tensors)]
        start = cursor.place + -cursor.place % metadata.get("general.alignment", 32)
    except (EOFError, ArithmeticError, LookupError, RecursionError, TypeError):
        raise ModelError(f"{file} is cut short or damaged within its header. Download it again.") from None
    found = {name: _described(file, name, kind, shape, start + offset) for name, shape, kind, offset in entries}
    for name, tensor in found.items():
        if tensor.offset + tensor.size > length:
            raise ModelError(f"{file} is cut short: it ends before the tensor {name} does. Download it again.")
    return GgufHeader(metadata, found)


def _described(file: Path, name: str, kind: int, shape: tuple[int, ...], offset: int) -> GgufTensor:
    import gguf  # it takes a tenth of a second, which other models need not wait for

    names = {each.value: each.name for each in gguf.GGMLQuantizationType}
    if not _can_read(kind):
        raise ModelError(
            f"The tensor {name} in {file} has type {names.get(kind, kind)}, which nbinfer cannot read. Use another of "
            "the model's files, such as Q4_K_M, or upgrade the `gguf` package."
        )
    weights, size = gguf.GGML_QUANT_SIZES[kind]
    if not shape or not all(shape) or shape[-1] % weights:
        raise ModelError(f"The tensor {name} in {file} is damaged: its shape {shape} holds no whole blocks.")
    return GgufTensor(names[kind], shape, offset, math.prod(shape) // weights * size)


@cache
def _can_read(kind: int) -> bool:
    import gguf
    import numpy

    try:
        block = numpy.zeros((1, gguf.GGML_QUANT_SIZES[kind][1]), numpy.uint8)
        gguf.dequantize(block, gguf.GGMLQuantizationType(kind))
    except (KeyError, NotImplementedError):
        return False
    return True


class _Cursor:
    def __init__(self, stream: IO[bytes], limit: int) -> None:
        self._stream, self._limit, self._read, self.place = stream, limit, bytearray(), 0

    def take(self, count: int) -> bytearray:
        start, self.place = self.place, self.place + count
        if self.place > len(self._read):
            if self.place > self._limit:
                raise EOFError
            self._read += self._stream.read(max(self.place - len(self._read), _READ_AT_ONCE))
        return self._read[start : self.place]

    def numbers(self, code: str, count: int) -> tuple[Any, ...]:
        content = self.take(count * struct.calcsize(f"<{code}"))
        return struct.unpack(f"<{count}{code}", content)

    def number(self, code: str) -> Any:
        return self.numbers(code, 1)[0]

    def string(self) -> str:
        return self.take(_LENGTH.unpack(self.take(8))[0]).decode(errors="replace")

    def value(self, kind: int) -> Any:
        if kind != _ARRAY:
            return self.string() if kind == _STRING else self.number(_NUMBERS[kind])
        kind, count = self.number("I"), self.number("Q")
        return (
            list(self.numbers(_NUMBERS[kind], count)) if kind in _NUMBERS else [self.value(kind) for _ in range(count)]
        )

    def tensor(self) -> tuple[str, tuple[int, ...], int, int]:
        return self.string(), self.numbers("Q", self.number("I"))[::-1], self.number("I"), self.number("Q")
