"""Where output goes: a notebook cell or a terminal. A failure to show something never fails the call behind it."""

from __future__ import annotations

import shutil
import sys
import threading
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any, TextIO

from nbinfer.response import Response
from nbinfer.wording import printable

_WIDGET_VIEW = "application/vnd.jupyter.widget-view+json"


def shell() -> Any:
    """The running IPython shell, or None. If there is one, IPython is imported already."""
    get_ipython = getattr(sys.modules.get("IPython"), "get_ipython", None)
    return get_ipython() if get_ipython else None


def in_notebook() -> bool:
    return getattr(shell(), "kernel", None) is not None


def in_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def in_cell() -> bool:
    """Whether a display would land in the caller's cell. One from another thread lands in any cell that is running."""
    return in_notebook() and in_main_thread()


def in_terminal() -> bool:
    try:
        return sys.stderr.isatty()
    except (AttributeError, OSError, ValueError):  # it is None, a stand-in or closed
        return False


def show(text: str, html: str) -> None:
    if in_notebook():
        CellOutput().show(text, html)
    else:
        print(printable(text))


def write(text: str, file: TextIO) -> None:
    """Without a model's escape sequences, which a terminal would obey."""
    print(printable(text), end="", file=file, flush=True)


def write_answer(chunks: Iterable[Response], write: Callable[[str, TextIO], None] = write) -> dict[int, Response]:
    """Write the first sample as it comes: its thought to stderr, and its answer to stdout. Returns all, by number."""
    samples: dict[int, Response] = {}
    try:
        for chunk in chunks:
            whole = samples.setdefault(chunk.sample, Response("", 0, 0)).extend(chunk)
            if chunk.sample == 0:
                answer_begins = whole.reasoning and chunk.text and chunk.text == whole.text
                write((chunk.reasoning or "") + ("\n\n" if answer_begins else ""), sys.stderr)
                write(chunk.text, sys.stdout)
    finally:
        if 0 in samples:
            write("\n", sys.stdout)
    return samples


class CellOutput:
    """One output of a cell. It appears on the first `show`, and later ones replace it."""

    def __init__(self) -> None:
        self._handle: Any = None

    def show(self, text: str, html: str, widget_id: str | None = None) -> bool:
        """False if it could not be shown."""
        from IPython import display

        bundle: dict[str, Any] = {"text/plain": printable(text), "text/html": html}
        if widget_id:
            bundle[_WIDGET_VIEW] = {"version_major": 2, "version_minor": 0, "model_id": widget_id}
        publish: Any = display.display
        try:
            if self._handle:
                self._handle.update(bundle, raw=True)
            else:
                self._handle = publish(bundle, raw=True, display_id=True)
        except (AttributeError, OSError, ValueError):  # IPython flushes stdout and stderr first, whatever they are
            return False
        return True

    def finish(self, text: str, html: str) -> None:
        self.show(text, html)


class TerminalLine:
    """One line of stderr, rewritten in place."""

    def __init__(self) -> None:
        self._width = 0

    def show(self, text: str, html: str) -> None:
        text = text[: shutil.get_terminal_size().columns - 1]  # a line that wraps cannot be rewritten
        self._write("\r" + text.ljust(self._width))
        self._width = len(text)

    def finish(self, text: str, html: str) -> None:
        self._write("\r" + text.ljust(self._width) + ("\n" if text else "\r"))

    def _write(self, text: str) -> None:
        with suppress(AttributeError, OSError, ValueError):
            sys.stderr.write(text)
            sys.stderr.flush()
