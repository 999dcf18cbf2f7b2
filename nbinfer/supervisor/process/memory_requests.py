"""Ranks that are short of memory, and have asked the client to unload one of its other pipelines."""

from __future__ import annotations

from collections.abc import Callable

from nbinfer.protocol.messages import MemoryFreed, Message, NeedsMemory
from nbinfer.supervisor.process.engine_process import EngineProcess


class MemoryRequests:
    """The client gets one at a time, since what it frees for one rank may be enough for all."""

    def __init__(self, send: Callable[[Message], None]) -> None:
        self._send = send
        self._asking: list[tuple[EngineProcess, NeedsMemory]] = []

    def ask(self, rank: EngineProcess, request: NeedsMemory) -> None:
        self._asking.append((rank, request))
        if len(self._asking) == 1:
            self._send(request)

    def answer(self, answer: MemoryFreed) -> None:
        asking, self._asking = self._asking, []
        for rank, request in asking:
            if rank.channel.socket.closed:
                continue
            if answer.freed or request == asking[0][1]:
                rank.channel.send(answer)
            else:
                self.ask(rank, request)
