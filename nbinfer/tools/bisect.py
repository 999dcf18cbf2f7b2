"""Shrinking a crash to the fewest requests and changed settings that still cause it."""

from __future__ import annotations

import hashlib
from collections.abc import Callable
from typing import Any, TypeVar

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from nbinfer.config.checked import changed_fields
from nbinfer.crash.export import describe_prompt
from nbinfer.crash_report import CrashReport
from nbinfer.errors import ConfigError, ModelError
from nbinfer.protocol.messages import IMAGE_TOKEN, Request, SamplingParams, Submit
from nbinfer.state.crash_store import Replay
from nbinfer.tools.replay import fresh_engine, is_same_crash, unnamed_config, why_not_reproduced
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


def bisect(original: CrashReport, stored: Replay, tell: Callable[[str], None]) -> Bisection:
    """`tell` gets a line about each trial. The result is a case that has itself crashed a fresh engine."""
    search = _CrashSearch(original, tell)
    total = len(stored.submits)
    few = search.fewest_requests(stored)
    if few is None:
        return Bisection(original.id, False, why_not_reproduced(search.last_crash, original), search.starts, total)
    needed = fewest(_changes(few, original), lambda kept: search.crashes(_keeping(few, kept, original)))
    case = _keeping(few, needed, original)
    settings = f"these settings: {', '.join(needed)}" if needed else "no changed setting"
    explanation = f"It takes {len(case.submits)} of {total} requests, and {settings}."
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
        suspect = self._first_to_crash(stored)
        if suspect is not None and self.crashes(alone := Replay(stored.open, suspect)):
            return alone
        if not self.crashes(stored):
            return None
        return Replay(stored.open, fewest(stored.submits, lambda some: self.crashes(Replay(stored.open, some))))

    def crashes(self, case: Replay) -> bool:
        if (key := _key(case)) not in self._known:
            self.starts += 1
            try:
                with fresh_engine(case.open, self._original) as engine:
                    self.last_crash = engine.run(case.submits)
                ending = self.last_crash.kind if self.last_crash else "no crash"
            except (ConfigError, ModelError):  # some settings work only together
                self.last_crash, ending = None, "refused"
            names = ", ".join(_changes(case, self._original)) or "no changed setting"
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
        self.starts += 1
        with fresh_engine(stored.open, self._original) as engine:
            for number, turn in enumerate(turns):
                crash = self.last_crash = engine.run(turn)
                if number <= 1:  # the engine was still fresh
                    self._known[_key(Replay(stored.open, turn))] = is_same_crash(crash, self._original)
                if crash:
                    when = f"at request {number}" if number else "before any request"
                    self._tell(f"Trial {self.starts}: {all_of_them}, one at a time: {crash.kind} {when}")
                    return turn if is_same_crash(crash, self._original) else None
        self._tell(f"Trial {self.starts}: {all_of_them}, one at a time: no crash")
        return None


def _changes(case: Replay, original: CrashReport) -> list[str]:
    """The names of the ways in which the case differs from a plain one, each of which a trial may leave out."""
    settings = [each for submit in case.submits for each in submit.settings]
    requests = [request for submit in case.submits for request in submit.requests]
    differs = {
        **{name: name not in _fixed_settings(original) for name in _engine_settings(case)},
        "logits_processors": any(each.processors for each in settings),
        **{name: name not in _USED_BY_THE_CLIENT for each in settings for name in each.fields},
        "adapter": any(request.adapter for request in requests),
        "images": any(request.images for request in requests),
        "chat_template_config": case.open.chat_template,
        "chat_template_kwargs": any(submit.template_variables for submit in case.submits),
        "armed faults": case.open.faults and not original.injected,
    }
    return [name for name in differs if differs[name]]


def _keeping(case: Replay, kept: list[str], original: CrashReport) -> Replay:
    def reduced(settings: SamplingParams) -> SamplingParams:
        fields = {name: value for name, value in settings.fields.items() if name in kept}
        return replace(settings, fields=fields) if "logits_processors" in kept else SamplingParams(fields)

    def plainer(request: Request) -> Request:
        request = _without_images(request) if request.images and "images" not in kept else request
        return request if "adapter" in kept else replace(request, adapter=None)

    names = {*_fixed_settings(original), *kept}
    opening = replace(
        case.open,
        config={name: value for name, value in _engine_settings(case).items() if name in names},
        chat_template=case.open.chat_template if "chat_template_config" in kept else None,
        faults=case.open.faults if original.injected or "armed faults" in kept else [],
    )
    submits = [
        Submit(
            list(map(plainer, submit.requests)),
            list(map(reduced, submit.settings)),
            submit.template_variables if "chat_template_kwargs" in kept else {},
        )
        for submit in case.submits
    ]
    return Replay(opening, submits)


def _without_images(request: Request) -> Request:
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
