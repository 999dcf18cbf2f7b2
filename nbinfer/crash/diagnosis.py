"""A crash in plain words."""

from __future__ import annotations

from typing import NamedTuple

from nbinfer.crash_report import COLLECTIVE, CrashReport


class Kind(NamedTuple):
    happened: str
    meaning: str
    remedy: str


_RETRY_ON_TORCH = "If it repeats, try kernels='torch', which is slower but uses none of nbinfer's own kernels."
_LESS_MEMORY = "Lower max_batch_size, session_len or cache_max_entry_count, or set quantization or quant_policy."
_CHECK_GPU = "Check the card with `nvidia-smi`; a reboot or a newer driver often cures this."
_REINSTALL = "Run `nbinfer doctor`, and reinstall nbinfer on this machine so that its kernels are built afresh."

# fmt: off
KINDS = {
    "segfault": Kind("crashed", "Native code touched memory that it does not own.", _RETRY_ON_TORCH),
    "abort": Kind("aborted", "Native code found itself in a bad state. The log's end usually says why.",
                  _RETRY_ON_TORCH),
    "bus_error": Kind("crashed", "A file mapped into memory shrank or vanished, or its disk is full.",
                      "Check that nothing rewrites the model's files, and that /dev/shm and the disk have room."),
    "illegal_instruction": Kind("crashed", "Native code is damaged, or was built for another processor.", _REINSTALL),
    "arithmetic_fault": Kind("crashed", "Native code divided an integer by zero.", _RETRY_ON_TORCH),
    "killed": Kind("was killed", "Something ended it on purpose: a person, a script, or a limit on memory or time.",
                   "If nobody meant to, look for a job scheduler's limits, or a tool such as earlyoom."),
    "oom_killed": Kind("was killed for lack of memory",
                       "The system ran out of memory, and ended the engine rather than your notebook.", _LESS_MEMORY),
    "host_out_of_memory": Kind("ran out of memory", "An allocation of main memory failed.", _LESS_MEMORY),
    "device_out_of_memory": Kind("ran out of GPU memory", "An allocation on the GPU failed; another program may be "
                                 "using the card.", _LESS_MEMORY),
    "exit": Kind("exited", "Code in the engine ended the process without an error.",
                 "Look at the log's end, and for a call to exit() in your own functions."),
    "exception": Kind("failed", "Python code in the engine raised an error that nbinfer did not expect.",
                      "Run `nbinfer doctor` to check the installation."),
    "hang": Kind("hung", "It made no progress for hang_timeout seconds, so nbinfer took its stacks and killed it.",
                 "If one call really takes that long, raise hang_timeout."),
    "cuda_illegal_address": Kind("hit an illegal address on the GPU", "A GPU kernel touched memory that it does not "
                                 "own.", "`nbinfer crash replay --compute-sanitizer` names the kernel and the line."),
    "cuda_assert": Kind("hit an assertion on the GPU", "A GPU kernel got an invalid value, often an index out of "
                        "range.", "Check the indices that your logits processors use."),
    "cuda_launch_failure": Kind("could not run a GPU kernel", "The launch failed or timed out, or the kernel does not "
                                "suit this card.", _CHECK_GPU),
    "cuda_device_lost": Kind("lost the GPU", "The driver or the card stopped answering.", _CHECK_GPU),
    "cuda_error": Kind("hit a CUDA error", "The GPU's context is unusable after such an error.", _CHECK_GPU),
    "kernel_check": Kind("found a broken kernel", "One of nbinfer's kernels would not load or compile, or disagreed "
                         "with its plain torch reference.", _REINSTALL),
    "disk_error": Kind("could not write a file", "A disk is full or read-only. Triton needs one for compiled kernels.",
                       "Free some space, or set TRITON_CACHE_DIR to a writable folder; then call pipe.restart()."),
    "supervisor_died": Kind("lost its supervisor", "The process that watches the engine ended, and took the engine "
                            "with it.", "If nobody killed it, the log's end says why."),
}

