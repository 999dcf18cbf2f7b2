"""A handle on a call that is under way."""

from __future__ import annotations

import threading
from collections.abc import Generator
from contextlib import suppress
from typing import Any

from nbinfer.client.call import Call
from nbinfer.client.connection import Connection
from nbinfer.client.event import WAKE_EVERY
from nbinfer.client.outcome import report_outcome
from nbinfer.display.answers import job_html
from nbinfer.response import Response


class Job:
    """What `Pipeline.submit` returns. It can be awaited."""

    def __init__(self, owner: object, connection: Connection, call: Call) -> None:
        self._owner = owner  # keeps the pipeline from being collected, and so closed, under a running job
        self._connection, self._call = connection, call
        self._has_warned = False
        self._cancelled_in: threading.Thread | None = None

    @property
    def responses(self) -> list[Response]:
        """Each prompt's answer so far. An unfinished one has no `finish_reason`."""
        return self._call.responses()

    def done(self) -> bool:
        return self._call.done.is_set

    def cancel(self) -> None:
        """Stop now. Unfinished rows keep their text, and end as "abort"."""
        self._cancelled_in = threading.current_thread()
        self._connection.cancel(self._call)
        self._call.done.wait()

    def result(self, timeout: float | None = None) -> Any:
        """What `pipe(...)` would return or raise. After `timeout` seconds, TimeoutError; the job goes on."""
        # A loop that polls with a timeout would leave a bar for each turn.
        with self._connection.show_progress(self._call, None if timeout is None else False, "the job goes on") as tick:
            if not self._call.done.wait(timeout, tick):
                raise TimeoutError(f"The job is not done after {timeout} s. It goes on; ask again, or cancel() it.")
        return self._outcome(was_cancelled=self._cancelled_in is threading.current_thread())

    def __await__(self) -> Generator[Any, None, Any]:
        import asyncio

        loop = asyncio.get_running_loop()
        done = loop.create_future()
        was_cancelled = self._cancelled_in is threading.current_thread()  # a later cancel is another task's

        def wake() -> None:
            with suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(done.set_result, None)

        self._call.done.add_callback(wake)
        # Lone prompts are often awaited by the hundred.
        shown = self._connection.show_progress(self._call, None if self._call.is_batch else False, "stopped")
        with shown as tick, self._connection.cancel_on_interrupt(self._call):
            while not done.done():
                yield from asyncio.wait([done], timeout=WAKE_EVERY).__await__()
                tick()
        return self._outcome(was_cancelled)

    def __repr__(self) -> str:
        rows, done = len(self._call.rows), self._call.tally(self._connection.status()).done
        return f"<Job: {done} of {rows} rows done{', stopped' * (self.done() and done < rows)}>"

    def _repr_html_(self) -> str:
        return job_html(self.responses)

    def _outcome(self, was_cancelled: bool) -> Any:
        report_outcome(self._call, self._connection.notices, was_cancelled, self._has_warned)
        self._has_warned = True
        return self._call.result()
