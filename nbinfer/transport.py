"""Typed messages over a ZeroMQ socket in a private folder."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec
import zmq

from nbinfer.protocol import Message


class Channel:
    """One end of a link between two processes, used by one thread. Sending never blocks and never drops.

    The end that starts the other process connects, so that its messages wait in the socket until that one binds.
    """

    def __init__(self, context: zmq.Context[Any], path: Path, receives: Any, *, bind: bool) -> None:
        self.socket: zmq.Socket[bytes] = context.socket(zmq.DEALER)
        self.socket.sndhwm = self.socket.rcvhwm = 0
        self.socket.linger = 0
        self.socket.reconnect_ivl = 10
        (self.socket.bind if bind else self.socket.connect)(f"ipc://{path}")
        self._decoder = msgspec.msgpack.Decoder(receives)

    def send(self, message: Message) -> None:
        # Only the binding end can find no peer, and then its peer is dead.
        with suppress(zmq.Again):
            self.socket.send(msgspec.msgpack.encode(message), zmq.NOBLOCK)

    def receive(self, timeout: float | None = 0) -> Iterator[Any]:
        """The messages that have arrived, after waiting up to `timeout` seconds for the first."""
        if timeout != 0:
            self.socket.poll(None if timeout is None else int(timeout * 1000))
        while not self.socket.closed and int(self.socket.getsockopt(zmq.EVENTS)) & zmq.POLLIN:
            yield self._decoder.decode(self.socket.recv())

    def close(self, linger: float = 0) -> None:
        """What is still unsent after `linger` seconds is dropped."""
        self.socket.close(int(linger * 1000))
