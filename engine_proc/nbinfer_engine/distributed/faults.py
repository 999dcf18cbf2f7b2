"""Injected faults among several processes."""

from __future__ import annotations

from contextlib import suppress
from pathlib import Path

from nbinfer.crash.flight_recorder import FlightRecorder
from nbinfer.protocol.messages import ArmFaults
from nbinfer_engine.diagnostics.injector import Injector


class SharedInjector(Injector):
    """A fault strikes its own rank, and no more often than its `times` in all engines together."""

    def __init__(self, flight_recorder: FlightRecorder, armed: ArmFaults) -> None:
        super().__init__(flight_recorder, armed.faults)
        self._armed = armed

    def obey(self, armed: ArmFaults) -> None:
        self._armed = armed
        self.arm(armed.faults)

    def may_fire(self, index: int) -> bool:
        fault = self.faults[index]
        if fault.rank != self._armed.rank:
            return False
        return fault.times is None or any(_take(f"{self._armed.tickets}-{index}-{n}") for n in range(fault.times))


def _take(ticket: str) -> bool:
    with suppress(FileExistsError):
        Path(ticket).touch(exist_ok=False)
        return True
    return False
