"""A crash report from what a dead process, an engine or an isolated one, has left behind."""

from __future__ import annotations

import re
from typing import IO, Any

from nbinfer.crash.diagnosis import SIGNAL_KINDS
from nbinfer.crash.environment import new_report
from nbinfer.crash.flight_recorder import FatalError
from nbinfer.crash_report import CrashReport
from nbinfer.system.limits import out_of_memory_kills
from nbinfer.system.processes import read_end, signal_name
from nbinfer.system.scrub import without_messages, without_secrets

_STACK_BYTES = 16_000
_NATIVE_FIELD = re.compile(r"^(address|sender)=(0x[0-9a-f]+)\n", re.MULTILINE)  # as native_trace.c writes them


def report_death(
    code: int | None,
    earlier_oom_kills: int,
    python_stack: IO[bytes],
    native_stack: IO[bytes],
    fatal: FatalError | None = None,
    stopped: bool = False,
    withheld: bool = False,
    **facts: Any,
) -> CrashReport:
    """`code` is Popen's return code, or None for a hang. `fatal` is the process's own account, if it gave one."""
    native = read_end(native_stack, _STACK_BYTES)
    fields, frames = dict(_NATIVE_FIELD.findall(native)), _NATIVE_FIELD.sub("", native).splitlines()
    name = signal_name(-code) if code is not None and code < 0 else None
    if fatal:
        kind = fatal.kind
    elif name == "SIGKILL" and out_of_memory_kills() > earlier_oom_kills:
        kind = "oom_killed"
    else:
        kind = "hang" if code is None else SIGNAL_KINDS.get(name, "killed") if name else "exit"
    error, stack = (fatal.error, fatal.traceback) if fatal else (None, read_end(python_stack, _STACK_BYTES))
    if error and withheld:
        error, stack = error.partition(":")[0], without_messages(stack)
    return new_report(
        kind,
        signal=name,
        exit_code=code if kind == "exit" else None,
        fault_address=hex(int(fields["address"], 16)) if "address" in fields else None,
        from_outside=stopped or "sender" in fields,
        error=error and without_secrets(error),
        python_stack=without_secrets(stack),
        withheld=withheld,
        native_stack="\n".join(frame for frame in frames if "_native_trace" not in frame),
        **facts,
    )
