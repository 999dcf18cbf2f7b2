"""What any dead process leaves behind, an engine or an isolated one, as a report."""

from __future__ import annotations

from typing import IO, Any

from nbinfer.crash.diagnosis import SIGNAL_KINDS
from nbinfer.crash.environment import new_report
from nbinfer.crash.flight_recorder import Death
from nbinfer.crash.stacks import parse_native
from nbinfer.crash_report import CrashReport
from nbinfer.system.limits import out_of_memory_kills
from nbinfer.system.processes import read_end, signal_name
from nbinfer.system.scrub import without_messages, without_secrets

_STACK_BYTES = 16_000


def report_death(
    code: int | None,
    earlier_oom_kills: int,
    python_stack: IO[bytes],
    native_stack: IO[bytes],
    death: Death | None = None,
    stopped: bool = False,
    withheld: bool = False,
    **facts: Any,
) -> CrashReport:
    """`code` is Popen's return code, or None for a hang. `death` is the process's own account, if it gave one."""
    native = parse_native(read_end(native_stack, _STACK_BYTES))
    name = signal_name(-code) if code is not None and code < 0 else None
    if death:
        kind = death.kind
    elif name == "SIGKILL" and out_of_memory_kills() > earlier_oom_kills:
        kind = "oom_killed"
    else:
        kind = "hang" if code is None else SIGNAL_KINDS.get(name, "killed") if name else "exit"
    error, stack = (death.error, death.traceback) if death else (None, read_end(python_stack, _STACK_BYTES))
    if error and withheld:
        error, stack = error.partition(":")[0], without_messages(stack)
    return new_report(
        kind,
        signal=name,
        exit_code=code if kind == "exit" else None,
        fault_address=native.address,
        from_outside=stopped or native.from_outside,
        error=error and without_secrets(error),
        python_stack=without_secrets(stack),
        withheld=withheld,
        native_stack=native.stack,
        **facts,
    )
