"""Every unfinished request, with its output so far. An engine can be rebuilt from this alone."""

from __future__ import annotations

import math
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

import msgspec

from nbinfer.errors import NbinferError
from nbinfer.protocol.messages import Delta, Failure, Output, Request, Submit
from nbinfer.supervisor.preprocessor import Prepared
from nbinfer.supervisor.prompts import PromptTooLong
from nbinfer.text.stream import Piece

_PREPARED_AT_ONCE = 256  # so that a long run of bad rows cannot hold up the loop
_PREPARING_SECONDS = 0.25  # nor a run of long ones


@dataclass(eq=False)
class Group:
    """The requests of one call."""

    submit: Submit  # without its requests
    queued: deque[Request]
    has_success: bool = False  # one of them has finished well


@dataclass(eq=False)
class Entry:
    request: Request
    group: Group
    prepared: Prepared
    delivered: int  # output tokens that the client has
    strikes: int = 0  # crashes blamed on it since it was last cleared
    cleared_at: int = 0  # with so many output tokens, it is past the latest of them
    crashes: int = 0  # all crashes blamed on it
    last_kernel: str | None = None  # in flight at the latest one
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
        released = Piece.joined(pieces)
        tokens = task.output[self.delivered : self.delivered + released.tokens]
        self.delivered += released.tokens
        logprobs, self._logprobs = self._logprobs[: released.tokens], self._logprobs[released.tokens :]
        if output.scores:
            del output.scores[self.prepared.forced]
        return Delta(
            task.id,
            output.prompt_tokens or len(task.prompt),
            output.cached_tokens,
            released.text,
            tokens,
            None if config.logprobs is None else logprobs,
            finish_reason,
            output.failure,
            output.scores,
            self.prepared.truncated,
            released.reasoning,
            image_tokens=max(output.prompt_tokens - len(task.prompt), 0),
        )

    def on_its_own(self) -> Submit:
        """The request from its start, without the others that it came with."""
        task, settings = self.prepared.task, self.prepared.task.settings
        request = msgspec.structs.replace(self.request, output=[], settings=0 if settings else None)
        if self.prepared.truncated and not task.images:  # what the engine got, whatever session_len a rerun has
            tokens = task.prompt if request.answer is None else task.prompt[: task.scored_from]
            request = msgspec.structs.replace(request, text=None, messages=None, tokens=tokens, truncate_for=0)
        return Submit([request], [settings] if settings else [], self.group.submit.template_variables)


class Journal:
    """Requests are tokenized only as the engine has room. Calls take turns, so none waits for a long one."""

    def __init__(self) -> None:
        self.active: dict[int, Entry] = {}
        self._turns: deque[Group] = deque()
        self._queued: set[int] = set()  # a cancelled request leaves its group only when its turn comes

    def __bool__(self) -> bool:
        return bool(self.active or self._queued)

    def add(self, submit: Submit) -> None:
        if submit.requests:
            self._turns.append(Group(msgspec.structs.replace(submit, requests=[]), deque(submit.requests)))
            self._queued.update(request.id for request in submit.requests)

    def has_queued(self) -> bool:
        return bool(self._turns)

    def admit(
        self, window: int, prepare: Callable[[Request, Submit], Prepared | None]
    ) -> tuple[list[Entry], list[Delta]]:
        """Fill the window. Returns the new entries, and the last word on requests that need no engine."""
        entries: list[Entry] = []
        ended: list[Delta] = []
        deadline = time.thread_time() + _PREPARING_SECONDS
        while self._turns and len(self.active) < window and len(entries) + len(ended) < _PREPARED_AT_ONCE:
            if time.thread_time() > deadline:
                break
            group = self._turns.popleft()
            request = group.queued.popleft()
            if group.queued:
                self._turns.append(group)
            if request.id not in self._queued:
                continue
            self._queued.remove(request.id)
            try:
                prepared = prepare(request, group.submit)
            except PromptTooLong as error:
                failure = Failure("context_length_exceeded", str(error))
                ended.append(Delta(request.id, error.tokens, finish_reason="error", failure=failure))
            except NbinferError as error:
                ended.append(Delta(request.id, finish_reason="error", failure=Failure.of(error)))
            except Exception as error:  # submitted again, it would end one supervisor after another
                failure = Failure("internal_error", f"The request could not be prepared: {error!r}")
                ended.append(Delta(request.id, finish_reason="error", failure=failure))
            else:
                if prepared is None:
                    ended.append(Delta(request.id, finish_reason="stop", scores=[-math.inf]))
                elif request.settings is None and len(prepared.task.prompt) == 1:
                    ended.append(Delta(request.id, 1, finish_reason="stop", scores=[]))
                else:
                    self.active[request.id] = Entry(request, group, prepared, delivered=len(request.output))
                    entries.append(self.active[request.id])
        return entries, ended

    def record(self, output: Output) -> Delta:
        delta = self.active[output.id].record(output)
        if delta.finish_reason:
            self.active.pop(output.id).group.has_success |= delta.failure is None
        return delta

    def cancel(self, ids: list[int]) -> list[int]:
        """Returns those that the engine may hold."""
        self._queued.difference_update(ids)
        if not self._queued:
            self._turns.clear()
        return [number for number in ids if self.active.pop(number, None)]
