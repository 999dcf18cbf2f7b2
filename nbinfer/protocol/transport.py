"""Typed messages over a ZeroMQ socket in a private folder."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec
import zmq

from nbinfer.protocol.messages import Message

# As plain integers: pyzmq's enums take microseconds for each operation, several times for each token.
_SNDMORE, _POLLIN, _NOBLOCK = int(zmq.SNDMORE), int(zmq.POLLIN), int(zmq.NOBLOCK)


def wait_for(sources: Iterable[zmq.Socket[bytes] | int], timeout: float | None) -> list[Any]:
    """Those sockets and descriptors that can be read, after waiting up to `timeout` seconds for the first."""
    milliseconds = -1 if timeout is None else int(timeout * 1000)
    return [source for source, _ in zmq.zmq_poll([(source, _POLLIN) for source in sources], milliseconds)]


class _Endpoint:
    """Used by one thread. Sending never blocks, and drops nothing while the peer lives."""

    def __init__(self, context: zmq.Context[Any], kind: int, path: Path, receives: Any, bind: bool) -> None:
        self.socket: zmq.Socket[bytes] = context.socket(kind)
        self.socket.sndhwm = self.socket.rcvhwm = 0
        self.socket.linger = 0
        self.socket.reconnect_ivl = 10
        (self.socket.bind if bind else self.socket.connect)(f"ipc://{path}")
        self._decoder = msgspec.msgpack.Decoder(receives)

    def close(self, linger: float = 0) -> None:
        """What is still unsent after `linger` seconds is dropped."""
        self.socket.close(int(linger * 1000))

    def _first_frames(self, timeout: float | None) -> Iterator[bytes]:
        while not self.socket.closed and wait_for([self.socket], timeout):
            timeout = 0
            yield self.socket.recv()


class Channel(_Endpoint):
    """One end of a link. The process that starts the other connects, so that its messages wait until that one binds."""

    def __init__(self, context: zmq.Context[Any], path: Path, receives: Any, *, bind: bool) -> None:
        super().__init__(context, zmq.DEALER, path, receives, bind)

    def send(self, message: Message) -> None:
        # Only the binding end can find no peer, and then its peer is dead.
        with suppress(zmq.Again):
            self.socket.send(msgspec.msgpack.encode(message), _NOBLOCK)

    def receive(self, timeout: float | None = 0) -> Iterator[Any]:
        """The messages that have arrived, after waiting up to `timeout` seconds for the first."""
        return map(self._decoder.decode, self._first_frames(timeout))


class Hub(_Endpoint):
    """The end that several channels connect to."""

    def __init__(self, context: zmq.Context[Any], path: Path, receives: Any) -> None:
        super().__init__(context, zmq.ROUTER, path, receives, bind=True)

    def send(self, peers: Iterable[bytes], message: Message) -> None:
        body = msgspec.msgpack.encode(message)
        for peer in peers:
            self.socket.send(peer, _SNDMORE)
            self.socket.send(body)

    def receive(self, timeout: float = 0) -> Iterator[tuple[bytes, Any]]:
        return ((peer, self._decoder.decode(self.socket.recv())) for peer in self._first_frames(timeout))
