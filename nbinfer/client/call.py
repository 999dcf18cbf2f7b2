"""The rows of one call, filled in by the connection's thread and read by the caller's."""

from __future__ import annotations

import threading
from concurrent.futures import Future
from dataclasses import dataclass, replace
from queue import SimpleQueue
from typing import Any

import msgspec

from nbinfer.errors import NbinferError
from nbinfer.protocol import Delta, Request, Settings, Submit
from nbinfer.response import Response


@dataclass(slots=True)
class Row:
    request: Request
    response: Response
    error: NbinferError | None = None
    scores: list[float] | None = None


class Call:
    def __init__(self, settings: list[Settings], template_variables: dict[str, Any], streaming: bool) -> None:
        self.rows: dict[int, Row] = {}
        self.unfinished = self.failed = self.tokens = 0
        self.fatal: NbinferError | None = None  # what ended the whole call
        self.done: Future[None] = Future()
        self.done.set_running_or_notify_cancel()
        self.chunks: SimpleQueue[Response | None] | None = SimpleQueue() if streaming else None  # None ends it
        self._settings, self._template_variables = settings, template_variables
        self._lock = threading.Lock()

    def add(self, request: Request, index: int) -> None:
        self.rows[request.id] = Row(request, Response("", 0, 0, index=index, sample=request.sample))
        self.unfinished += 1

    def open_ids(self) -> list[int]:
        return [number for number, row in self.rows.items() if row.response.finish_reason is None]

    def submission(self) -> Submit:
        """What is left to do. Resuming is submitting again."""
        rows = map(self.rows.__getitem__, self.open_ids())
        requests = [msgspec.structs.replace(row.request, output=row.response.token_ids) for row in rows]
        return Submit(requests, self._settings, self._template_variables)

    def apply(self, delta: Delta, error: NbinferError | None = None) -> None:
        row = self.rows[delta.id]
        whole = row.response
        chunk = Response(
            delta.text,
            whole.generate_token_len + len(delta.tokens),
            delta.prompt_tokens or whole.input_token_len,
            delta.finish_reason,
            delta.tokens,
            delta.logprobs,
            index=whole.index,
            sample=whole.sample,
            # A resumed request finds a different cache, but the first answer is the one that counts.
            cached_tokens=whole.cached_tokens if whole.input_token_len else delta.cached_tokens,
            error=delta.failure.message if delta.failure else None,
            error_code=delta.failure.code if delta.failure else None,
        )
        with self._lock:
            whole.extend(chunk)
            row.error, row.scores = error, delta.scores
        self.unfinished -= delta.finish_reason is not None
        self.failed += delta.failure is not None
        self.tokens += len(delta.tokens)
        if self.chunks is not None:
            # Scripts for lmdeploy expect the chunk that closes an answer to be empty.
            if chunk.token_ids:
                self.chunks.put(replace(chunk, finish_reason=None, error=None, error_code=None))
            if chunk.finish_reason:
                self.chunks.put(replace(chunk, text="", token_ids=[], logprobs=None if chunk.logprobs is None else []))

    def close(self) -> None:
        if self.chunks is not None:
            self.chunks.put(None)
        self.done.set_result(None)

    def responses(self) -> list[Response]:
        """A snapshot: one for each prompt, in order."""
        by_prompt: dict[int, list[Response]] = {}
        with self._lock:
            for row in self.rows.values():
                by_prompt.setdefault(row.response.index, []).append(_snapshot(row.response))
        return [replace(each[0], samples=each) if len(each) > 1 else each[0] for each in by_prompt.values()]


def _snapshot(response: Response) -> Response:
    return response if response.finish_reason else Response("", 0, 0).extend(response)
