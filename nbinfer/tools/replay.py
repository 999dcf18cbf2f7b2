"""Running a crash's requests again, in a fresh engine whose first crash is final."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from time import monotonic, sleep

from msgspec import Struct
from msgspec.structs import replace

from nbinfer.client.call import Call, new_id
from nbinfer.client.connection import Connection
from nbinfer.config.engine import EngineConfig
from nbinfer.crash import debuggers
from nbinfer.crash_report import CrashReport
from nbinfer.errors import EngineCrashed, NbinferError
from nbinfer.model.source import hub, identity
from nbinfer.protocol.messages import Debugging, Open, Submit
from nbinfer.state.crash_store import Replay

IDLE_SECONDS = 3.0  # how long an engine that crashed while idle is left idle again
_HANG_TIMEOUT_UNDER_TOOL = 600.0  # a sanitizer is slow, and a debugger stops the engine while it reads symbols


class ReplayResult(Struct):
    id: str  # of the crash that was replayed
    reproduced: bool
    explanation: str
    requests: int
    tool: str | None
    crash: CrashReport | None  # the replay's own, which is not stored; under a tool, `log_tail` has the tool's output
    notices: list[str]


class ReplayEngine:
    """One fresh engine. Requests that are given before it is ready begin in the same step."""

    def __init__(self, connection: Connection, original: CrashReport) -> None:
        self._connection, self._original = connection, original
        self.row_errors: list[str] = []

    def run(self, submits: list[Submit]) -> CrashReport | None:
        """Wait until these requests have ended, or the engine has. Raises if it refuses the model or the settings."""
        connection = self._connection
        calls = [self._call(submit) for submit in submits]
        for call in calls:
            connection.submit(call)
        for event in (connection.started, *(call.done for call in calls)):
            event.wait()
        for error in (connection.started.error, *(call.fatal for call in calls)):
            if error and not isinstance(error, EngineCrashed):
                raise error
        rows = [row for call in calls if not call.fatal for row in call.rows.values()]
        self.row_errors += [str(row.error) for row in rows if row.error]
        deadline = monotonic() + IDLE_SECONDS * (self._original.phase == "idle")
        while not connection.crashes and monotonic() < deadline:
            sleep(0.02)
        if connection.status().state == "closed":
            raise NbinferError("The replay was stopped from outside, as by `nbinfer stop`. Run it again.")
        # A connection outlives its supervisor, and the requests go on under the next.
        return next((report for report in connection.crashes.values() if report.kind != "supervisor_died"), None)

    def _call(self, submit: Submit) -> Call:
        call = Call(submit.settings, submit.template_variables)
        for index, request in enumerate(submit.requests):
            call.add(replace(request, id=new_id()), index)
        return call


@contextmanager
def fresh_engine(opening: Open, original: CrashReport, tool: str | None = None) -> Iterator[ReplayEngine]:
    config, folder = asdict(unnamed_config(opening)), opening.folder
    if folder and not _has_its_files(opening):
        config["revision"], folder = hub.commit_of(folder) or config["revision"], None
    if tool and original.kind != "hang":
        config["hang_timeout"] = max(config["hang_timeout"], _HANG_TIMEOUT_UNDER_TOOL)
    debugging = Debugging(debuggers.wrapper(tool) if tool else [])
    connection = Connection(replace(opening, config=config, debugging=debugging, folder=folder))
    try:
        connection.open()
        yield ReplayEngine(connection, original)
    finally:
        connection.close(wait=True)


def _has_its_files(opening: Open) -> bool:
    """Whether the folder still holds the model that crashed."""
    return opening.folder is not None and identity.is_unchanged(Path(opening.folder), opening.stamp)


def unnamed_config(opening: Open) -> EngineConfig:
    """Under its name, a replay would join the user's own pipeline."""
    return EngineConfig(**{name: value for name, value in opening.config.items() if name != "name"})


def replay(original: CrashReport, stored: Replay, tool: str | None = None) -> ReplayResult:
    """`tool` is "gdb" or "compute-sanitizer"."""
    with fresh_engine(stored.open, original, tool) as engine:
        crash = engine.run(stored.submits)
    notices = [f"A request failed without a crash: {error}" for error in dict.fromkeys(engine.row_errors)]
    if (folder := stored.open.folder) and not hub.commit_of(folder) and not _has_its_files(stored.open):
        notices.append("The model's files have changed since the crash, so this replay ran the newer ones.")
    if crash and tool:
        debuggers.see_through(crash, tool)
        if crash.kind == "hang":
            notices.append(f"{tool} has nothing to say about a hang. A replay without it shows the stacks.")
    # The sanitizer ends a faulty kernel itself, which changes the error that CUDA gives.
    cuda_again = crash and tool == "compute-sanitizer" and all(r.kind.startswith("cuda_") for r in (crash, original))
    reproduced = bool(cuda_again) or is_same_crash(crash, original)
    if crash:
        # The usual steps name the report by its id, and this one is not stored.
        crash.next_steps = [step.replace(crash.id, original.id) for step in crash.next_steps]
        crash.action = "This was a replay, so nbinfer stopped."
    explanation = f"Reproduced. {crash.summary}" if crash and reproduced else why_not_reproduced(crash, original)
    return ReplayResult(original.id, reproduced, explanation, len(stored.submits), tool, crash, notices)


def is_same_crash(crash: CrashReport | None, original: CrashReport) -> bool:
    return crash is not None and crash.kind == original.kind


def why_not_reproduced(crash: CrashReport | None, original: CrashReport) -> str:
    if crash:
        return f"Not reproduced: the crash was of kind {original.kind!r}, and this time {crash.kind!r}. {crash.summary}"
    if original.from_outside or original.kind in ("killed", "oom_killed"):
        cause = "The crash came from outside the engine, so that is to be expected."
    elif original.withheld:
        cause = "It may depend on a server's callers' requests, which are stored only with store_prompts='all'."
    else:
        cause = "It may depend on timing, on free memory, or on requests that had already ended."
    return f"Not reproduced: the engine ran without a crash. {cause}"
