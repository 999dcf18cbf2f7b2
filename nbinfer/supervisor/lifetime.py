"""Runs a supervisor until its owner ends or it is told to stop, and leaves nothing behind."""

from __future__ import annotations

import faulthandler
import os
import shutil
import signal
import traceback
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NoReturn

import psutil
import zmq

from nbinfer.protocol import Status, ToSupervisor
from nbinfer.supervisor.server import Supervisor
from nbinfer.system.processes import STOP_SIGNAL, forbid_core_dumps, is_alive
from nbinfer.transport import Channel

_TICK = 0.1  # seconds between looks at the owner and the engine, when no message comes


def run(folder: str, owner_pid: int) -> NoReturn:
    faulthandler.enable()
    forbid_core_dumps()
    stops: list[int] = []
    signal.signal(STOP_SIGNAL, lambda number, frame: stops.append(number))
    try:
        with ExitStack() as cleanup:
            cleanup.callback(shutil.rmtree, folder, ignore_errors=True)
            context = zmq.Context()
            client = Channel(context, Path(folder) / "client", ToSupervisor, bind=True)
            cleanup.callback(context.destroy)
            cleanup.callback(client.close, linger=0.2)
            with suppress(psutil.NoSuchProcess):
                owner = psutil.Process(owner_pid)
                supervisor = None
                while not stops and is_alive(owner):
                    if supervisor:
                        supervisor.turn(_TICK)
                    elif opening := next(client.receive(_TICK), None):
                        supervisor = Supervisor(context, client, Path(folder), owner_pid, opening)
                        cleanup.callback(supervisor.close)
            # Without this last message, the client would take our end for a crash.
            client.send(Status("closed"))
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)  # a download may still be running in its thread
