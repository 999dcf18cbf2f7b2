"""ModelScope's `snapshot_download`, in a child process: it imports torch, and it takes no timeout."""

from __future__ import annotations

import json
import os
import selectors
import subprocess
import sys
import threading
import weakref
from typing import IO, Any

from nbinfer.errors import ModelError
from nbinfer.system.processes import child_environment, python_command


class ModelScopeClient:
    """`arguments` go with every call."""

    def __init__(self, **arguments: Any) -> None:
        self._arguments = arguments
        self._start()

    def snapshot_download(self, timeout: float | None = None, **options: Any) -> str:
        if not self._stop.alive:
            self._start()
        print(json.dumps(self._arguments | options), file=self._child.stdin, flush=True)
        return self._answer(timeout)

    def _start(self) -> None:
        self._child = subprocess.Popen(
            python_command(__name__),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=child_environment(),
            text=True,
        )
        self._stop = weakref.finalize(self, _end, self._child)
        try:
            self._answer(None)
        except Exception as error:
            raise ModelError(
                f"LMDEPLOY_USE_MODELSCOPE is set, but modelscope cannot be imported ({error}). Run `pip install "
                "modelscope`, or unset it."
            ) from None

    def _answer(self, timeout: float | None) -> str:
        assert self._child.stdout
        try:
            with selectors.DefaultSelector() as selector:
                selector.register(self._child.stdout, selectors.EVENT_READ)
                if not selector.select(timeout and min(timeout, 3600)):  # it refuses a wait of weeks
                    raise TimeoutError("it does not answer")
            if not (line := self._child.stdout.readline()):
                raise ChildProcessError("its process ended")
        except BaseException:
            self._stop()
            raise
        error, text = json.loads(line)
        if error:
            raise type(error, (Exception,), {})(text)
        return str(text)


def _end(child: subprocess.Popen[str]) -> None:
    with child:
        child.kill()


def _serve(answers: IO[str]) -> None:
    def answer(options: dict[str, Any] | None) -> None:
        try:
            from modelscope import snapshot_download

            result = "", str(snapshot_download(**options)) if options else ""
        except Exception as error:
            result = type(error).__name__, str(error)
        print(json.dumps(result), file=answers, flush=True)

    answer(None)
    for line in sys.stdin:  # read on during a download, so as to end with the parent
        threading.Thread(target=answer, args=(json.loads(line),)).start()
    os._exit(0)


if __name__ == "__main__":
    with os.fdopen(os.dup(1), "w") as private:
        os.dup2(2, 1)  # modelscope prints
        _serve(private)
