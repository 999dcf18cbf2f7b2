"""Every unfinished request, with its output so far. An engine can be rebuilt from this alone."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

import msgspec

from nbinfer.errors import PromptError
from nbinfer.protocol import Delta, Failure, Output, Request, Submit
from nbinfer.supervisor.intake import Prepared, PromptTooLong
from nbinfer.text.stream import Piece

_PREPARED_AT_ONCE = 256  # so that a long run of bad rows cannot hold up the loop


@dataclass(eq=False)
class Entry:
    request: Request
    submit: Submit
    prepared: Prepared
    delivered: int  # output tokens that the client has
    strikes: int = 0  # crashes blamed on it since its last token
    crashes: int = 0  # all crashes blamed on it
    _logprobs: list[dict[int, float]] = field(default_factory=list)  # of the tokens not yet delivered

    def record(self, output: Output) -> Delta:
        """Add one of the engine's outputs, and return what the client may now see."""
        task, config, stream = self.prepared.task, self.prepared.config, self.prepared.stream
        finish_reason, pieces = output.finish_reason, []
        if output.token is not None and (config.include_stop_str_in_output or output.token not in task.stop_ids):
            task.output.append(output.token)
            if output.logprobs is not None:
                self._logprobs.append(output.logprobs)
            pieces.append(stream.push(output.token, may_stop=len(task.output) > (config.min_new_tokens or 0)))
        if stream.stopped:
            finish_reason = "stop"
        elif finish_reason:
            pieces.append(stream.flush())
        released = Piece("".join(piece.text for piece in pieces), sum(piece.tokens for piece in pieces))
        tokens = task.output[self.delivered : self.delivered + released.tokens]
        self.delivered += released.tokens
        logprobs, self._logprobs = self._logprobs[: released.tokens], self._logprobs[released.tokens :]
        return Delta(
            task.id,
            len(task.prompt),
            output.cached_tokens,
            released.text,
            tokens,
            None if config.logprobs is None else logprobs,
            finish_reason,
            output.failure,
            output.scores,
        )

    def on_its_own(self) -> Submit:
        """The request from its start, without the others that it came with."""
        settings = self.prepared.task.settings
        request = msgspec.structs.replace(self.request, output=[], settings=0 if settings else None)
        return Submit([request], [settings] if settings else [], self.submit.template_variables)


class Journal:
    """Requests are tokenized only as the engine has room. Calls take turns, so none waits for a long one."""

    def __init__(self) -> None:
        self.active: dict[int, Entry] = {}
        self._queued: deque[tuple[Submit, deque[Request]]] = deque()

    def __bool__(self) -> bool:
        return bool(self.active or self._queued)

    def add(self, submit: Submit) -> None:
        if submit.requests:
            self._queued.append((Submit([], submit.settings, submit.template_variables), deque(submit.requests)))

    def can_admit(self, window: int) -> bool:
        return bool(self._queued) and len(self.active) < window

    def admit(self, window: int, prepare: Callable[[Request, Submit], Prepared]) -> tuple[list[Entry], list[Delta]]:
        """Fill the window. Returns the new entries, and the last word on requests that need no engine."""
        entries: list[Entry] = []
        ended: list[Delta] = []
        while self.can_admit(window) and len(entries) + len(ended) < _PREPARED_AT_ONCE:
            submit, requests = turn = self._queued.popleft()
            request = requests.popleft()
            if requests:
                self._queued.append(turn)
            try:
                prepared = prepare(request, submit)
            except PromptTooLong as error:
                failure = Failure("context_length_exceeded", str(error))
                ended.append(Delta(request.id, error.tokens, finish_reason="error", failure=failure))
            except PromptError as error:
                ended.append(Delta(request.id, finish_reason="error", failure=Failure.of(error)))
            else:
                if request.settings is None and len(prepared.task.prompt) == 1:
                    ended.append(Delta(request.id, 1, finish_reason="stop", scores=[]))
                else:
                    self.active[request.id] = Entry(request, submit, prepared, delivered=len(request.output))
                    entries.append(self.active[request.id])
        return entries, ended

    def record(self, output: Output) -> Delta:
        delta = self.active[output.id].record(output)
        if delta.finish_reason:
            del self.active[output.id]
        return delta

    def cancel(self, ids: Iterable[int]) -> list[int]:
        """Returns those that the engine may hold."""
        unwanted = set(ids)
        kept = ((submit, deque(one for one in requests if one.id not in unwanted)) for submit, requests in self._queued)
        self._queued = deque(turn for turn in kept if turn[1])
        return [number for number in unwanted if self.active.pop(number, None)]
