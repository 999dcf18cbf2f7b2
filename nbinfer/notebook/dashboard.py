"""A pipeline's state, queue, plots and crashes, kept current by a thread, with restart and stop buttons."""

from __future__ import annotations

import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import datetime
from typing import Any, NamedTuple

from msgspec.structs import replace

from nbinfer.client.pipeline import Pipeline
from nbinfer.display import crash_card, frontend, markup
from nbinfer.display.answers import processes, replica_facts, status_card
from nbinfer.display.markup import Html
from nbinfer.errors import NbinferError
from nbinfer.wording import count, duration, joined, model_name, size, speed

_REFRESH_SECONDS = 1.0
_SHORTEST_SPAN, _LONGEST_SPAN = 30.0, 180.0  # seconds in a plot
_SNAPSHOT_SECONDS = 5.0  # at least, between updates of the saved form
_WIDTH, _HEIGHT, _HEADROOM = 300, 64, 0.88  # of a plot

_live: weakref.WeakKeyDictionary[Pipeline, _Dashboard] = weakref.WeakKeyDictionary()


class _Sample(NamedTuple):
    time: float
    tokens: int
    tokens_per_second: float
    memory_bytes: int
    gpu_bytes: int | None


class _View:
    """What is known of a pipeline, without a reference to it."""

    def __init__(self, pipe: Pipeline) -> None:
        self.samples: deque[_Sample] = deque(maxlen=int(_LONGEST_SPAN / _REFRESH_SECONDS))
        self.status, self.crashes = pipe.status(), pipe.crashes

    def update(self, pipe: Pipeline | None) -> None:
        if pipe is None:
            self.status = replace(self.status.without_engines("closed"), unfinished=0)
            return
        status = self.status = pipe.status()
        self.crashes = pipe.crashes
        now, last = time.time(), self.samples[-1] if self.samples else None
        if last and now - last.time < _REFRESH_SECONDS / 2:
            return
        rate = max(status.tokens_generated - last.tokens, 0) / (now - last.time) if last else 0.0
        self.samples.append(_Sample(now, status.tokens_generated, rate, status.memory_bytes, status.gpu_bytes))

    def text(self) -> str:
        return joined(model_name(self.status.model), self.status.state, *self._work())

    def html(self) -> Html:
        status = self.status
        engine = joined(processes(status), status.kernels) if status.engine_pid else ""
        return status_card(
            status,
            markup.facts([("Work", joined(*self._work())), ("Engine", engine), *replica_facts(status)]),
            self._plots(),
            markup.footnote(count(len(self.crashes), "crash", "crashes") if self.crashes else "No crashes"),
            crash_card.timeline(self.crashes),
        )

    def dated_html(self) -> Html:
        """For an output that will not be refreshed."""
        return markup.join(self.html(), markup.footnote(f"As of {time.strftime('%H:%M:%S')}"))

    def _work(self) -> list[str]:
        status = self.status
        queue = f"{count(status.unfinished, 'request')} running or waiting" if status.unfinished else "queue empty"
        return [queue, f"{count(status.tokens_generated, 'token')} generated", count(status.restarts, "restart")]

    def _plots(self) -> Html:
        if len(self.samples) < 2:
            return Html()
        now = self.samples[-1].time
        samples = [sample for sample in self.samples if now - sample.time <= _LONGEST_SPAN]
        span = max(now - samples[0].time, _SHORTEST_SPAN)
        marks = [max(now - datetime.fromisoformat(report.time).timestamp(), 0) for report in self.crashes]
        series: list[tuple[str, str, Callable[[float], str], str]] = [
            ("Throughput", "tokens_per_second", speed, markup.BLUE),
            ("Engine memory", "memory_bytes", size, markup.GREEN),
        ]
        if any(sample.gpu_bytes for sample in samples):
            series.append(("GPU memory, all programs", "gpu_bytes", size, markup.AMBER))
        plots = (
            _plot(title, [(now - each.time, getattr(each, name) or 0) for each in samples], marks, span, unit, colour)
            for title, name, unit, colour in series
        )
        return markup.line(*plots)


