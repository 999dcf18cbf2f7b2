"""How fast a pipeline reads and writes, measured from outside on random token ids."""

from __future__ import annotations

import random
import statistics
import time
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from nbinfer.errors import NbinferError

if TYPE_CHECKING:
    from nbinfer.client.pipeline import Pipeline
    from nbinfer.response import Response

SHORT_PROMPT = 16  # tokens


class Figure(NamedTuple):
    median: float
    low: float
    high: float

    @classmethod
    def of(cls, values: list[float]) -> Figure:
        return cls(statistics.median(values), min(values), max(values))

    def __str__(self) -> str:
        digits = 0 if self.median >= 100 else 1 if self.median >= 10 else 2
        return f"{self.median:.{digits}f} ({self.low:.{digits}f} to {self.high:.{digits}f})"


def interleaved(trials: Mapping[str, Callable[[], float]], rounds: int) -> dict[str, Figure]:
    """Each round runs every trial, in alternating order, so that a slow spell of the machine hits all of them."""
    values: dict[str, list[float]] = {name: [] for name in trials}
    for number in range(rounds):
        for name in reversed(values) if number % 2 else values:
            values[name].append(trials[name]())
    return {name: Figure.of(each) for name, each in values.items()}


def random_prompts(count: int, tokens: int, vocab_size: int) -> list[list[int]]:
    """New ones each time, which no cache has seen. They keep clear of the special tokens at either end."""
    return [random.Random().choices(range(vocab_size // 10, vocab_size // 2), k=tokens) for _ in range(count)]


def prefill_speed(pipe: Pipeline, tokens: int = 512, streams: int = 1) -> float:
    """Prompt tokens a second, from the call to the first new token of every stream."""
    tokens = min(tokens, _session_len(pipe) - 1)
    prompts = random_prompts(streams, tokens, pipe._opened.vocab_size)
    start = time.perf_counter()
    for chunk in pipe.stream_infer(prompts, max_new_tokens=1, ignore_eos=True):
        _require_success(chunk)
    return streams * tokens / (time.perf_counter() - start)


def decode_speed(pipe: Pipeline, streams: int = 1, tokens: int = 32, **gen_fields: Any) -> float:
    """New tokens a second, of all streams together, after short prompts."""
    length = min(SHORT_PROMPT, _session_len(pipe) // 2)
    return speed_after(pipe, random_prompts(streams, length, pipe._opened.vocab_size), tokens, **gen_fields)


def speed_after(pipe: Pipeline, prompts: list[Any], tokens: int, **gen_fields: Any) -> float:
    """The clock starts at the first chunk, which leaves out the prompts."""
    marks = [(time.perf_counter(), pipe.status().tokens_generated)]
    for chunk in pipe.stream_infer(prompts, max_new_tokens=tokens + 1, ignore_eos=True, **gen_fields):
        _require_success(chunk)
        if len(marks) == 1:
            marks.append((time.perf_counter(), pipe.status().tokens_generated))
    end, total = time.perf_counter(), pipe.status().tokens_generated
    # All of a short answer may come in one chunk, and is then timed from the call.
    start, before = next(mark for mark in reversed(marks) if mark[1] < total)
    return (total - before) / (end - start)


def _session_len(pipe: Pipeline) -> int:
    length = pipe.backend_config.session_len
    assert length
    return length


def _require_success(chunk: Response) -> None:
    if chunk.finish_reason in ("error", "abort"):
        raise NbinferError(f"A timed request did not finish: {chunk.error or 'the pipeline was closed.'}")