ISOLATED = "isolated"  # the phase of a crash under %%isolate or @isolated, whose `user_function` names the user's line
# The meaning and the remedy there, where the code is not ours and has no settings, log or replay.
_ISOLATED_KINDS = {
    "segfault": (KINDS["segfault"].meaning, "Check the pointers, sizes and indices that native code is given."),
    "abort": ("Native code found itself in a bad state.", "Read the last output before the crash: it often says why."),
    "bus_error": (KINDS["bus_error"].meaning,
                  "Check that nothing rewrites the mapped files, and that /dev/shm and the disk have room."),
    "illegal_instruction": (KINDS["illegal_instruction"].meaning, "Reinstall or rebuild the library on this machine."),
    "arithmetic_fault": (KINDS["arithmetic_fault"].meaning, "Check for a size or a divisor of zero."),
    "oom_killed": ("The system ran out of memory, and ended this process rather than your notebook.",
                   "Work on less data at a time. The variables that go in are copied, and so take memory twice."),
    "exit": ("Code in it ended the process before the work was done.",
             "Read the last output, and look for a call to exit() in your code or in a library."),
}
# fmt: on

SIGNAL_KINDS = {
    "SIGSEGV": "segfault",
    "SIGABRT": "abort",
    "SIGBUS": "bus_error",
    "SIGILL": "illegal_instruction",
    "SIGTRAP": "illegal_instruction",
    "SIGFPE": "arithmetic_fault",
}
OUT_OF_MEMORY_KINDS = ("oom_killed", "host_out_of_memory", "device_out_of_memory")

_PHASES = {
    "import": "while importing",
    "load": "while loading the model",
    "check": "while checking its kernels",
    "record": "while recording CUDA graphs",
    "idle": "while idle",
    "prefill": "while reading a prompt",
    "decode": "while generating",
}


def explain(report: CrashReport) -> None:
    """Fill in the summary, the diagnosis and the next steps from the report's facts."""
    kind = KINDS[report.kind]
    cause = report.signal or (None if report.exit_code is None else f"exit code {report.exit_code}")
    if report.phase == ISOLATED:
        return _explain_isolated(report, kind, cause)
    parts = [_subject(report), kind.happened, cause and f"({cause})", _PHASES.get(report.phase), _place(report)]
    report.summary = " ".join(filter(None, parts)) + (f": {report.error.splitlines()[0]}" if report.error else ".")
    report.diagnosis, report.next_steps = kind.meaning, [kind.remedy]
    if report.from_outside:
        verb = "stopped it" if report.kind == "hang" else "sent the signal"
        report.diagnosis = f"Another process {verb}, so no request and no kernel is at fault."
        report.next_steps = [KINDS["killed"].remedy]
    elif report.user_function and report.kind != "killed":
        report.next_steps = [f"Fix `{report.user_function}`, or run without it."]
    elif report.kind not in ("killed", "supervisor_died", *OUT_OF_MEMORY_KINDS):
        report.next_steps.append(
            f"`nbinfer crash bisect {report.id}` finds what triggers it, and `nbinfer crash export {report.id}` "
            "writes a bug report."
        )
    if report.injected:
        report.diagnosis += " This fault was injected on purpose, by nbinfer.faults."


def _explain_isolated(report: CrashReport, kind: Kind, cause: str | None) -> None:
    place = f" at {report.user_function}" if report.user_function else ""
    report.summary = f"The isolated process {kind.happened} ({cause}){place}."
    meaning, remedy = _ISOLATED_KINDS.get(report.kind, (kind.meaning, kind.remedy))
    if report.from_outside:
        meaning, remedy = "Another process sent the signal, so your code is not at fault.", KINDS["killed"].remedy
    report.diagnosis, report.next_steps = meaning, [remedy]
    if report.native_stack and not report.from_outside:
        report.next_steps.append("The report's native stack shows in which library it happened.")


def _subject(report: CrashReport) -> str:
    engine = "the engine" if report.replica is None else f"the engine of replica {report.replica}"
    return engine.capitalize() if report.rank is None else f"Rank {report.rank} of {engine}"


def _place(report: CrashReport) -> str | None:
    if report.from_outside:
        return None
    if report.user_function:
        return f"in your logits processor `{report.user_function}`"
    if report.kernel and report.kind != "killed":
        if report.kernel.name == COLLECTIVE:
            return "in an exchange with the other ranks"
        where = "in" if report.kernel.confirmed else "at or before"
        return f"{where} the {report.kernel.name} kernel" if report.kernel.name != "all" else "in the kernel library"
    return None