def _plot(
    title: str,
    points: Sequence[tuple[float, float]],
    marks: Sequence[float],
    span: float,
    unit: Callable[[float], str],
    colour: str,
) -> Html:
    """`points` are (seconds ago, value), oldest first. `marks` are the seconds since each crash."""
    peak = max(value for _, value in points)

    def across(age: float) -> str:
        return f"{_WIDTH * (1 - age / span):.1f}"

    curve = " ".join(
        f"{across(age)},{(_HEIGHT - 1) * (1 - _HEADROOM * value / (peak or 1)):.1f}" for age, value in points
    )
    area = f"{across(points[0][0])},{_HEIGHT} {curve} {across(points[-1][0])},{_HEIGHT}"
    crashes = "".join(
        f'<path d="M{across(age)} 0V{_HEIGHT}" stroke="rgb({markup.RED})" stroke-width="1.5" stroke-dasharray="3 2"/>'
        for age in marks
        if age <= span
    )
    drawing = Html(
        f'<svg role="img" width="{_WIDTH}" height="{_HEIGHT}" viewBox="0 0 {_WIDTH} {_HEIGHT}" style="display:block">'
        f'<rect width="{_WIDTH}" height="{_HEIGHT}" fill="currentColor" opacity="0.06"/>'
        f'<polygon points="{area}" fill="rgb({colour})" opacity="0.2"/>'
        f'<polyline points="{curve}" fill="none" stroke="rgb({colour})" stroke-width="1.5"/>{crashes}</svg>'
    )
    return markup.tag(
        "div",
        "display:inline-block;margin:6px 16px 0 0;vertical-align:top",
        markup.line(markup.faint(title), " ", markup.bold(unit(points[-1][1]))),
        drawing,
        markup.footnote(f"last {duration(span)} · peak {unit(peak)}"),
    )


def show(pipe: Pipeline) -> None:
    """A pipeline has one live dashboard: a new one takes over the plots of the last, which freezes."""
    earlier = _live.pop(pipe, None)
    view = earlier.end() if earlier else _View(pipe)
    view.update(pipe)
    try:
        import ipywidgets
    except ImportError:
        hint = markup.footnote(markup.with_code("For live plots and buttons, `%pip install ipywidgets`."))
        frontend.CellOutput().show(view.text(), markup.join(view.dated_html(), hint))
    else:
        _live[pipe] = _Dashboard(pipe, view, ipywidgets)


class _Dashboard:
    """Two outputs: the widget, and under it a folded snapshot, since a saved notebook loses its widgets."""

    def __init__(self, pipe: Pipeline, view: _View, widgets: Any) -> None:
        self._pipe, self._view = weakref.ref(pipe), view
        self._ending = threading.Event()
        self._body = widgets.HTML(view.html(), layout={"margin": "0"})
        restart = widgets.Button(description="Restart", icon="refresh", tooltip="Start over in a new engine")
        stop = widgets.Button(description="Stop", icon="stop", tooltip="Close the pipeline, and free its memory")
        restart.on_click(self._restart)
        stop.on_click(self._stop)
        self._box = widgets.VBox([self._body, widgets.HBox([restart, stop])])
        self._widget_output, self._snapshot = frontend.CellOutput(), frontend.CellOutput()
        # Front ends without widgets fall back on the HTML.
        self._widget_output.show(view.text(), view.dated_html(), widget_id=self._box.model_id)
        self._save_snapshot()
        self._thread = threading.Thread(target=self._refresh, name="nbinfer dashboard", daemon=True)
        self._thread.start()

    def end(self) -> _View:
        self._ending.set()
        self._thread.join()
        return self._view

    def _refresh(self) -> None:
        view, saved, saved_at = self._view, self._view.text(), time.monotonic()
        try:
            while view.status.state != "closed" and not self._ending.wait(_REFRESH_SECONDS):
                view.update(self._pipe())
                self._body.value = view.html()
                # Only news is saved, so that an idle dashboard does not keep marking the notebook as changed.
                if view.text() != saved and time.monotonic() - saved_at > _SNAPSHOT_SECONDS:
                    saved, saved_at = view.text(), time.monotonic()
                    self._save_snapshot()
        finally:
            self._widget_output.finish(view.text(), view.dated_html())
            self._snapshot.finish("", "")
            self._box.close()

    def _save_snapshot(self) -> None:
        title = f"Snapshot of {time.strftime('%H:%M:%S')}, for the saved notebook"
        self._snapshot.show(self._view.text(), markup.root(markup.faint(markup.folded(title, self._view.html()))))

    def _restart(self, button: object) -> None:
        # Not waited for, which would hold up the notebook: the next refreshes show how it goes.
        if pipe := self._pipe():
            with suppress(NbinferError):  # it was closed just now
                pipe.client.begin_restart()

    def _stop(self, button: object) -> None:
        if pipe := self._pipe():
            pipe.close()
