"""A pipeline's log file. A full or read-only disk costs the log, and nothing else."""

from __future__ import annotations

import logging
import os
import time
from collections import deque
from contextlib import suppress
from logging.handlers import RotatingFileHandler
from pathlib import Path
from typing import TextIO

from nbinfer.system.folders import home, newest_first

_FILE_BYTES = 4 << 20
_FILES_KEPT = 40

log = logging.getLogger("nbinfer.supervisor")


def folder() -> Path:
    return home() / "logs"


def open_log(path: Path) -> TextIO:
    return path.open(encoding="utf-8", errors="replace", newline="\n")


def tail(file: TextIO, lines: int | None) -> list[str]:
    """The last lines of an open log, and of the file that it has taken over from."""
    last: deque[str] = deque(maxlen=lines)
    with suppress(FileNotFoundError), open_log(Path(f"{file.name}.1")) as older:
        last.extend(older)
    last.extend(file)
    return list(last)


def start_logging() -> Path:
    """Raises OSError if the file cannot be made."""
    logging.raiseExceptions = False
    log.propagate = False
    log.setLevel(logging.INFO)
    log.addHandler(logging.NullHandler())
    folder().mkdir(mode=0o700, parents=True, exist_ok=True)
    folder().chmod(0o700)  # it may have been there
    path = folder() / f"{time.strftime('%Y%m%d-%H%M%S', time.gmtime())}-{os.getpid()}.log"
    handler = RotatingFileHandler(path, maxBytes=_FILE_BYTES, backupCount=1, encoding="utf-8")
    path.chmod(0o600)
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s"))
    log.addHandler(handler)
    for old in newest_first(folder(), "*.log*")[_FILES_KEPT:]:
        with suppress(OSError):
            old.unlink()
    return path
