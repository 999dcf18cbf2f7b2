"""Turning an isolated process's death into the error that its caller sees."""

from __future__ import annotations

import linecache
import re
from collections.abc import Collection

from nbinfer.crash.diagnosis import ISOLATED, explain
from nbinfer.crash_report import CrashReport
from nbinfer.errors import EngineCrashed
from nbinfer.isolation.pickling import cell_source
from nbinfer.state import crash_store
from nbinfer.system.folders import home

_FRAME = re.compile(r'^  File "(.*)", line (\d+) in (.*)$', re.MULTILINE)


def crash_error(report: CrashReport, own_file: str, other_files: Collection[str]) -> EngineCrashed:
    """`own_file` holds the cell or function, and `other_files` the earlier cells whose code went in with it."""
    report.phase = ISOLATED
    report.action = "nbinfer did not run it again. Your variables are as they were."
    report.user_function, source = _users_line(report.python_stack, own_file, other_files)
    explain(report)
    unsaved = ""
    try:
        crash_store.save(report, None)
    except OSError as error:
        unsaved = f"\nThe report is not saved, as {home()} cannot be written ({error.strerror}). Set NBINFER_HOME."
    # The line's text may hold a prompt, so it is in the message but not in the stored report.
    summary, _, rest = str(report).partition("\n")
    quoted = f"\n    {source}" if source else ""
    return EngineCrashed(f"{summary}{quoted}\n{rest}{unsaved}", report)


def _users_line(stack: str, own_file: str, other_files: Collection[str]) -> tuple[str | None, str]:
    """The innermost of the user's frames, in the thread that crashed if it has any: in words, and its text."""
    files = {name.encode("ascii", "backslashreplace").decode(): name for name in (own_file, *other_files)}
    for escaped, line, function in _FRAME.findall(stack.partition("Current thread")[2] + stack):
        if filename := files.get(escaped):
            where = _describe_file(filename, own_file)
            inside = "" if function == "<module>" else f", in {function}"
            return f"line {line} of {where}{inside}", linecache.getline(filename, int(line)).strip()
    return None, ""


def _describe_file(filename: str, own_file: str) -> str:
    if not cell_source(filename):
        return filename
    return "the cell" if filename == own_file else "an earlier cell"
