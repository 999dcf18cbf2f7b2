"""Python and native stacks: written by the dying process, read by its supervisor."""

from __future__ import annotations

import ctypes
import faulthandler
import importlib.util
import re
import signal
import sys
from typing import NamedTuple

_FIELD = re.compile(r"^(address|sender)=(0x[0-9a-f]+)\n", re.MULTILINE)


class NativeTrace(NamedTuple):
    stack: str
    address: str | None
    from_outside: bool


def record_on_signals(python_descriptor: int, native_descriptor: int) -> None:
    """Write both stacks on a fatal signal, and on SIGUSR1."""
    faulthandler.enable(python_descriptor)
    faulthandler.register(signal.SIGUSR1, python_descriptor)
    spec = importlib.util.find_spec("nbinfer.crash._native_trace")
    try:
        if spec is None:
            raise OSError("nbinfer was installed without a C compiler")
        ctypes.CDLL(spec.origin).nbinfer_trace_install(native_descriptor, signal.SIGUSR1)
    except OSError as error:
        print(f"Crash reports will lack the native stack: {error}", file=sys.stderr)


def parse_native(text: str) -> NativeTrace:
    fields = dict(_FIELD.findall(text))
    frames = [line for line in _FIELD.sub("", text).splitlines() if "_native_trace" not in line]
    address = hex(int(fields["address"], 16)) if "address" in fields else None
    return NativeTrace("\n".join(frames), address, "sender" in fields)
