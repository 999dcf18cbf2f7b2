"""Tools that a replay can start the engine under, and how to tell what became of an engine that one of them ran."""

from __future__ import annotations

import os
import re
import shutil

from nbinfer.crash.diagnosis import SIGNAL_KINDS, explain
from nbinfer.crash_report import CrashReport
from nbinfer.errors import NbinferError

_GDB_SETUP = (
    "set debuginfod enabled off",
    "set auto-load off",
    "set print thread-events off",
    "set disable-randomization off",
    "set width 0",
)
# After the backtrace the signal goes on to the engine, whose own handlers write the Python stack.
_GDB_SESSION = (
    "handle SIGPIPE SIGUSR1 nostop noprint pass",
    "run",
    "x/i $pc",
    "backtrace 30",
    "handle all nostop noprint pass",
    "continue",
)
_GDB_ENDING = re.compile(
    r"^Program terminated with signal (?P<signal>SIG\w+)"
    r"|^\[Inferior 1 \(process \d+\) exited (?:normally|with code (?P<octal_code>\d+))",
    re.MULTILINE,
)
_FAULTHANDLER_HEADINGS = {
    "Segmentation fault": "SIGSEGV",
    "Aborted": "SIGABRT",
    "Bus error": "SIGBUS",
    "Illegal instruction": "SIGILL",
    "Floating": "SIGFPE",
}


def wrapper(tool: str) -> list[str]:
    """The start of a command line that runs the engine under "gdb" or "compute-sanitizer"."""
    if tool == "gdb":
        gdb = _find(tool, [], "Install it, with `apt install gdb` for instance")
        setup = [word for command in _GDB_SETUP for word in ("-iex", command)]
        session = [word for command in _GDB_SESSION for word in ("-ex", command)]
        # gdb quotes the engine's arguments for a POSIX shell, which the user's may not be.
        return ["env", "SHELL=/bin/sh", gdb, "-nx", "-batch", *setup, *session, "--args"]
    toolkits = filter(None, [os.environ.get("CUDA_HOME"), "/usr/local/cuda"])
    sanitizer = _find(tool, [f"{toolkit}/bin" for toolkit in toolkits], "Install the CUDA toolkit, or set CUDA_HOME")
    # torch's allocator hands out parts of large blocks, within which the sanitizer sees no stray access.
    return ["env", "PYTORCH_NO_CUDA_MEMORY_CACHING=1", sanitizer, "--tool", "memcheck", "--print-limit", "4"]


def see_through(report: CrashReport, tool: str) -> None:
    """Put the engine's own end in `report`, in place of the exit status of the tool that ran it."""
    if report.kind != "exit":  # a hang, or a death that the engine announced itself
        return
    ending = _GDB_ENDING.search(report.log_tail)
    caught = (name for text, name in _FAULTHANDLER_HEADINGS.items() if f"Python error: {text}" in report.python_stack)
    if name := next(caught, ending["signal"] if ending else None):
        report.kind, report.signal, report.exit_code = SIGNAL_KINDS.get(name, "killed"), name, None
    elif ending:
        report.exit_code = int(ending["octal_code"] or "0", 8)
    elif tool == "gdb" or (report.phase == "import" and not report.injected):
        raise NbinferError(
            f"{tool} could not run the engine. In a container it may need the SYS_PTRACE capability; a replay without "
            f"it needs none. It said:\n{report.log_tail.strip()}"
        )
    explain(report)


def _find(tool: str, other_folders: list[str], way_out: str) -> str:
    if found := shutil.which(tool, path=os.pathsep.join([*os.get_exec_path(), *other_folders])):
        return found
    raise NbinferError(f"{tool} is not on the PATH. {way_out}; or replay without --{tool}.")
