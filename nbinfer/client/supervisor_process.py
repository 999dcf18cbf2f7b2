"""One supervisor process, as its client sees it."""

from __future__ import annotations

import os
import subprocess
from contextlib import ExitStack, suppress
from typing import Any

import psutil
import zmq

from nbinfer.crash.scrub import without_secrets
from nbinfer.errors import NbinferError
from nbinfer.protocol import ToClient
from nbinfer.system.folders import RunFolder
from nbinfer.system.processes import (
    STOP_SIGNAL,
    anonymous_file,
    is_alive,
    kill_group,
    python_command,
    read_end,
    wait_until_gone,
)
from nbinfer.transport import Channel

_STOP_TIME = 5.0
_OUTPUT_KEPT = 16_000


class SupervisorProcess:
    def __init__(self, context: zmq.Context[Any], environment: dict[str, str]) -> None:
        with ExitStack() as resources:
            folder = RunFolder()
            resources.callback(folder.remove)
            self._output = resources.enter_context(anonymous_file())
            self.channel = Channel(context, folder.path / "client", ToClient, bind=False)
            resources.callback(self.channel.close)
            try:
                launcher = subprocess.run(
                    python_command("nbinfer.supervisor", folder.path, os.getpid()),
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.PIPE,
                    stderr=self._output,
                    env=environment,
                    start_new_session=True,  # Jupyter interrupts the kernel's whole process group
                )
                self.pid = int(launcher.stdout.split()[-1])
            except (OSError, ValueError, IndexError) as error:
                raise NbinferError(
                    f"nbinfer could not start its supervisor: {self.output().strip() or error}\n"
                    "Install nbinfer with pip, in the environment that this kernel runs in."
                ) from None
            self._process: psutil.Process | None = None
            with suppress(psutil.NoSuchProcess):
                self._process = psutil.Process(self.pid)
            self._resources = resources.pop_all()

    def is_alive(self) -> bool:
        return self._process is not None and is_alive(self._process)

    def output(self) -> str:
        return without_secrets(read_end(self._output, _OUTPUT_KEPT))

    def close(self, engine_pid: int | None, gently: bool = True) -> None:
        if self._process is not None:
            with suppress(psutil.NoSuchProcess):
                if gently:
                    self._process.send_signal(STOP_SIGNAL)
                if not gently or not wait_until_gone(self._process, _STOP_TIME):
                    gently = False
                    self._process.kill()
        # An engine dies with its supervisor, but what it started does not, and its memory is needed at once.
        if engine_pid and not gently:
            kill_group(engine_pid)
            with suppress(psutil.NoSuchProcess):
                wait_until_gone(psutil.Process(engine_pid), _STOP_TIME)
        self._resources.close()
