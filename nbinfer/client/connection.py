"""A pipeline's link to its supervisor. One thread owns the socket; others post actions to it, and never block it."""

from __future__ import annotations

import os
import socket
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from queue import Empty, SimpleQueue

import msgspec
import zmq

from nbinfer.client.call import Call
from nbinfer.client.notices import Notices
from nbinfer.client.supervisor_process import SupervisorProcess
from nbinfer.config.checked import changed_fields
from nbinfer.config.engine import EngineConfig
from nbinfer.crash import store
from nbinfer.crash.diagnosis import explain
from nbinfer.crash.environment import new_report
from nbinfer.crash.report import CrashReport
from nbinfer.errors import NbinferError
from nbinfer.faults import Fault
from nbinfer.protocol import (
    Arm,
    Cancel,
    Crashed,
    Delta,
    Failed,
    Failure,
    Message,
    Notice,
    Open,
    Opened,
    Progress,
    Restart,
    Status,
)
from nbinfer.system.folders import unwritable_home_notice
from nbinfer.system.processes import child_environment, is_stopped

_TICK = 0.1  # seconds between looks at the supervisor
_SUPERVISOR_DEATHS = 5  # in a row, with no output between them


class Connection:
    def __init__(self, opening: Open) -> None:
        self.notices = Notices()
        self.crashes: dict[str, CrashReport] = {}
        self.opened: Opened | None = None
        self.started: Future[None] = Future()  # done when the first engine is ready, or cannot be
        self._opening, self._environment, self._owner = opening, child_environment(), os.getpid()
        self._reported = Status()
        self._tokens = self._earlier_restarts = self._deaths = 0
        self._stopped_for = 0.0
        self._failure: Failure | None = None
        self._closing = False
        self._starts = [self.started]
        self._calls: dict[int, Call] = {}  # by the id of each unfinished request
        self._actions: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._bell, self._ear = socket.socketpair()
        self._bell.setblocking(False)
        self._context = zmq.Context()
        self._supervisor: SupervisorProcess | None = None
        self._ended = threading.Event()
        self._thread = threading.Thread(target=self._run, name="nbinfer connection", daemon=True)

    def open(self) -> None:
        self._thread.start()

    def status(self) -> Status:
        state = "closed" if self._closing else self._reported.state
        restarts = self._earlier_restarts + self._reported.restarts
        return msgspec.structs.replace(self._reported, state=state, restarts=restarts, tokens_generated=self._tokens)

    def submit(self, call: Call) -> None:
        self._post_checked(lambda: self._submit(call))

    def cancel(self, call: Call) -> None:
        self._post(lambda: self._cancel(call))

    def arm(self, faults: list[Fault]) -> None:
        self._post_checked(lambda: self._send(Arm(faults)))

    def restart(self) -> Future[None]:
        start: Future[None] = Future()
        self._post_checked(lambda: self._restart(start))
        return start

    def close(self, wait: bool = False) -> None:
        """Without `wait` this takes no lock, so the garbage collector may call it from any thread."""
        if os.getpid() == self._owner:
            self._closing = True
            self._post(lambda: None)
            while wait and self._thread.is_alive() and not self._ended.wait(_TICK):
                pass

    def _post_checked(self, action: Callable[[], None]) -> None:
        if os.getpid() != self._owner:
            raise NbinferError("A pipeline cannot be used from a forked process. Use threads, or open one there.")
        self._post(action)
        if self._closing:
            self._ended.wait()
            self._act()  # the thread may have ended before it saw this action
            raise _closed().exception()

    def _post(self, action: Callable[[], None]) -> None:
        self._actions.put(action)
        with suppress(OSError):  # it is ringing already, or the thread has ended
            self._bell.send(b"!")

    # All below runs in the connection's thread.

    def _run(self) -> None:
        try:
            self._start_supervisor()
            next_look = 0.0
            while not self._closing:
                self._wait()
                self._act()
                self._listen()
                if self._supervisor and time.monotonic() > next_look:
                    next_look = time.monotonic() + _TICK / 2
                    self._look_at(self._supervisor)
        except BaseException as error:
            self._fail(Failure("internal_error", f"nbinfer's connection failed: {error!r}. Open a new pipeline."))
            raise
        finally:
            self._closing = True
            self._shut_down()

    def _wait(self) -> None:
        poller = zmq.Poller()
        poller.register(self._ear.fileno(), zmq.POLLIN)
        if self._supervisor:
            poller.register(self._supervisor.channel.socket, zmq.POLLIN)
        if self._ear.fileno() in dict(poller.poll(int(_TICK * 1000))):
            self._ear.recv(4096)

    def _act(self) -> None:
        with suppress(Empty):
            while True:
                self._actions.get_nowait()()

    def _listen(self) -> None:
        for message in self._supervisor.channel.receive() if self._supervisor else ():
            match message:
                case Progress():
                    self._tokens += message.tokens_generated
                    self._deaths = 0
                    for delta in message.deltas:
                        self._apply(delta)
                case Status(state="closed"):
                    self._closing = True
                case Status():
                    self._reported = message
                case Opened():
                    self.opened = message
                    self._deaths *= bool(self._calls)
                    while self._starts:
                        self._starts.pop().set_result(None)
                case Notice():
                    self.notices.add(message.text)
                case Crashed():
                    self._keep(message.report)
                case Failed():
                    self._fail(message.failure)

    def _send(self, message: Message) -> None:
        if self._supervisor:
            self._supervisor.channel.send(message)

    def _submit(self, call: Call) -> None:
        if not call.unfinished:
            return call.close()
        self._calls.update(dict.fromkeys(call.open_ids(), call))
        if self._failure or self._closing:
            return self._end(call, self._failure)
        self._send(call.submission())

    def _cancel(self, call: Call) -> None:
        if ids := call.open_ids():
            self._send(Cancel(ids))
            self._end(call, None)

    def _restart(self, start: Future[None]) -> None:
        if self._closing:
            return start.set_exception(_closed().exception())
        self._failure, self._deaths = None, 0
        self._starts.append(start)
        if self._supervisor:
            self._send(Restart())
        else:
            self._start_supervisor()

    def _apply(self, delta: Delta) -> None:
        if call := self._calls.get(delta.id):
            call.apply(delta, self._exception(delta.failure) if delta.failure else None)
            if delta.finish_reason:
                del self._calls[delta.id]
                if not call.unfinished:
                    call.close()

    def _end(self, call: Call, failure: Failure | None) -> None:
        """End a call's unfinished rows: by `failure`, or else as aborted."""
        call.fatal = self._exception(failure) if failure else None
        for number in call.open_ids():
            self._apply(Delta(number, finish_reason="error" if failure else "abort", failure=failure))

    def _exception(self, failure: Failure) -> NbinferError:
        return failure.exception(self.crashes.get(failure.report_id))

    def _fail(self, failure: Failure) -> None:
        self._failure = failure
        self._reported = msgspec.structs.replace(self._reported, state="failed", engine_pid=None)
        for call in set(self._calls.values()):
            self._end(call, failure)
        while self._starts:
            self._starts.pop().set_exception(self._exception(failure))

    def _keep(self, report: CrashReport) -> None:
        if report.id not in self.crashes:
            self.notices.add_crash(report)
        self.crashes = self.crashes | {report.id: report}  # a new dict, since other threads may be reading the old

    def _start_supervisor(self) -> None:
        try:
            self._supervisor = SupervisorProcess(self._context, self._environment)
        except NbinferError as error:
            return self._fail(Failure.of(error))
        self._reported = msgspec.structs.replace(self._reported, supervisor_pid=self._supervisor.pid)
        self._send(msgspec.structs.replace(self._opening, folder=self.opened.folder if self.opened else None))
        for call in dict.fromkeys(self._calls.values()):
            self._send(call.submission())

    def _look_at(self, supervisor: SupervisorProcess) -> None:
        config = self._opening.config
        self._stopped_for = self._stopped_for + _TICK if is_stopped(supervisor.pid) else 0.0
        if supervisor.is_alive() and self._stopped_for <= config["hang_timeout"]:
            return
        self._listen()
        if self._closing:
            return
        report = new_report("supervisor_died", log_tail=supervisor.output(), model=self._opening.model)
        report.settings = changed_fields(EngineConfig(**config))
        explain(report)
        self._supervisor = None
        supervisor.close(self._reported.engine_pid, gently=False)
        self._deaths += 1
        self._earlier_restarts += self._reported.restarts + 1
        self._reported = msgspec.structs.replace(
            self._reported, state="restarting", engine_pid=None, supervisor_pid=None, restarts=0
        )
        gives_up = self._failure or self._deaths >= _SUPERVISOR_DEATHS
        report.action = "nbinfer stopped. pipe.restart() starts over." if gives_up else "nbinfer started another."
        try:
            store.save(report, None)
        except OSError as error:
            self.notices.add(unwritable_home_notice(error))
        self._keep(report)
        if gives_up:
            return self._fail(self._failure or Failure("engine_crashed", f"{report}\n{report.log_tail}", report.id))
        lasting = [fault for fault in self._opening.faults if fault.times is None]
        self._opening = msgspec.structs.replace(self._opening, faults=lasting)
        self._start_supervisor()

    def _shut_down(self) -> None:
        supervisor, self._supervisor = self._supervisor, None
        try:
            for call in set(self._calls.values()):
                self._end(call, None)
            while self._starts:
                self._starts.pop().set_exception(_closed().exception())
            if supervisor:
                supervisor.close(self._reported.engine_pid)
            self._reported = msgspec.structs.replace(self._reported, engine_pid=None, supervisor_pid=None)
            self._act()
            self._context.term()
            self._bell.close()
            self._ear.close()
        finally:
            self._ended.set()


def _closed() -> Failure:
    return Failure("internal_error", "This pipeline is closed. Open a new one with Pipeline(...).")
