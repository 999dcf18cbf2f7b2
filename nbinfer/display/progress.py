"""Progress of a load, a call or a durable batch, drawn by the thread that waits for it."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Callable, Iterator, Sized
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from nbinfer.display import frontend, markup, tracebacks
from nbinfer.protocol.messages import Status
from nbinfer.wording import count, duration, joined, model_name, size, speed

_QUIET_SECONDS = 1.0  # whatever ends sooner shows nothing
# Updates thin out as time passes, since some front ends and runners keep every one.
_SHORTEST_PAUSE, _LONGEST_PAUSE, _PAUSE_PER_SECOND = 0.25, 10.0, 0.1
_RATE_SAMPLES = 20
_STAGES = {"downloading": "Downloading", "importing": "Starting an engine for", "loading": "Loading"}


Ticking = AbstractContextManager[Callable[[], None]]  # gives a function to call often, which draws if that is due


class CallProgress(Protocol):
    """The counts of a call that is under way."""

    unfinished: int
    failed: int
    tokens: int

    @property
    def rows(self) -> Sized: ...

    def count_done(self) -> int: ...


class _Frame(NamedTuple):
    text: str
    fraction: float | None = None
    colour: str = markup.BLUE

    def html(self) -> str:
        if self.fraction is None:
            return markup.root(markup.faint(self.text)) if self.text else ""
        return markup.root(markup.bar(self.fraction, self.colour), self.text)


class _Meter:
    """Shows frames, at a limited rate. `wanted` is True for always, False for never and None for where it helps."""

    def __init__(self, describe: Callable[[], _Frame], wanted: bool | None = None) -> None:
        self._describe, self._began = describe, time.monotonic()
        # A pool of threads would draw over each other, or into other cells.
        helps = frontend.in_main_thread() and (frontend.in_notebook() or frontend.in_terminal())
        self._due = 0.0 if wanted else _QUIET_SECONDS if wanted is None and helps else float("inf")
        self._output = frontend.CellOutput() if frontend.in_notebook() else frontend.TerminalLine()
        self._visible = bool(wanted)

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self._began

    def tick(self) -> None:
        if (elapsed := self.elapsed) >= self._due:
            self._due = elapsed + min(max(elapsed * _PAUSE_PER_SECOND, _SHORTEST_PAUSE), _LONGEST_PAUSE)
            self._visible = True
            frame = self._describe()
            self._output.show(frame.text, frame.html())

    @contextmanager
    def showing(self, if_stopped: Callable[[], _Frame], if_ended: Callable[[], _Frame]) -> Iterator[Callable[[], None]]:
        try:
            yield self.tick
        except BaseException as error:
            tracebacks.shorten(error)
            self._finish(if_stopped())
            raise
        self._finish(if_ended())

    def _finish(self, frame: _Frame) -> None:
        if self._visible:
            self._output.finish(frame.text, frame.html())


class _Rate:
    """How fast a count has grown of late."""

    def __init__(self, *start: int) -> None:
        self._samples = deque([(time.monotonic(), total) for total in start], maxlen=_RATE_SAMPLES)

    def update(self, total: int) -> float:
        now = time.monotonic()
        self._samples.append((now, total))
        then, earlier = self._samples[0]
        return max(total - earlier, 0) / (now - then) if now > then else 0.0


def loading(status: Callable[[], Status]) -> Ticking:
    """The progress of an engine that starts."""
    download = _Rate()

    def describe() -> _Frame:
        now = status()
        name, stage = model_name(now.model) or "the model", now.loading
        title = f"{_STAGES.get(stage.stage if stage else 'importing', 'Loading')} {name}"
        if not (stage and stage.total_bytes):
            return _Frame(joined(title, stage and stage.done_bytes and size(stage.done_bytes), duration(meter.elapsed)))
        rate = download.update(stage.done_bytes) if stage.stage == "downloading" else 0
        left = rate and f"{size(rate)}/s · {duration(max(stage.total_bytes - stage.done_bytes, 0) / rate)} left"
        text = joined(title, f"{size(stage.done_bytes)} of {size(stage.total_bytes)}", left)
        return _Frame(text, stage.done_bytes / stage.total_bytes)

    def loaded() -> _Frame:
        now = status()
        return _Frame(f"Loaded {model_name(now.model)} in {duration(meter.elapsed)}" if now.state == "ready" else "")

    meter = _Meter(describe)
    return meter.showing(lambda: _Frame(""), loaded)


def running(call: CallProgress, status: Callable[[], Status], wanted: bool | None, if_stopped: str) -> Ticking:
    """The progress of a call. A batch leaves a last line behind; a lone prompt, nothing."""
    total, tokens_before = len(call.rows), call.tokens
    row_rate, token_rate = _Rate(total - call.unfinished), _Rate(tokens_before)

    def frame(colour: str, *details: object) -> _Frame:
        if total == 1 and not wanted:
            doing = f"Generating · {count(call.tokens, 'token')}" if call.tokens else "Reading the prompt"
            return _Frame(joined(doing, *details))
        done = call.count_done()
        text = joined(f"{done:,}/{total:,} rows", call.failed and f"{call.failed:,} failed", *details)
        return _Frame(text, done / total if total else 1, colour)

    def describe() -> _Frame:
        rows, tokens = row_rate.update(total - call.unfinished), token_rate.update(call.tokens)
        if status().state in ("starting", "restarting"):
            return frame(markup.AMBER, "waiting for a new engine")
        return frame(markup.BLUE, tokens and speed(tokens), rows and f"{duration(call.unfinished / rows)} left")

    def ended() -> _Frame:
        average = (call.tokens - tokens_before) / max(meter.elapsed, 1e-3)
        stopped = "stopped" * (call.count_done() < total)
        colour = markup.AMBER if call.failed or stopped else markup.GREEN
        return frame(colour, stopped, average and speed(average), duration(meter.elapsed))

    meter = _Meter(describe, wanted)
    if total > 1 or wanted:
        return meter.showing(lambda: frame(markup.AMBER, if_stopped), ended)
    return meter.showing(lambda: _Frame(""), lambda: _Frame(""))


@dataclass
class Tally:
    """A durable batch's rows so far."""

    total: int | None = None
    done: int = 0  # the restored and the failed ones among them
    restored: int = 0
    failed: int = 0
    unsaved: int = 0


