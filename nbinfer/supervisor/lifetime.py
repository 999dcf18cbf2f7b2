"""Runs a supervisor until nobody needs it or it is told to stop, and leaves nothing behind."""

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

from nbinfer.protocol.messages import Open, Status
from nbinfer.supervisor.clients import Clients
from nbinfer.supervisor.server import Supervisor
from nbinfer.system.processes import STOP_SIGNAL, forbid_core_dumps, is_alive

_TICK = 0.1  # seconds between looks at the owner and the engine, when no message comes


def run(folder: str, starter_pid: int) -> NoReturn:
    faulthandler.enable()
    forbid_core_dumps()
    stops: list[int] = []
    signal.signal(STOP_SIGNAL, lambda number, frame: stops.append(number))
    try:
        with ExitStack() as cleanup:
            cleanup.callback(shutil.rmtree, folder, ignore_errors=True)
            context = zmq.Context()
            cleanup.callback(context.destroy)
            clients = Clients(context, Path(folder) / "client")
            cleanup.callback(clients.close)
            with suppress(psutil.NoSuchProcess):
                starter = psutil.Process(starter_pid)
                while not (stops or clients) and is_alive(starter):
                    opening = next(clients.receive(_TICK), None)
            if clients:
                assert isinstance(opening, Open)
                supervisor = Supervisor(context, clients, Path(folder), opening)
                cleanup.callback(supervisor.close)
                while not stops and supervisor.is_needed():
                    supervisor.turn(_TICK)
            # Without this last message, a client would take our end for a crash.
            clients.send(Status("closed"))
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)  # a download may still be running in its thread
