"""The names, types and shapes in a file of `torch.save`, found without torch and without running what it names."""

from __future__ import annotations

import pickle
import zipfile
from pathlib import Path
from typing import IO, Any, NamedTuple

from nbinfer.errors import ModelError

_TYPES = {
    "F64": ("DoubleStorage", "float64"),
    "F32": ("FloatStorage", "float32"),
    "F16": ("HalfStorage", "float16"),
    "BF16": ("BFloat16Storage", "bfloat16"),
    "F8_E4M3": ("float8_e4m3fn",),
    "F8_E5M2": ("float8_e5m2",),
    "I64": ("LongStorage", "int64"),
    "I32": ("IntStorage", "int32"),
    "I16": ("ShortStorage", "int16"),
    "U16": ("uint16",),
    "I8": ("CharStorage", "int8"),
    "U8": ("ByteStorage", "UntypedStorage", "uint8"),
    "BOOL": ("BoolStorage", "bool"),
}
_DTYPES = {name: dtype for dtype, names in _TYPES.items() for name in names}
_PREAMBLE = 3  # pickles before the tensors' own, in a file from before torch 1.6


class _TensorStub(NamedTuple):
    dtype: str
    shape: tuple[int, ...]


class _ForbiddenGlobal(Exception):
    pass


class _Unpickler(pickle.Unpickler):
    """Every name that the pickle may use stands for something inert, made anew so that it cannot be altered."""

    def find_class(self, module: str, name: str) -> Any:
        if module in ("torch", "torch.storage") and name in _DTYPES:
            return _DTYPES[name]
        match f"{module}.{name}":
            case "collections.OrderedDict":
                return type("Ordered", (dict,), {})
            case "torch._utils._rebuild_tensor_v2":
                return lambda dtype, offset, shape, *rest: _TensorStub(dtype, shape)
            case "torch._utils._rebuild_tensor_v3":
                return lambda storage, offset, shape, stride, trained, hooks, dtype, *rest: _TensorStub(dtype, shape)
            case "torch._utils._rebuild_parameter":
                return lambda tensor, *rest: tensor
        raise _ForbiddenGlobal(f"{module}.{name}")

    def persistent_load(self, storage: Any) -> Any:
        return storage[1]


def read_pickled_header(stream: IO[bytes], file: Path) -> dict[str, tuple[str, tuple[int, ...]]]:
    try:
        stream.seek(0)
        if stream.read(2) == b"PK":
            with zipfile.ZipFile(stream) as archive:
                inner = next(name for name in archive.namelist() if name.endswith("/data.pkl"))
                with archive.open(inner) as member:
                    content = _Unpickler(member).load()
        else:
            stream.seek(0)
            content = [_Unpickler(stream).load() for _ in range(_PREAMBLE + 1)][-1]
        tensors = {str(name): value for name, value in dict.items(content) if isinstance(value, _TensorStub)}
        return {name: (str(tensor.dtype), tuple(map(int, tensor.shape))) for name, tensor in tensors.items()}
    except _ForbiddenGlobal as error:
        raise ModelError(
            f"{file} is a pickle that asks to run {str(error)!r}, and nbinfer loads only plain tensors. Use the "
            "model's safetensors release."
        ) from None
    except Exception as error:  # a damaged pickle can raise nearly anything
        raise ModelError(f"{file} is truncated or damaged ({error!r}). Download it again.") from None
