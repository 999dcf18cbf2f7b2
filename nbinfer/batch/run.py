"""The loop of a batch: read rows, skip the saved ones, keep the engines busy, save answers, deliver them in order."""

from __future__ import annotations

import secrets
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from typing import Any, NamedTuple, Protocol

import msgspec

from nbinfer.batch.plan import BatchRow, Plan
from nbinfer.batch.sources import Source
from nbinfer.client.call import with_samples
from nbinfer.client.event import WAKE_EVERY
from nbinfer.client.notices import Notices
from nbinfer.client.outcome import RowProblems
from nbinfer.display import progress
from nbinfer.errors import EngineCrashed, NbinferError, PromptError
from nbinfer.response import Response
from nbinfer.state.checkpoint import Checkpoint, SavedRow, SavedSample
from nbinfer.wording import count

_READ_AT_ONCE = 500
_LONGEST_READ = 0.05  # seconds, so that a slow generator holds up neither the engine nor the saving
_MOST_HELD = 20_000  # answers that wait for an earlier row's
_READING_GRACE = 2.0  # seconds past the timeout, for images, and for an iterator that may never end
_QUIET_FAILURE = 10.0  # seconds for which saving may fail before the user hears of it


class FinishedRow(NamedTuple):
    position: int
    samples: list[Response]
    session_len: int


class Workers(Protocol):
    """The engines that answer a batch."""

    takes_all_at_once: bool  # nothing finishes before the last rows are added

    def room(self) -> int:
        """How many more rows they want now."""

    def add(self, items: list[BatchRow], are_last: bool) -> None: ...

    def finished(self, wait: float) -> list[FinishedRow]:
        """Raises what keeps them from going on, once all that did finish has been taken."""

    def activity(self) -> tuple[int, str]:
        """The tokens generated so far, and what they wait for, if anything."""

    def stop(self) -> None: ...


def collect(plan: Plan, workers: Workers, notices: Notices, source: Source, is_table: bool) -> list[Response]:
    """Run a batch, and return its answers. Token ids take far more memory than text, so only needed ones are kept."""
    answers: list[Response] = []

    def keep(answer: Response) -> None:
        if is_table and "token_ids" not in plan.columns:
            for sample in (answer, *(answer.samples or ())):
                sample.token_ids = []
        answers.append(answer)

    try:
        BatchRunner(plan, workers, notices, keep).through(source)
    except EngineCrashed as error:
        error.responses = answers
        raise
    return answers


