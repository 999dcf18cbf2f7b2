"""Sends the outputs of a few quick steps as one message, since waking the supervisor and client slows the kernels."""

from __future__ import annotations

import time
from collections.abc import Callable

from nbinfer.protocol.messages import StepOutputs, TaskOutput
from nbinfer_engine.scheduling.sequence import Sequence

_LONGEST_WAIT = 0.08  # seconds; a stream still looks smooth
_MOST_STEPS = 5


class OutputBuffer:
    """What a crash takes with it was never delivered, and is computed again."""

    def __init__(self, send: Callable[[StepOutputs], None]) -> None:
        self._send = send
        self._held: list[TaskOutput] = []
        self._steps = 0
        self._sent_at = self._stepped_at = time.monotonic()

    def add(self, outputs: list[TaskOutput], sequences: list[Sequence]) -> None:
        now = time.monotonic()
        next_step_ends, self._stepped_at = 2 * now - self._stepped_at, now
        self._held += outputs
        self._steps += 1
        is_late = self._steps >= _MOST_STEPS or next_step_ends - self._sent_at > _LONGEST_WAIT
        if is_late or any(output.finish_reason for output in outputs) or any(map(_is_watched, sequences)):
            self.flush()

    def flush(self) -> None:
        if self._held:
            self._send(StepOutputs(self._held))
        self._held, self._steps, self._sent_at = [], 0, time.monotonic()


def _is_watched(sequence: Sequence) -> bool:
    """Blame needs to know exactly how far a suspect, or a request with a user's function, has got."""
    task = sequence.task
    return bool(task.alone_until or (task.settings and task.settings.processors))
