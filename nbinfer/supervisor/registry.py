"""The pipelines that are running, for `nbinfer ps` and `nbinfer stop`. Each supervisor keeps a file up to date."""

from __future__ import annotations

import os
from contextlib import suppress
from pathlib import Path

import msgspec
import psutil

from nbinfer.protocol import Status
from nbinfer.system.folders import home, newest_first, write_atomically
from nbinfer.system.processes import is_alive


class Running(msgspec.Struct):
    name: str
    model: str
    owner_pid: int
    supervisor_pid: int
    started: float  # the supervisor's creation time, which tells it from a later process with its pid
    status: Status
    log: str | None


def publish(model: str, owner_pid: int, status: Status, log: Path | None) -> None:
    pid = os.getpid()
    name = f"{Path(model).name}-{pid}"
    entry = Running(name, model, owner_pid, pid, psutil.Process().create_time(), status, str(log) if log else None)
    with suppress(OSError):
        write_atomically(_path(pid), msgspec.json.encode(entry))


def withdraw(supervisor_pid: int) -> None:
    with suppress(OSError):
        _path(supervisor_pid).unlink()


def running() -> list[Running]:
    """Newest first. Entries of supervisors that have died are removed."""
    found = []
    for path in newest_first(_path(0).parent, f"{_host()}-*.json"):
        with suppress(OSError):
            with suppress(msgspec.DecodeError, psutil.Error):
                entry = msgspec.json.decode(path.read_bytes(), type=Running)
                process = psutil.Process(entry.supervisor_pid)
                # The slack is for a clock that has been set since.
                if is_alive(process) and (
                    abs(process.create_time() - entry.started) < 2 or "nbinfer.supervisor" in process.cmdline()
                ):
                    found.append(entry)
                    continue
            path.unlink()
    return sorted(found, key=lambda entry: -entry.started)


def _host() -> str:
    """Lab servers often share one home folder."""
    return os.uname().nodename


def _path(pid: int) -> Path:
    return home() / "running" / f"{_host()}-{pid}.json"