class BatchRunner:
    def __init__(self, plan: Plan, workers: Workers, notices: Notices, deliver: Callable[[Response], object]) -> None:
        self._plan, self._workers, self._notices, self._deliver = plan, workers, notices, deliver
        self._checkpoint: Checkpoint | None = None
        self._running: dict[int, tuple[bytes, Any]] = {}  # by position: the key, and what may be cut
        self._held: dict[int, Response] = {}
        self._read = self._delivered = 0
        self._has_read_all = self._has_warned = False
        self._row_problems = RowProblems()
        self._changes_told: set[str] = set()
        self._tally = progress.Tally()

    def through(self, source: Source) -> progress.Tally:
        options, self._tally.total = self._plan.options, source.total
        if_stopped = "stopped; the same call goes on from here" if options.checkpoint else "stopped"
        try:
            with progress.running(self._tally_now, options.use_tqdm, if_stopped) as tick, ExitStack() as stack:
                if options.checkpoint:
                    self._checkpoint = Checkpoint(options.checkpoint)
                    stack.callback(self._checkpoint.close)
                stack.callback(self._stop)
                items = self._plan.items(source, self._checkpoint.salt if self._checkpoint else secrets.token_bytes())
                self._work(items, tick)
                self._workers.stop()
                self._abort_the_rest(items, source)
        except NbinferError as error:
            self._notices.say_before(error, *self._unsaved())
            raise error.with_traceback(None) from error.__cause__
        except BaseException as error:
            for note in self._unsaved():
                error.add_note(note)
            raise
        self._notices.say(*self._problems(), *self._unsaved())
        return self._tally

    def _tally_now(self) -> progress.Tally:
        self._tally.tokens, self._tally.waiting = self._workers.activity()
        return self._tally

    def _work(self, items: Iterator[BatchRow | PromptError], tick: Callable[[], None]) -> None:
        while (self._running or not self._has_read_all) and time.monotonic() < self._plan.options.deadline:
            if room := self._room():
                missing = self._take(items, room)
                self._workers.add(missing, are_last=self._has_read_all)
            self._keep(self._workers.finished(WAKE_EVERY if self._running and not self._room() else 0))
            self._save()
            self._hand_over()
            tick()
        self._keep(self._workers.finished(0))  # raises if the last rows took the engine with them

    def _room(self) -> int:
        if self._has_read_all or (len(self._held) > _MOST_HELD and not self._workers.takes_all_at_once):
            return 0
        return min(self._workers.room(), _READ_AT_ONCE)

    def _take(self, items: Iterator[BatchRow | PromptError], most: int) -> list[BatchRow]:
        """Reads more rows, and returns those that need an engine."""
        until, taken = time.monotonic() + _LONGEST_READ, []
        for item in items:
            if isinstance(item, PromptError):
                self._hold(self._read, self._unanswered("error", error=str(item), error_code="invalid_request"))
            else:
                taken.append(item)
            self._read += 1
            if len(taken) == most or time.monotonic() > until:
                break
        else:
            self._has_read_all, self._tally.total = True, self._read
        checkpoint = self._checkpoint
        keys = [key for item in taken for key in (item.key, *item.earlier_keys)]
        found = checkpoint.load(keys) if checkpoint else {}
        for item in taken:
            saved = checkpoint and self._plan.saved_answer(item, found, checkpoint.has_one_earlier_prompt)
            if isinstance(saved, SavedRow):
                self._tally.restored += 1
                self._hold(item.position, [Response(**msgspec.structs.asdict(sample)) for sample in saved.samples])
                continue
            self._running[item.position] = item.key, item.request.cuttable
            if checkpoint and saved and saved not in self._changes_told:  # at once, since running again may take hours
                self._changes_told.add(saved)
                self._notices.say(
                    f"{checkpoint.path} has answers from an earlier nbinfer that are not used: {saved}. Those rows "
                    "run again, and the earlier answers stay in the file."
                )
        return [item for item in taken if item.position in self._running]

    def _keep(self, rows: list[FinishedRow]) -> None:
        for position, samples, session_len in rows:  # first, since a user's validator or an interrupt may follow
            if self._checkpoint and all(sample.finish_reason in ("stop", "length") for sample in samples):
                stored = [msgspec.convert(sample, SavedSample, from_attributes=True) for sample in samples]
                key, cuttable = self._running[position]
                self._checkpoint.add(key, SavedRow(stored, session_len, self._plan.options.truncate, cuttable))
        for position, samples, _ in rows:
            del self._running[position]
            self._hold(position, samples)

    def _save(self) -> None:
        if not (checkpoint := self._checkpoint):
            return
        checkpoint.save()
        self._tally.unsaved = checkpoint.unsaved
        if checkpoint.problem and not self._has_warned and time.monotonic() - checkpoint.failing_since > _QUIET_FAILURE:
            self._has_warned = True
            self._notices.say(
                f"Rows cannot be saved in {checkpoint.path} ({checkpoint.problem}). The batch goes on and keeps trying."
            )

    def _hold(self, position: int, samples: list[Response]) -> None:
        for number, sample in enumerate(samples):
            sample.index, sample.sample = position, number
            if self._plan.reader and sample.finish_reason in ("stop", "length"):
                self._plan.reader.read(sample)
        answer = with_samples(samples)
        # A row is saved whole or not at all, so it is only as good as its worst sample.
        if worst := next((sample for sample in samples if sample.finish_reason in ("error", "abort")), None):
            answer.finish_reason, answer.error, answer.error_code = worst.finish_reason, worst.error, worst.error_code
        self._held[position] = answer
        self._tally.done += answer.finish_reason != "abort"
        self._tally.failed += answer.finish_reason == "error"

    def _hand_over(self) -> None:
        while answer := self._held.pop(self._delivered, None):
            self._row_problems.add(answer)
            self._delivered += 1
            self._deliver(answer)

    def _stop(self) -> None:
        try:
            with suppress(NbinferError):
                self._keep(self._workers.finished(0))
        finally:
            self._workers.stop()

    def _abort_the_rest(self, items: Iterator[BatchRow | PromptError], source: Source) -> None:
        """Rows that an earlier run has saved still get their answers, but finding one takes reading its images."""
        until = time.monotonic() + _READING_GRACE
        while True:
            while self._running:
                self._hold(self._running.popitem()[0], self._unanswered("abort"))
            self._hand_over()
            if self._has_read_all:
                return
            is_slow = source.total is None or self._plan.has_read_images
            if not self._checkpoint or (is_slow and time.monotonic() > until):
                break
            self._take(items, _READ_AT_ONCE)
        for _ in source.prompts if source.total is None else range(self._read, source.total):
            if source.total is None and time.monotonic() > until:
                return
            self._hold(self._read, self._unanswered("abort"))
            self._read += 1
            self._hand_over()
        self._has_read_all, self._tally.total = True, self._read

    def _unanswered(self, finish_reason: str, **fields: Any) -> list[Response]:
        return [Response("", 0, 0, finish_reason, **fields) for _ in range(self._plan.shared.samples)]

    def _problems(self) -> Iterator[str]:
        yield from self._row_problems.describe()
        if aborted := self._read - self._tally.done:
            cause = "The time was up" if time.monotonic() >= self._plan.options.deadline else "The engine was closed"
            way_on = " Run the same again to finish them." * bool(self._checkpoint)
            rows = f"{aborted:,} of {count(self._read, 'row')}"
            yield f"{cause} before {rows} were done, which have finish_reason='abort'.{way_on}"
        if not self._has_read_all:
            yield f"The time was up before the data ended, so only its first {count(self._read, 'row')} are returned."

    def _unsaved(self) -> Iterator[str]:
        if (checkpoint := self._checkpoint) and checkpoint.unsaved:
            yield (
                f"{count(checkpoint.unsaved, 'finished row')} could not be saved in {checkpoint.path} "
                f"({checkpoint.problem}), and would be generated again."
            )