class Activity(NamedTuple):
    tokens: int
    waiting: str = ""  # for what, if nothing is being generated


def mapping(tally: Tally, activity: Callable[[], Activity], wanted: bool | None, if_stopped: str) -> Ticking:
    """The progress of `map` or `classify`."""
    row_rate, token_rate = _Rate(0), _Rate(0)

    def frame(colour: str, *details: object) -> _Frame:
        rows = count(tally.done, "row") if tally.total is None else f"{tally.done:,}/{tally.total:,} rows"
        counts = {"from the checkpoint": tally.restored, "failed": tally.failed, "not saved": tally.unsaved}
        text = joined(rows, *(number and f"{number:,} {what}" for what, number in counts.items()), *details)
        return _Frame(text, tally.done / tally.total if tally.total else None, colour)

    def describe() -> _Frame:
        now = activity()
        rows, tokens = row_rate.update(tally.done - tally.restored), token_rate.update(now.tokens)
        if now.waiting:
            return frame(markup.AMBER, now.waiting)
        left = rows and tally.total and f"{duration((tally.total - tally.done) / rows)} left"
        return frame(markup.AMBER if tally.unsaved else markup.BLUE, tokens and speed(tokens), left)

    def ended() -> _Frame:
        average = activity().tokens / max(meter.elapsed, 1e-3)
        colour = markup.GREEN if tally.done == tally.total and not tally.failed else markup.AMBER
        return frame(colour, average and speed(average), duration(meter.elapsed))

    meter = _Meter(describe, wanted)
    return meter.showing(lambda: frame(markup.AMBER, if_stopped), ended)
