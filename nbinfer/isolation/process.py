"""One isolated process, from its start to its reply or its death."""

from __future__ import annotations

import codecs
import linecache
import os
import pickle
import re
import selectors
import sys
import time
from collections.abc import Collection
from contextlib import ExitStack, suppress
from subprocess import PIPE
from typing import IO

from nbinfer.crash.death import report_death
from nbinfer.crash.diagnosis import ISOLATED, explain
from nbinfer.crash_report import CrashReport
from nbinfer.errors import EngineCrashed, NbinferError
from nbinfer.isolation.messages import TaskReply, TaskRequest
from nbinfer.isolation.pickling import cell_source
from nbinfer.state import crash_store
from nbinfer.system.folders import home
from nbinfer.system.limits import out_of_memory_kills
from nbinfer.system.processes import Child, anonymous_file, child_environment, python_command, require_posix

_TICK = 0.05  # seconds between flushes, each of which is a message to the notebook
_PIPE_BYTES = 1 << 20  # the most that a pipe holds
# The process dies with its caller, but what it started would not. This shell's input ends when the caller does.
_GUARD = 'read line; kill -s KILL -- "-$0"'
_FRAME = re.compile(r'^  File "(.*)", line (\d+) in (.*)$', re.MULTILINE)


def run_process(request: TaskRequest, filename: str) -> TaskReply:
    """The task's code is in `filename`. However this ends, the process and its group are gone."""
    __tracebackhide__ = True
    require_posix()
    with ExitStack() as cleanup:
        files = [cleanup.enter_context(anonymous_file()) for _ in range(4)]
        request_file, reply_file, python_stack, native_stack = files
        # An interrupt inside Popen leaves a process whose id nobody knows. It must find nothing to run.
        cleanup.callback(request_file.truncate, 0)
        oom_kills = out_of_memory_kills()
        try:
            with open(request_file.fileno(), "wb", closefd=False) as buffered:
                pickle.dump((sys.path, sys.argv), buffered)
                pickle.dump(request, buffered, pickle.HIGHEST_PROTOCOL)
            request_file.seek(0)
            process = _start([file.fileno() for file in files], cleanup)
        except OSError as error:
            raise NbinferError(
                f"The isolated process cannot be started ({error}). Check the limits on memory, processes and files."
            ) from error
        _relay_output(process)
        if reply := _read_reply(reply_file):
            return reply
        report = report_death(process.returncode, oom_kills, python_stack, native_stack, phase=ISOLATED)
    raise _crash_error(report, filename, request.inputs.sources)


def _read_reply(file: IO[bytes]) -> TaskReply | None:
    file.seek(0)
    with open(file.fileno(), "rb", closefd=False) as buffered, suppress(EOFError, pickle.UnpicklingError):
        return pickle.load(buffered)
    return None


def _start(descriptors: list[int], cleanup: ExitStack) -> Child:
    environment = child_environment()
    del environment["TOKENIZERS_PARALLELISM"]  # nbinfer's choice for its own processes, not for the user's code
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"} | environment
    command = python_command("nbinfer.isolation", os.getpid(), *descriptors)
    process = Child(command, stdout=PIPE, stderr=PIPE, env=environment, pass_fds=descriptors)
    cleanup.callback(process.close)
    cleanup.callback(Child(["/bin/sh", "-c", _GUARD, str(process.pid)], stdin=PIPE).close)
    return process


def _relay_output(process: Child) -> None:
    """Until the process exits. The pipes' ends say nothing: it may close them, or its children keep them open."""
    assert process.stdout and process.stderr
    relays = {process.stdout: _OutputRelay("stdout"), process.stderr: _OutputRelay("stderr")}
    with selectors.DefaultSelector() as selector:
        for pipe, relay in relays.items():
            selector.register(pipe, selectors.EVENT_READ, relay)
        while True:
            exited = process.poll() is not None
            for key, _ in selector.select(0 if exited else _TICK if selector.get_map() else _TICK / 10):
                if output := os.read(key.fd, _PIPE_BYTES):
                    key.data.write(output)
                else:
                    selector.unregister(key.fd)
            for relay in relays.values():
                relay.flush(final=exited)
            if exited:
                return


class _OutputRelay:
    """Copies a pipe to whatever sys.stdout or sys.stderr is now."""

    def __init__(self, name: str) -> None:
        self._stream = getattr(sys, name)
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._flushed_at, self._unflushed = 0.0, False

    def write(self, output: bytes, final: bool = False) -> None:
        if (text := self._decoder.decode(output, final)) and self._stream is not None:
            try:
                self._stream.write(text)
            except UnicodeEncodeError:
                self._stream.write(text.encode("ascii", "backslashreplace").decode())
            self._unflushed = True

    def flush(self, final: bool) -> None:
        self.write(b"", final)
        if self._unflushed and (final or time.monotonic() - self._flushed_at >= _TICK):
            self._stream.flush()
            self._flushed_at, self._unflushed = time.monotonic(), False


def _crash_error(report: CrashReport, own_file: str, other_files: Collection[str]) -> EngineCrashed:
    """`own_file` holds the cell or function, and `other_files` the earlier cells whose code went in with it."""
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
            cell = "the cell" if filename == own_file else "an earlier cell"
            where = cell if cell_source(filename) else filename
            inside = "" if function == "<module>" else f", in {function}"
            return f"line {line} of {where}{inside}", linecache.getline(filename, int(line)).strip()
    return None, ""
