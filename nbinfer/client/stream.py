"""A call's answers, chunk by chunk."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from queue import Empty, SimpleQueue

from nbinfer.client.call import Call
from nbinfer.client.connection import Connection
from nbinfer.client.event import WAKE_EVERY
from nbinfer.client.outcome import report_outcome
from nbinfer.response import Response


class Stream(Iterator[Response]):
    """Submits its call, and keeps `owner` alive. Closing it, dropping it or an interrupt cancels the call."""

    def __init__(self, connection: Connection, call: Call, whole_answers: bool, owner: object) -> None:
        self._connection, self._call, self._whole_answers, self._owner = connection, call, whole_answers, owner
        self._rows = {(row.response.index, row.response.sample): row for row in call.rows.values()}
        self._chunks: SimpleQueue[Response | None] = SimpleQueue()  # None ends it
        self._ended = False
        self.while_waiting: Callable[[], object] = lambda: None
        self.close = weakref.finalize(self, connection.cancel, call)
        # The call must not refer to the stream, or dropping the stream would cancel nothing.
        call.on_chunk = partial(_enqueue, self._chunks)
        call.done.add_callback(partial(self._chunks.put, None))
        for row in call.rows.values():
            if row.failure:  # a bad prompt has ended already
                call.on_chunk(row.response)
        connection.submit(call)

    def __next__(self) -> Response:
        with self._connection.cancel_on_interrupt(self._call):
            while not self._ended:
                try:
                    chunk = self._chunks.get(timeout=WAKE_EVERY)
                except Empty:
                    self.while_waiting()
                    continue
                if chunk is None:
                    self._ended = True
                    report_outcome(self._call, self._connection.notices, was_cancelled=not self.close.alive)
                elif chunk.error and not self._call.is_batch:
                    continue  # a lone prompt raises instead
                elif chunk.finish_reason:
                    whole = self._rows[chunk.index, chunk.sample].read()
                    chunk.parsed, chunk.parse_error, chunk.cut_off = whole.parsed, whole.parse_error, whole.cut_off
                    return whole if self._whole_answers else chunk
                elif not self._whole_answers:
                    return chunk
        raise StopIteration


def _enqueue(chunks: SimpleQueue[Response | None], chunk: Response) -> None:
    """Scripts for lmdeploy expect the chunk that ends an answer to be empty, so the last one is split in two."""
    if chunk.token_ids or chunk.text or chunk.reasoning:
        chunks.put(replace(chunk, finish_reason=None, error=None, error_code=None))
    if chunk.finish_reason:
        logprobs: list[dict[int, float]] | None = None if chunk.logprobs is None else []
        chunks.put(replace(chunk, text="", reasoning=None, token_ids=[], logprobs=logprobs))
