"""In the isolated process: deciding what goes back, and in what form."""

from __future__ import annotations

import hashlib
import sys
import traceback
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from types import ModuleType
from typing import Any

from nbinfer.isolation.messages import Namespace, Parcel, Reference, Reply, Request
from nbinfer.isolation.pickling import describe, pack, pack_one, unpack_one

_ALWAYS_SAFE = sys.stdlib_module_names | {"cloudpickle", "nbinfer", "numpy"}
_OWN_FOLDER = str(Path(__file__).parent)


class Outbox:
    def __init__(self, request: Request, namespace: Namespace) -> None:
        self.reply = Reply()
        self.definitions: dict[Reference, Any] = {}  # those that the caller sent, and so needs no copy of
        self._request, self._namespace = request, namespace

    def fingerprint(self, value: Any) -> bytes | None:
        """Differs after a change in place."""
        try:
            return hashlib.sha256(pack_one(value, self._namespace, self._known_except([value])).data).digest()
        except Exception:
            return None

    def send(self, values: Mapping[str, Any], unchanged: Namespace, edited: list[Any]) -> None:
        """`unchanged` holds variables that the caller still has, and `edited` the objects changed in place."""
        known, safe = self._known_except(edited), {}
        # Unpickling an object may run code that uses the modules and functions, so those go first.
        for name in sorted(values, key=lambda name: not _is_code(values[name])):
            if _is_code(values[name]):
                self.reply.definitions.add(name)
            try:
                parcel, _ = self._rehearse(values[name], known)
            except Exception as error:
                self.reply.lost[name] = describe(error)
            else:
                if needs := self._needs(parcel):
                    self.reply.sealed[name] = parcel, needs
                else:
                    safe[name] = values[name]
        known.update(unchanged.items())
        self.reply.values = pack(safe, self._namespace, known)

    def send_error(self, error: BaseException) -> None:
        trace = error.__traceback__
        while trace and _is_ours(trace.tb_frame.f_code.co_filename):
            trace = trace.tb_next
        self.reply.traceback = "".join(traceback.format_exception(type(error), error, trace)).rstrip()
        message = _message(error)
        for candidate in self._likenesses(error, message):
            with suppress(Exception):
                parcel, copy = self._rehearse(candidate, self.definitions)
                # Only the default pickling can garble a message, by passing it to __init__ a second time.
                if not self._needs(parcel) and (candidate is not error or _message(copy) == message):
                    self.reply.error = parcel
                    return

    def _likenesses(self, error: BaseException, message: str) -> Iterator[Any]:
        """From the most faithful to one that always travels."""
        kind = type(error)
        yield error
        attributes = {name: value for name, value in vars(error).items() if self._travels(value)}
        yield _Rebuilt(kind, error.args if self._travels(error.args) else (message,), attributes)
        for base in kind.__mro__[1:]:
            if issubclass(base, BaseException):
                yield _StandIn(kind.__name__, base, message, attributes)

    def _travels(self, value: Any) -> bool:
        try:
            return not self._needs(self._rehearse(value, self.definitions)[0])
        except Exception:
            return False

    def _rehearse(self, value: Any, known: Mapping[Reference, Any]) -> tuple[Parcel, Any]:
        """Whatever fails or crashes as it is unpickled does so here first, and not in the caller."""
        parcel = pack_one(value, self._namespace, known)
        return parcel, unpack_one(parcel, self._namespace, known)

    def _needs(self, parcel: Parcel) -> str:
        """What the caller has not loaded, and would by unpickling `parcel`."""
        request = self._request
        unloaded = {name for name in parcel.imports - request.caller_modules if _package(name) not in _ALWAYS_SAFE}
        modules = {name if _package(name) in request.caller_modules else _package(name) for name in unloaded}
        devices = parcel.devices - ({"cuda", "meta"} if request.caller_uses_cuda else {"meta"})
        return ", ".join([*sorted(modules | parcel.libraries), *(f"the {name} device" for name in sorted(devices))])

    def _known_except(self, values: list[Any]) -> dict[Reference, Any]:
        excluded = set(map(id, values))
        return {number: value for number, value in self.definitions.items() if id(value) not in excluded}


class _Rebuilt:
    """Unpickles as an exception, without a call to its __init__."""

    def __init__(self, *recipe: Any) -> None:
        self._recipe = recipe

    def __reduce__(self) -> tuple[Any, ...]:
        return _rebuild, self._recipe


class _StandIn(_Rebuilt):
    """Unpickles as an exception of a new class, with the original's name and one of its bases."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _stand_in, self._recipe


def _rebuild(kind: type[BaseException], arguments: tuple[Any, ...], attributes: dict[str, Any]) -> BaseException:
    error = kind.__new__(kind, *arguments)
    error.args = arguments
    vars(error).update(attributes)
    return error


def _stand_in(name: str, base: type[BaseException], message: str, attributes: dict[str, Any]) -> BaseException:
    return _rebuild(type(name, (base,), {"__str__": lambda _: message}), (message,), attributes)


def _message(error: BaseException) -> str:
    try:
        return str(error)
    except Exception:
        return ""


def _is_code(value: Any) -> bool:
    return isinstance(value, ModuleType) or (callable(value) and hasattr(value, "__name__"))


def _is_ours(filename: str) -> bool:
    return filename.startswith(_OWN_FOLDER)


def _package(module: str) -> str:
    return module.partition(".")[0]
