"""Runs a request's logits processors, which are the user's own code."""

from __future__ import annotations

import math
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr
from typing import Any

import torch
from torch import Tensor

from nbinfer import user_modules
from nbinfer.crash.flight_recorder import FlightRecorder, UserCall
from nbinfer_engine.diagnostics.failures import RowFailed, fatal_kind, logits_flaw
from nbinfer_engine.scheduling.sequence import Sequence


class Processors:
    def __init__(self, flight_recorder: FlightRecorder) -> None:
        self._flight_recorder = flight_recorder

    def apply(self, sequence: Sequence, logits: Tensor) -> Tensor:
        """`logits` may be changed in place."""
        settings = sequence.task.settings
        assert settings is not None
        if not isinstance(processors := sequence.processors, user_modules.Unpickled):
            sys.path += [entry for entry in settings.import_path if entry not in sys.path]
            with self._user_code(sequence, "<unpickling>"):
                processors = sequence.processors = user_modules.loads(settings.processors)
        with processors.modules.in_place():
            for processor in processors:
                logits = self._call(processor, sequence, logits)
        return logits

    def _call(self, processor: Callable[[Any, Any], Any], sequence: Sequence, logits: Tensor) -> Tensor:
        function = getattr(processor, "func", processor)  # look through functools.partial
        name = str(getattr(function, "__name__", type(function).__name__))[:200]
        with self._user_code(sequence, name):
            result = processor(torch.tensor(sequence.tokens, device=logits.device), logits)
            if not hasattr(result, "shape") or tuple(result.shape) != logits.shape:
                got = f"shape {tuple(result.shape)}" if hasattr(result, "shape") else type(result).__name__
                raise TypeError(f"it must return logits of shape {tuple(logits.shape)}, but returned {got}")
            # A copy, since the processor may return a tensor that it keeps.
            logits = torch.as_tensor(result).to(logits, copy=True)
            best = float(logits.max())  # on a GPU, this also brings the processor's faults to light
        if not math.isfinite(best):
            raise RowFailed(
                "invalid_logits",
                f"Your logits processor {name} returned logits with {logits_flaw(best)}. It must leave at least "
                "one finite value; to force a token, set the others to -inf.",
            )
        return logits

    @contextmanager
    def _user_code(self, sequence: Sequence, name: str) -> Iterator[None]:
        self._flight_recorder.user_call.set(UserCall(sequence.task.id, name))
        self._flight_recorder.mark()
        try:
            # Crash reports quote stderr, and what a user prints may be private.
            with redirect_stderr(sys.stdout):
                yield
        except BaseException as error:
            if fatal_kind(error):
                raise
            self._flight_recorder.user_call.set(None)
            frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename != __file__]
            where = f" (line {frames[-1].lineno}, in {frames[-1].name})" if frames else ""
            message = f"Your logits processor {name} failed: {type(error).__name__}: {error}{where}"
            raise RowFailed("logits_processor_failed", message.encode(errors="replace").decode()) from None
        self._flight_recorder.user_call.set(None)
