"""The engine in service, and the standby that spares its successor the imports."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec
import zmq

from nbinfer.faults import Fault
from nbinfer.protocol import Arm, Debugging
from nbinfer.supervisor.engine_process import EngineProcess
from nbinfer.system.limits import available_memory

_ROOM_FOR_STANDBY = 600 << 20


class Engines:
    def __init__(
        self,
        context: zmq.Context[Any],
        folder: Path,
        hang_timeout: float,
        faults: list[Fault],
        debugging: Debugging | None,
    ) -> None:
        self.current: EngineProcess | None = None
        self.faults = faults
        self._context, self._folder, self._hang_timeout, self._debugging = context, folder, hang_timeout, debugging
        self._standby: EngineProcess | None = None
        self._wants_standby = False

    def __iter__(self) -> Iterator[EngineProcess]:
        return filter(None, (self.current, self._standby))

    def replace(self) -> EngineProcess:
        """End the current engine, and put a new one in its place. Raises OSError if none can be started."""
        self.retire()
        self.drop_dead_standby()
        self.current, self._standby = self._standby or self._spawn(), None
        self._wants_standby = not self._debugging
        self.current.note_oom_kills()
        self.arm(self.faults)
        return self.current

    def warm_standby(self) -> None:
        """Once for each engine: where memory is short, a second would only be killed again."""
        wanted, self._wants_standby = self._wants_standby, False
        if wanted and available_memory() > _ROOM_FOR_STANDBY:
            with suppress(OSError):  # it only saves time
                self._standby = self._spawn()

    def drop_dead_standby(self) -> None:
        if self._standby and self._standby.has_exited():
            self._standby.close()
            self._standby = None

    def arm(self, faults: list[Fault]) -> None:
        self.faults = faults
        if self.current:
            self.current.channel.send(Arm(faults))

    def fault_fired(self, index: int | None) -> None:
        if index is not None and index < len(self.faults) and (times := self.faults[index].times):
            rest = [msgspec.structs.replace(self.faults[index], times=times - 1)] if times > 1 else []
            self.faults = [*self.faults[:index], *rest, *self.faults[index + 1 :]]

    def retire(self) -> None:
        if self.current:
            self.current.close()
            self.current = None

    def close(self) -> None:
        for engine in self:
            engine.close()
        self.current = self._standby = None

    def _spawn(self) -> EngineProcess:
        wrapper = self._debugging.wrapper if self._debugging else []
        return EngineProcess(self._context, self._folder, self.faults, wrapper, self._hang_timeout)
