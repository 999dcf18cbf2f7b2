"""Shows an answer as it is written."""

from __future__ import annotations

import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import TextIO

from nbinfer.client.pipeline import Pipeline
from nbinfer.client.stream import Stream
from nbinfer.display import frontend
from nbinfer.display.answers import response_html
from nbinfer.response import Response
from nbinfer.wording import speed

# Each update carries the whole text, so they thin out as it grows. Jupyter drops output above 1 MB a second.
_PAUSE, _PAUSE_PER_CHARACTER = 0.08, 2e-5


class LiveAnswer:
    def __init__(self, pipe: Pipeline) -> None:
        self._pipe = pipe
        self._samples = {0: Response("", 0, 0)}
        self._output = frontend.CellOutput() if frontend.in_notebook() else None
        self._began = time.monotonic()
        self._due = 0.0
        self._shown = ""

    @property
    def response(self) -> Response:
        """What has arrived so far."""
        first = Response("", 0, 0).extend(self._samples[0])
        if len(self._samples) > 1:
            first.samples = [sample for _, sample in sorted(self._samples.items())]
        return first

    def follow(self, stream: Iterator[Response]) -> None:
        """Returns when the answer is whole. Whatever else ends it cancels the work, and leaves the text so far."""
        assert isinstance(stream, Stream)
        stream.while_waiting = self._tick
        ending = "abort"
        try:
            self._tick()
            for chunk in stream:
                whole = self._samples.setdefault(chunk.sample, Response("", 0, 0)).extend(chunk)
                if not self._output and chunk.sample == 0:
                    frontend.write_chunk(chunk, whole, _print)
                self._tick()
        except Exception:
            ending = "error"
            raise
        finally:
            stream.close()
            for sample in self._samples.values():
                sample.finish_reason = sample.finish_reason or ending
            self._finish()

    def _tick(self) -> None:
        if self._output and (now := time.monotonic()) >= self._due:
            response, state = self.response, self._pipe.status().state
            size = sum(len(each.text) + len(each.reasoning or "") for each in self._samples.values())
            self._due = now + _PAUSE + _PAUSE_PER_CHARACTER * size
            html = response_html(response, "writing…" if state == "ready" else "waiting for a new engine…")
            if html != self._shown:
                self._shown = html
                self._output.show(response.text, html)

    def _finish(self) -> None:
        response = self.response
        tokens = sum(sample.generate_token_len for sample in self._samples.values())
        if not self._output:
            _print("\n", sys.stdout)
        elif response.finish_reason == "error" and not (response.text or response.reasoning):
            self._output.finish("", "")  # the error that follows says it all
        else:
            rate = tokens and speed(tokens / (time.monotonic() - self._began))
            self._output.finish(response.text, response_html(response, rate))


def _print(text: str, file: TextIO) -> None:
    with suppress(AttributeError, OSError, ValueError):  # it is None, a stand-in or closed
        frontend.write(text, file)
