"""Shrinking a crash to the fewest requests and changed settings that still cause it."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, TypeVar

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from nbinfer.config.checked import changed_fields
from nbinfer.crash.export import describe_prompt
from nbinfer.crash_report import CrashReport
from nbinfer.errors import ConfigError, ModelError
from nbinfer.protocol.messages import IMAGE_TOKEN, Request, SamplingParams, Submit
from nbinfer.state.crash_store import Replay
from nbinfer.tools.replay import ReplayEngine, fresh_engine, is_same_crash, unnamed_config, why_not_reproduced
from nbinfer.tools.replay_script import write_script
from nbinfer.wording import count

_PART_OF_THE_MODEL = ("revision", "download_dir")
_USED_BY_THE_CLIENT = ("n", "random_seed")  # each stored request is one sample, and has its seed

_Item = TypeVar("_Item")


class Bisection(Struct):
    id: str
    reproduced: bool
    explanation: str
    engine_starts: int
    original_requests: int
    requests: list[dict[str, Any]] = []  # each with its `prompt` and its generation `settings`
    settings: dict[str, Any] = {}  # the engine's
    script: str | None = None


class _Change(NamedTuple):
    """One way in which the crashed pipeline differed from a plain one."""

    scope: str  # "engine", "generation", "request", "template" or "faults"
    name: str


def bisect(original: CrashReport, stored: Replay, tell: Callable[[str], None]) -> Bisection:
    """`tell` gets a line about each trial. The result is a case that has itself crashed a fresh engine."""
    search = _CrashSearch(original, tell)
    total = len(stored.submits)
    case = search.fewest_requests(stored)
    if case is None:
        return Bisection(original.id, False, why_not_reproduced(search.last_crash, original), search.starts, total)
    few_requests = case
    needed = fewest(list(_changes(case, original)), lambda kept: search.crashes(_keeping(few_requests, kept, original)))
    case = _keeping(case, needed, original)
    names = ", ".join(change.name for change in needed)
    explanation = f"It takes {len(case.submits)} of {total} requests, and " + (
        f"these settings: {names}." if needed else "no changed setting."
    )
    requests = [_describe(submit) for submit in case.submits]
    script = write_script(case, original)
    return Bisection(original.id, True, explanation, search.starts, total, requests, case.open.config, script)


def fewest(items: list[_Item], suffice: Callable[[list[_Item]], bool]) -> list[_Item]:
    """Those of `items`, which suffice together, that are needed. It takes about log2(n) + 1 trials for each."""
    needed: list[_Item] = []
    while items and not suffice(needed):
        # The shortest prefix that suffices ends in a needed item, and all after it can go.
        too_short, enough = 0, len(items)
        while enough - too_short > 1:
            middle = (too_short + enough) // 2
            if suffice(items[:middle] + needed):
                enough = middle
            else:
                too_short = middle
        items, needed = items[: enough - 1], [items[enough - 1], *needed]
    return needed


class _CrashSearch:
    def __init__(self, original: CrashReport, tell: Callable[[str], None]) -> None:
        self.starts = 0
        self.last_crash: CrashReport | None = None
        self._original, self._tell = original, tell
        self._known: dict[bytes, bool] = {}

    def fewest_requests(self, stored: Replay) -> Replay | None:
        def with_only(submits: list[Submit]) -> Replay:
            return replace(stored, submits=submits)

        suspect = self._first_to_crash(stored)
        if suspect is not None and self.crashes(with_only(suspect)):
            return with_only(suspect)
        if not self.crashes(stored):
            return None
        return with_only(fewest(stored.submits, lambda submits: self.crashes(with_only(submits))))

    def crashes(self, case: Replay) -> bool:
        if (key := _key(case)) not in self._known:
            try:
                with self._start(case) as engine:
                    self.last_crash = engine.run(case.submits)
                ending = self.last_crash.kind if self.last_crash else "no crash"
            except (ConfigError, ModelError):  # some settings work only together
                self.last_crash, ending = None, "refused"
            names = ", ".join(change.name for change in _changes(case, self._original)) or "no changed setting"
            self._tell(f"Trial {self.starts}: {count(len(case.submits), 'request')} with {names}: {ending}")
            self._known[key] = is_same_crash(self.last_crash, self._original)
        return self._known[key]

    def _first_to_crash(self, stored: Replay) -> list[Submit] | None:
        """Run no request, and then each one alone. They share one engine, since starting one is what takes time."""
        submits = stored.submits
        if self._original.user_function:
            submits = sorted(submits, key=lambda submit: not any(each.processors for each in submit.settings))
        all_of_them = count(len(submits), "request")
        turns: list[list[Submit]] = [[], *([submit] for submit in submits)]
        with self._start(stored) as engine:
            for number, turn in enumerate(turns):
                crash = self.last_crash = engine.run(turn)
                if number <= 1:  # the engine was still fresh
                    self._known[_key(replace(stored, submits=turn))] = is_same_crash(crash, self._original)
                if crash:
                    when = f"at request {number}" if number else "before any request"
                    self._tell(f"Trial {self.starts}: {all_of_them}, one at a time: {crash.kind} {when}")
                    return turn if is_same_crash(crash, self._original) else None
        self._tell(f"Trial {self.starts}: {all_of_them}, one at a time: no crash")
        return None

    def _start(self, case: Replay) -> AbstractContextManager[ReplayEngine]:
        self.starts += 1
        return fresh_engine(case.open, self._original)


def _changes(case: Replay, original: CrashReport) -> Iterator[_Change]:
    """Every change that a trial may leave out."""
    fixed = _fixed_settings(original)
    yield from (_Change("engine", name) for name in _engine_settings(case) if name not in fixed)
    settings = [each for submit in case.submits for each in submit.settings]
    names = dict.fromkeys(name for each in settings for name in each.fields if name not in _USED_BY_THE_CLIENT)
    if any(each.processors for each in settings):
        names = {"logits_processors": None} | names
    yield from (_Change("generation", name) for name in names)
    requests = [request for submit in case.submits for request in submit.requests]
    yield from (_Change("request", name) for name in ("adapter", "images") if any(getattr(r, name) for r in requests))
    if case.open.chat_template:
        yield _Change("template", "chat_template_config")
    if any(submit.template_variables for submit in case.submits):
        yield _Change("template", "chat_template_kwargs")
    if case.open.faults and not original.injected:
        yield _Change("faults", "armed faults")


def _keeping(case: Replay, kept: list[_Change], original: CrashReport) -> Replay:
    def reduced(settings: SamplingParams) -> SamplingParams:
        fields = {name: value for name, value in settings.fields.items() if _Change("generation", name) in kept}
        if _Change("generation", "logits_processors") in kept:
            return replace(settings, fields=fields)
        return SamplingParams(fields)

    def plainer(request: Request) -> Request:
        request = request if _Change("request", "images") in kept else _without_images(request)
        return request if _Change("request", "adapter") in kept else replace(request, adapter=None)

    names = {*_fixed_settings(original), *(change.name for change in kept if change.scope == "engine")}
    opening = replace(
        case.open,
        config={name: value for name, value in _engine_settings(case).items() if name in names},
        chat_template=case.open.chat_template if _Change("template", "chat_template_config") in kept else None,
        faults=case.open.faults if original.injected or _Change("faults", "armed faults") in kept else [],
    )
    has_variables = _Change("template", "chat_template_kwargs") in kept
    submits = [
        Submit(
            list(map(plainer, submit.requests)),
            list(map(reduced, submit.settings)),
            submit.template_variables if has_variables else {},
        )
        for submit in case.submits
    ]
    return Replay(opening, submits)


def _without_images(request: Request) -> Request:
    if not request.images:
        return request
    messages = request.messages and [
        message | {"content": message["content"].replace(IMAGE_TOKEN, "(image)")} if message.get("content") else message
        for message in request.messages
    ]
    text = request.text and request.text.replace(IMAGE_TOKEN, "(image)")
    return replace(request, text=text, messages=messages, images=[], image_sizes=[])


def _fixed_settings(original: CrashReport) -> tuple[str, ...]:
    """A hang is the same hang under the default timeout, but each trial would take minutes."""
    return (*_PART_OF_THE_MODEL, "hang_timeout") if original.kind == "hang" else _PART_OF_THE_MODEL


def _engine_settings(case: Replay) -> dict[str, Any]:
    return changed_fields(unnamed_config(case.open))


def _key(case: Replay) -> bytes:
    return hashlib.sha256(msgspec.json.encode(case)).digest()


def _describe(submit: Submit) -> dict[str, Any]:
    (request,) = submit.requests
    settings = {name: value for each in submit.settings for name, value in each.fields.items()}
    if any(each.processors for each in submit.settings):
        settings["logits_processors"] = "(pickled, in the script)"
    return describe_prompt(request) | {"settings": settings}
