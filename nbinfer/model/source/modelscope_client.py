"""ModelScope's `snapshot_download`, in a child process: it imports torch, and it takes no timeout."""

from __future__ import annotations

import json
import os
import sys
import threading
import weakref
from typing import Any

from nbinfer.errors import ModelError
from nbinfer.system.processes import Worker, answer_parent


class ModelScopeClient:
    """`arguments` go with every call."""

    def __init__(self, **arguments: Any) -> None:
        self._arguments = arguments
        self._start()

    def snapshot_download(self, timeout: float | None = None, **options: Any) -> str:
        if not self._stop.alive:
            self._start()
        return self._ask(self._arguments | options, timeout)

    def _start(self) -> None:
        self._child = Worker(__name__)
        self._stop = weakref.finalize(self, self._child.close)
        try:
            self._ask({}, None)
        except Exception as error:
            raise ModelError(
                f"LMDEPLOY_USE_MODELSCOPE is set, but modelscope cannot be imported ({error}). Run `pip install "
                "modelscope`, or unset it."
            ) from None

    def _ask(self, options: dict[str, Any], timeout: float | None) -> str:
        try:
            error, text = self._child.ask(options, timeout)
        except BaseException:
            self._stop()
            raise
        if error:
            raise type(error, (Exception,), {})(text)
        return str(text)


def _answer(options: dict[str, Any]) -> None:
    """Without options, it only imports."""
    try:
        from modelscope import snapshot_download

        answer_parent(["", str(snapshot_download(**options)) if options else ""])
    except BaseException as error:  # also SystemExit, which would end only this thread and leave the parent waiting
        answer_parent([type(error).__name__, str(error)])


if __name__ == "__main__":
    for line in sys.stdin:  # read on during a download, so as to end with the parent
        threading.Thread(target=_answer, args=(json.loads(line),)).start()
    os._exit(0)
