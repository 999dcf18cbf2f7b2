"""Carries out `nbinfer.faults`. The faults are real: nothing here pretends to the supervisor."""

from __future__ import annotations

import ctypes
import mmap
import os
import platform
import signal
import tempfile
import threading
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from nbinfer.crash.flight_recorder import FlightRecorder
from nbinfer.protocol.faults import Fault


class Injector:
    def __init__(self, flight_recorder: FlightRecorder, faults: list[Fault], tickets: str = "", rank: int = 0) -> None:
        self._flight_recorder = flight_recorder
        self.device = "cpu"
        self.settings: dict[str, Any] = {}
        self.prompts: Sequence[list[int]] = ()  # those of the current step
        self._counted: Counter[str] | None = None
        self.arm(faults, tickets, rank)

    def arm(self, faults: list[Fault], tickets: str = "", rank: int = 0) -> None:
        """`tickets` and `rank` are those of an ArmFaults. A process without tickets stands alone."""
        self.faults, self._tickets, self._rank = faults, tickets, rank
        self._occasions: Counter[int] = Counter()

    def reach(self, place: str) -> bool:
        """Cause any fault that is due here. True asks the caller to spoil its result with NaN."""
        if self._counted is not None:
            self._counted[place] += 1
            return False
        for index, fault in enumerate(self.faults):
            if fault.at == place and self._applies(fault):
                is_due = self._is_due(index, 1)
                self._occasions[index] += 1
                if is_due and (not self._tickets or self._claim(index)):
                    self._flight_recorder.injected.set(index)
                    if fault.kind == "nan":
                        return True
                    _CAUSES[fault.kind](self.device)
        return False

    @contextmanager
    def only_counting(self) -> Iterator[Counter[str]]:
        """Count how often each place is reached, and cause no fault: a recording would repeat it for ever."""
        self._counted = Counter()
        try:
            yield self._counted
        finally:
            self._counted = None

    def pass_over(self, places: Counter[str]) -> bool:
        """Count the places that a replayed step has passed. If a fault is due at one, count none and return False."""
        passed = {index: places[fault.at] for index, fault in enumerate(self.faults) if self._applies(fault)}
        if any(self._is_due(index, count) for index, count in passed.items()):
            return False
        self._occasions.update(passed)
        return True

    def _claim(self, index: int) -> bool:
        """A fault strikes its own rank, and no more often than its `times` in all engines together."""
        fault = self.faults[index]
        if fault.rank != self._rank:
            return False
        for number in range(fault.times or 0):
            with suppress(FileExistsError):
                Path(f"{self._tickets}-{index}-{number}").touch(exist_ok=False)
                return True
        return fault.times is None

    def _is_due(self, index: int, count: int) -> bool:
        """On any of its next `count` occasions."""
        fault, seen = self.faults[index], self._occasions[index]
        first = max(seen, fault.after)
        return first < seen + count and (fault.times is None or first < fault.after + fault.times)

    def _applies(self, fault: Fault) -> bool:
        has_token = fault.token is None or any(fault.token in prompt for prompt in self.prompts)
        return has_token and all(self.settings.get(name) == value for name, value in fault.settings.items())


def _read_truncated_mapping(device: str) -> None:
    with tempfile.TemporaryFile() as file:
        file.truncate(mmap.PAGESIZE)
        mapping = mmap.mmap(file.fileno(), mmap.PAGESIZE)
        file.truncate(0)
        mapping.read(1)


def _run_illegal_instruction(device: str) -> None:
    code = mmap.mmap(-1, mmap.PAGESIZE, prot=mmap.PROT_READ | mmap.PROT_WRITE | mmap.PROT_EXEC)
    code.write(b"\x0f\x0b" if platform.machine() == "x86_64" else bytes(4))  # ud2; Arm's udf is all zeros
    ctypes.CFUNCTYPE(None)(ctypes.addressof(ctypes.c_char.from_buffer(code)))()


def _divide_by_zero(device: str) -> None:
    ctypes.CDLL(None).div(1, 0)
    signal.raise_signal(signal.SIGFPE)  # Arm does not trap


def _deadlock_holding_the_gil(device: str) -> None:
    mutex, libc = ctypes.create_string_buffer(128), ctypes.PyDLL(None)
    libc.pthread_mutex_init(mutex, None)
    libc.pthread_mutex_lock(mutex)
    libc.pthread_mutex_lock(mutex)


def _allocate_too_much(device: str) -> None:
    import torch

    torch.empty(1 << 58, dtype=torch.uint8, device=device)


def _store_out_of_bounds(device: str) -> None:
    if device == "cpu":
        os.environ["TRITON_INTERPRET"] = "1"  # the interpreter really writes to the address, too
    from nbinfer_engine.diagnostics.wild_store import store_out_of_bounds

    store_out_of_bounds(device)


def _index_out_of_range(device: str) -> None:
    import torch

    torch.zeros(1, device=device)[torch.tensor([7], device=device)].cpu()


def _raise(device: str) -> None:
    raise RuntimeError("an injected exception")


_CAUSES: dict[str, Any] = {
    "segfault": lambda device: ctypes.string_at(0),
    "abort": lambda device: os.abort(),
    "bus_error": _read_truncated_mapping,
    "illegal_instruction": _run_illegal_instruction,
    "arithmetic": _divide_by_zero,
    "exit": lambda device: os._exit(3),
    "kill": lambda device: os.kill(os.getpid(), signal.SIGKILL),
    "exception": _raise,
    "hang": lambda device: threading.Event().wait(),
    "native_hang": _deadlock_holding_the_gil,
    "out_of_memory": _allocate_too_much,
    "out_of_bounds_store": _store_out_of_bounds,
    "device_assert": _index_out_of_range,
}
