"""Starting, watching and ending processes."""

from __future__ import annotations

import ctypes
import os
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

import psutil

from nbinfer.errors import NbinferError

_PR_SET_PDEATHSIG = 1
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
# Closes a pipeline for good. After any other end of its supervisor, SIGTERM included, the client starts another.
STOP_SIGNAL = getattr(signal, "SIGUSR2", signal.SIGTERM)
LOOPBACK_INTERFACE = "lo" if sys.platform == "linux" else "lo0"


def require_posix() -> None:
    if os.name != "posix":
        raise NbinferError("nbinfer does not run on native Windows. Run the notebook under WSL (`wsl --install`).")


def python_command(module: str, *arguments: object) -> list[str]:
    """-P keeps the working folder off the path, where a user's random.py would shadow the real one."""
    return [sys.executable, "-P", "-m", module, *map(str, arguments)]


def child_environment() -> dict[str, str]:
    environment = dict(os.environ)
    # An empty entry, as left by `PYTHONPATH=$PYTHONPATH:x`, would put the working folder back on the path.
    entries = [os.path.abspath(entry) for entry in environment.pop("PYTHONPATH", "").split(os.pathsep) if entry]
    if entries:
        environment["PYTHONPATH"] = os.pathsep.join(entries)
    return environment | {"PYTHONUNBUFFERED": "1", "TOKENIZERS_PARALLELISM": "false"}


def anonymous_file() -> IO[bytes]:
    """A file without a name, in memory where possible, so that a full disk does not matter."""
    if hasattr(os, "memfd_create"):
        with suppress(OSError):
            return os.fdopen(os.memfd_create("nbinfer"), "r+b", buffering=0)
    return tempfile.TemporaryFile(buffering=0)


def read_end(file: IO[bytes], limit: int) -> str:
    """The last `limit` bytes, without moving the offset that a child shares."""
    size = os.fstat(file.fileno()).st_size
    return os.pread(file.fileno(), limit, max(0, size - limit)).decode(errors="replace")


def is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


def is_stopped(pid: int) -> bool:
    try:
        return psutil.Process(pid).status() in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)
    except psutil.Error:
        return False


def wait_until_gone(process: psutil.Process, timeout: float) -> bool:
    """Unlike psutil's wait, this takes a zombie for gone: a container's first process may never reap it."""
    deadline = time.monotonic() + timeout
    while is_alive(process):
        if time.monotonic() > deadline:
            return False
        time.sleep(0.005)
    return True


def kill_group(leader: int) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(leader, signal.SIGKILL)


def signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"


def forbid_core_dumps() -> None:
    import resource

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))


def make_disposable(parent: int) -> None:
    """Be the first choice of the out-of-memory killer, and die with `parent`."""
    if sys.platform == "linux":
        with suppress(OSError):
            Path("/proc/self/oom_score_adj").write_text("1000")
        # This fires when the spawning thread ends, so the supervisor spawns from its main thread.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)
    # The thread covers other systems, a parent that is already dead, and a debugger between the two.
    threading.Thread(target=_exit_after, args=(parent,), name="parent watch", daemon=True).start()


@contextmanager
def reusing_freed_memory() -> Iterator[None]:
    """Make glibc keep large freed blocks from now on. By default it maps each afresh, and faults in every page.

    What is left over at the end of the block goes back to the system.
    """
    libc = ctypes.CDLL(None)
    if is_glibc := hasattr(libc, "malloc_trim"):
        libc.mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        libc.mallopt(_M_TRIM_THRESHOLD, 128 << 20)
    yield
    if is_glibc:
        libc.malloc_trim(0)


def _exit_after(parent: int) -> None:
    with suppress(psutil.Error):
        watched = psutil.Process(parent)
        while is_alive(watched):
            time.sleep(1)
    os._exit(1)
