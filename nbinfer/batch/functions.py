"""What a logits processor does, as data that is the same in every kernel until its code or its values change.

A pickle would not do: it holds the cell's temporary file name, and only the name of a function from the user's module.
"""

from __future__ import annotations

import copyreg
import hashlib
import re
from collections.abc import Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any

from nbinfer.user_modules import is_installed, nested_code, reached

_ADDRESS = re.compile(r" at 0x[0-9a-f]+")
_PLACES = {"__module__", "__firstlineno__", "__dict__", "__weakref__", "__slotnames__", "_abc_impl"}


def describe(processors: list[Any] | None) -> Any:
    """Installed code counts by name, and the user's own by its bytecode and all that it refers to, as it is loaded."""
    members = processors and reached(processors)
    return _described([processors, members] if members else processors)


def _described(value: Any, within: tuple[int, ...] = ()) -> Any:
    if value is None or value is ... or type(value) in (bool, int, float, complex, str):
        return repr(value)
    if isinstance(value, bytes | memoryview):
        return hashlib.sha256(value).hexdigest()
    if id(value) in within:
        return ["again", within.index(id(value))]
    inner = (*within, id(value))
    parts = [_described(part, inner) for part in _parts(value)]
    return [type(value).__name__, sorted(parts, key=repr) if isinstance(value, set | frozenset) else parts]


def _parts(value: Any) -> list[Any]:
    if type(value) in (list, tuple, set, frozenset):
        return list(value)
    if type(value) is dict:
        return list(value.items())
    if isinstance(value, ModuleType):
        return [value.__name__]
    if isinstance(value, CodeType):
        return [value.co_code, value.co_consts, value.co_names, value.co_varnames, value.co_freevars]
    if isinstance(value, FunctionType):
        cells = [cell.cell_contents for cell in value.__closure__ or ()]
        if is_installed(value.__globals__.get("__name__", "")):
            return [value.__module__, value.__qualname__, cells]
        names = (name for code in nested_code(value.__code__) for name in code.co_names)
        used = {name: value.__globals__[name] for name in names if name in value.__globals__}
        return [value.__code__, value.__defaults__, value.__kwdefaults__, cells, used, vars(value)]
    if isinstance(value, type):
        if is_installed(value.__module__):
            return [value.__module__, value.__qualname__]
        return [value.__bases__, {name: member for name, member in vars(value).items() if name not in _PLACES}]
    if isinstance(value, property | staticmethod | classmethod):
        return [value.fget if isinstance(value, property) else value.__func__]
    if hasattr(value, "tolist") and hasattr(value, "dtype"):  # a tensor's pickle holds its address
        return [str(value.dtype), repr(value.tolist()).encode()]
    try:
        reducer = copyreg.dispatch_table.get(type(value))
        reduced = reducer(value) if reducer else value.__reduce_ex__(4)
    except TypeError:  # only cloudpickle knows how, or its module's file makes it
        return [dict(value) if hasattr(value, "keys") else _ADDRESS.sub("", repr(value))]
    if isinstance(reduced, str):
        return [reduced, getattr(value, "__wrapped__", None)]
    return [list(part) if isinstance(part, Iterator) else part for part in reduced]
