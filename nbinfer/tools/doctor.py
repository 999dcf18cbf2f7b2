"""Whether nbinfer works on this machine: its environment, its home folder, and each kernel in a throwaway process."""

from __future__ import annotations

import os
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import closing, suppress

import msgspec
from msgspec import Struct

from nbinfer.config.engine import EngineConfig
from nbinfer.crash import environment
from nbinfer.protocol import faults
from nbinfer.protocol.quarantine import KERNELS, Quarantine
from nbinfer.state import crash_store, quarantine
from nbinfer.system.folders import home
from nbinfer.system.processes import (
    DEATH_TIME,
    Worker,
    anonymous_file,
    read_end,
    require_posix,
    signal_name,
)
from nbinfer.system.scrub import without_secrets

_OUTPUT_KEPT = 4000
_SHORTEST_START = 120.0  # seconds; importing torch from a cold disk is slow


class KernelResult(Struct, tag=True):
    kernel: str
    status: str  # "ok", "wrong", "error", "crashed", "hung" or "unavailable"
    detail: str
    output: str = ""  # what a dead process wrote last


class HomeFolder(Struct):
    path: str
    problem: str | None  # why it cannot be written to
    free_bytes: int | None
    crash_reports: int


class Examination(Struct):
    ok: bool  # every kernel agrees with its reference
    environment: dict[str, str]
    home: HomeFolder
    quarantines: list[Quarantine]
    kernels: list[KernelResult]
    notices: list[str]


class DoctorRequest(Struct):
    """The command line of the throwaway process, which answers with a JSON line for each event."""

    parent_pid: int
    device: str
    family: str
    kernels: list[str]
    faults: list[faults.Fault]


class KernelsLoaded(Struct, tag=True):
    facts: dict[str, str]
    notices: list[str]


class TrialStarted(Struct, tag=True):
    kernel: str
    case: str


Event = KernelsLoaded | TrialStarted | KernelResult


def examine(device: str = "auto", kernels: str = "auto", timeout: float = 120.0) -> Examination:
    """Try the kernels that these settings choose, quarantined or not. One trial may take `timeout` seconds."""
    require_posix()
    config = EngineConfig(device=device, kernels=kernels, hang_timeout=timeout)
    records, notices = quarantine.load_all()
    facts = dict(environment.describe())
    results: dict[str, KernelResult] = {}
    while untried := [name for name in KERNELS if name not in results]:
        for event in _run_trials(config, untried):
            if isinstance(event, KernelsLoaded):
                facts |= event.facts
                notices += event.notices
            else:
                results[event.kernel] = event
    ok = all(result.status == "ok" for result in results.values())
    return Examination(ok, facts, _examine_home(), records, list(results.values()), list(dict.fromkeys(notices)))


def describe(result: Examination) -> str:
    folder = result.home
    free = "" if folder.free_bytes is None else f", {folder.free_bytes / 2**30:.1f} GiB free"
    state = f"writable{free}, crash reports: {folder.crash_reports}"
    if folder.problem:
        state = f"NOT WRITABLE ({folder.problem}), so no log or report is saved. Free some space, or set NBINFER_HOME."
    sections = {
        "Environment": [f"{name:<13} {value}" for name, value in result.environment.items()],
        "Home folder": [folder.path, state],
        "Quarantines": [f"{each.kernel:<15} {each.reason} ({each.platform})" for each in result.quarantines]
        or ["none"],
        "Kernels": [f"{each.kernel:<15} {each.status:<8} {each.detail}" for each in result.kernels],
        "Notices": result.notices,
    }
    # Kernels that never got their turn all quote the same output.
    for output, kernel in {each.output: each.kernel for each in reversed(result.kernels)}.items():
        sections[f"Last output of the {kernel} trial"] = output.splitlines()
    failed = [each.kernel for each in result.kernels if each.status != "ok"]
    verdict = "All kernels agree with their reference."
    if any(each.status == "unavailable" for each in result.kernels):
        verdict = "Failed: the kernels cannot run here. The notices say why."
    elif failed:
        verdict = (
            f"Failed: {', '.join(failed)}. Reinstall nbinfer on this machine, so that its kernels are built afresh. "
            "Until then, kernels='torch' does without them."
        )
    blocks = ["\n  ".join([title, *lines]) for title, lines in sections.items() if lines]
    return "\n\n".join([*blocks, verdict])


def _examine_home() -> HomeFolder:
    problem = free = None
    try:
        home().mkdir(mode=0o700, parents=True, exist_ok=True)
        free = shutil.disk_usage(home()).free
        with tempfile.TemporaryFile(dir=home(), buffering=0) as probe:
            probe.write(bytes(4096))
    except OSError as error:
        problem = error.strerror or str(error)
    return HomeFolder(str(home()), problem, free, len(crash_store.ids()))


def _run_trials(config: EngineConfig, kernels: list[str]) -> Iterator[KernelsLoaded | KernelResult]:
    """One process, which yields at least one result: its death is the result of the kernel that it was trying."""
    request = DoctorRequest(os.getpid(), config.device, config.kernels, kernels, faults.from_environment())
    command = "nbinfer_engine.diagnostics.doctor", msgspec.json.encode(request).decode()
    left, trying = list(kernels), None
    with anonymous_file() as output, closing(Worker(*command, stdout=output, stderr=output)) as process:
        try:
            for event in _events(process, config.hang_timeout):
                if isinstance(event, TrialStarted):
                    trying = event
                    continue
                if isinstance(event, KernelResult):
                    left.remove(event.kernel)
                    trying = None
                yield event
            code = process.wait(DEATH_TIME)
            status, cause = "crashed", signal_name(-code) if code < 0 else f"exit code {code}"
        except (TimeoutError, subprocess.TimeoutExpired):
            status, cause = "hung", "no answer in time"
        text = without_secrets(read_end(output, _OUTPUT_KEPT)).strip()
    if trying:
        yield KernelResult(trying.kernel, status, f"{cause} ({trying.case})", text)
    elif left == kernels:
        yield from (KernelResult(name, status, f"{cause}, while loading torch and the kernels", text) for name in left)


def _events(process: Worker, timeout: float) -> Iterator[Event]:
    """Until the process ends. Raises TimeoutError if it falls silent."""
    with suppress(ChildProcessError):
        yield msgspec.convert(process.receive(max(timeout, _SHORTEST_START)), Event)
        while True:
            yield msgspec.convert(process.receive(timeout), Event)
