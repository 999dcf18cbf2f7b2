"""Handles on work that is under way."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Generator, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from queue import Empty
from typing import Any

from nbinfer.client.call import Call
from nbinfer.client.connection import Connection
from nbinfer.client.event import WAKE_EVERY
from nbinfer.display import progress, tracebacks
from nbinfer.errors import EngineCrashed
from nbinfer.response import Batch, Response


class Job:
    """What `Pipeline.submit` returns. It can be awaited."""

    def __init__(self, owner: object, connection: Connection, call: Call) -> None:
        self._owner = owner  # keeps the pipeline from being collected, and so closed, under a running job
        self._connection, self._call, self._is_batch = connection, call, call.is_batch
        self._warned = False
        self._cancelled_in: threading.Thread | None = None

    @property
    def responses(self) -> list[Response]:
        """Each prompt's answer so far. An unfinished one has no `finish_reason`."""
        return Batch(self._call.responses())

    def done(self) -> bool:
        return self._call.done.is_open

    def cancel(self) -> None:
        """Stop now. Unfinished rows keep their text, and end as "abort"."""
        self._cancelled_in = threading.current_thread()
        self._connection.cancel(self._call)
        self._call.done.wait()

    def result(self, timeout: float | None = None) -> Any:
        """What `pipe(...)` would return or raise. After `timeout` seconds, TimeoutError; the job goes on."""
        # A loop that polls with a timeout would leave a bar for each turn.
        with self._progress(None if timeout is None else False, "the job goes on") as tick:
            if not self._call.done.wait(timeout, tick):
                raise TimeoutError(f"The job is not done after {timeout} s. It goes on; ask again, or cancel() it.")
        return self._outcome(knows_of_stop=self._cancelled_in is threading.current_thread())

    def __await__(self) -> Generator[Any, None, Any]:
        import asyncio

        loop = asyncio.get_running_loop()
        done = loop.create_future()
        knows_of_stop = self._cancelled_in is threading.current_thread()  # a later one comes from another task

        def wake() -> None:
            with suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(done.set_result, None)

        self._call.done.when_open(wake)
        # Lone prompts are often awaited by the hundred.
        with self._progress(None if self._is_batch else False, "stopped") as tick, self._cancelled_if_interrupted():
            while not done.done():
                yield from asyncio.wait([done], timeout=WAKE_EVERY).__await__()
                tick()
        return self._outcome(knows_of_stop)

    def __repr__(self) -> str:
        rows, done = len(self._call.rows), progress.count_done(self._call)
        return f"<Job: {done} of {rows} rows done{', stopped' * (self.done() and done < rows)}>"

    def _repr_html_(self) -> str:
        from nbinfer.display.answers import job_html

        return job_html(self.responses)

    def _start(self) -> None:
        with self._cancelled_if_interrupted():
            self._connection.submit(self._call)

    def _run(self, use_tqdm: bool | None = None) -> Any:
        """Start, and wait: nobody else has this job, so an interrupt cancels it."""
        if_stopped = "stopped; the finished rows are in pipe.last_job" if self._is_batch else "stopped"
        with self._progress(use_tqdm, if_stopped) as tick, self._cancelled_if_interrupted():
            self._connection.submit(self._call)
            tick()
            self._call.done.wait(tick=tick)
        return self._outcome()

    def _progress(self, wanted: bool | None, if_stopped: str) -> AbstractContextManager[Callable[[], None]]:
        return progress.running(self._call, self._connection.status, wanted, if_stopped)

    def _outcome(self, knows_of_stop: bool = False) -> Any:
        self._conclude(knows_of_stop)
        return self.responses if self._is_batch else self.responses[0]

    @contextmanager
    def _cancelled_if_interrupted(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self._connection.cancel(self._call)
            tracebacks.shorten(error)
            raise

    def _conclude(self, knows_of_stop: bool) -> None:
        """Raise what ended the call or its lone prompt; else warn of stopped, failed and unparsed rows."""
        failed = [row for row in self._call.rows.values() if row.failure]
        error = self._call.fatal or (failed[0].error if failed and not self._is_batch else None)
        if error:
            if isinstance(error, EngineCrashed):
                error.responses = self.responses
            self._connection.notices.say(with_crashes=not isinstance(error, EngineCrashed))
            raise error.with_traceback(None)
        answers = [row.read() for row in self._call.rows.values()]
        summary = [] if self._warned else list(_shortfalls(answers))
        self._warned = True
        self._connection.notices.say(*summary, *(() if knows_of_stop else _stopped(answers)))


def _stopped(answers: list[Response]) -> Iterator[str]:
    if stopped := sum(answer.finish_reason == "abort" for answer in answers):
        which = f"{stopped} of {len(answers)} answers are" if len(answers) > 1 else "The answer is"
        yield f"{which} cut off, with finish_reason='abort': the job was cancelled, or its pipeline was closed."


def _shortfalls(answers: list[Response]) -> Iterator[str]:
    if failed := [answer for answer in answers if answer.error is not None]:
        yield (
            f"{len(failed)} of {len(answers)} rows failed, and have finish_reason='error'. "
            f"The first is row {failed[0].index}: {failed[0].error}"
        )
    if thinking := sum(answer.ran_out_thinking for answer in answers):
        yield ran_out_thinking(thinking, len(answers))
    if unparsed := [answer for answer in answers if answer.parse_error and answer.finish_reason in ("stop", "length")]:
        which = f"{len(unparsed)} of {len(answers)} answers have no parsed value. The first is row {unparsed[0].index}:"
        yield f"{which if len(answers) > 1 else 'The answer has no parsed value.'} {unparsed[0].parse_error}"


def ran_out_thinking(rows: int, total: int) -> str:
    which = f"In {rows:,} of {total:,} rows, the model" if total > 1 else "The model"
    return (
        f"{which} ran out of tokens while thinking, and gave no answer. Raise max_new_tokens, or set "
        "max_thinking_tokens below it."
    )


class Stream(Iterator[Response]):
    """The chunks of a started job. Closing it, dropping it or an interrupt cancels the job."""

    def __init__(self, job: Job, whole_answers: bool) -> None:
        self._job, self._whole_answers = job, whole_answers
        self._ended = False
        self._while_waiting: Callable[[], object] = int
        self._rows = {(row.response.index, row.response.sample): row for row in job._call.rows.values()}
        self.close = weakref.finalize(self, job._connection.cancel, job._call)

    def __next__(self) -> Response:
        chunks = self._job._call.chunks
        assert chunks is not None
        with self._job._cancelled_if_interrupted():
            while not self._ended:
                try:
                    chunk = chunks.get(timeout=WAKE_EVERY)
                except Empty:
                    self._while_waiting()
                    continue
                if chunk is None:
                    self._ended = True
                    self._job._conclude(knows_of_stop=not self.close.alive)
                elif chunk.error and not self._job._is_batch:
                    continue  # a lone prompt raises instead
                elif chunk.finish_reason:
                    whole = self._rows[chunk.index, chunk.sample].read()
                    chunk.parsed, chunk.parse_error, chunk.cut_off = whole.parsed, whole.parse_error, whole.cut_off
                    return whole if self._whole_answers else chunk
                elif not self._whole_answers:
                    return chunk
        raise StopIteration
