"""Makes a dying process write its Python and native stacks, for its parent to read."""

from __future__ import annotations

import ctypes
import faulthandler
import importlib.util
import signal
import sys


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
