"""The supervisor's loop: requests go to the engine, outputs to the client, and a dead engine is replaced."""

from __future__ import annotations

import os
import time
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec
import zmq

from nbinfer.config.checked import changed_fields
from nbinfer.config.engine import EngineConfig
from nbinfer.crash.diagnosis import explain
from nbinfer.errors import NbinferError
from nbinfer.protocol import (
    Arm,
    Cancel,
    Failed,
    Failure,
    FromEngine,
    Load,
    NeedsRoom,
    Notice,
    Open,
    Output,
    Progress,
    Ready,
    Restart,
    Room,
    Status,
    Stepped,
    Submit,
    ToSupervisor,
    Unload,
)
from nbinfer.supervisor import registry
from nbinfer.supervisor.clients import Clients
from nbinfer.supervisor.engine_process import EngineProcess
from nbinfer.supervisor.engines import Engines
from nbinfer.supervisor.intake import Intake, PendingIntake
from nbinfer.supervisor.journal import Entry, Journal
from nbinfer.supervisor.log import log, start_logging
from nbinfer.supervisor.records import Records
from nbinfer.supervisor.recovery import Recovery
from nbinfer.system.folders import unwritable_home_notice

_SMALLEST_WINDOW = 64  # requests that the engine holds, so that it never waits for us
_GAUGES_EVERY = {True: 0.1, False: 1.0}  # seconds between status messages, by whether a model is loading
_UNCOLLECTED_SECONDS = 7 * 24 * 3600  # how long answers that no client has seen outlast their engine


class Supervisor:
    def __init__(self, context: zmq.Context[Any], clients: Clients, folder: Path, opening: Open) -> None:
        self._clients, self._folder, self._opening = clients, folder, opening
        self._config = EngineConfig(**opening.config)
        self._engines = Engines(context, folder, self._config.hang_timeout, opening.faults, opening.debugging)
        self._records = Records(opening, clients.send)
        self._journal, self._recovery = Journal(), Recovery()
        self._status = Status(model=opening.model, supervisor_pid=os.getpid())
        self._intake: Intake | None = None
        self._checked_for = ""
        self._window = _SMALLEST_WINDOW
        self._used_at = self._gauged_at = time.monotonic()
        self._log: Path | None = None
        try:
            self._log = start_logging()
        except OSError as error:
            clients.send(Notice(unwritable_home_notice(error)))
        log.info("opening %s with %s", opening.model, changed_fields(self._config))
        # The engine imports torch while the model downloads.
        self._pending: PendingIntake | None = PendingIntake(opening)
        self._start_engine()

    def is_needed(self) -> bool:
        if self._clients or not self._config.name:
            return bool(self._clients)
        if self._clients.has_uncollected():
            return time.monotonic() - self._used_at < max(_UNCOLLECTED_SECONDS, self._config.idle_timeout)
        return self._status.state not in ("unloaded", "failed")

    def turn(self, timeout: float) -> None:
        self._wait(timeout)
        for message in self._clients.receive():
            self._obey(message)
        if self._pending and self._pending.future.done():
            self._adopt_intake(self._pending.future)
        for process in self._engines:
            process.read_output()
        self._engines.drop_dead_standby()
        if engine := self._engines.current:
            exited = engine.has_exited()  # asked first, so that all it sent before dying is read below
            for message in engine.channel.receive():
                self._hear(engine, message)
            if engine is self._engines.current and (exited or self._is_hung(engine)):
                self._recover(engine)
        self._admit()
        self._keep_time()

    def close(self) -> None:
        registry.withdraw(os.getpid())
        self._engines.close()

    def _is_hung(self, engine: EngineProcess) -> bool:
        return self._pending is None and engine.is_hung(has_work=bool(self._journal.active))

    def _keep_time(self) -> None:
        now, engine = time.monotonic(), self._engines.current
        loading = engine is not None and not engine.ready
        if loading or self._journal:
            self._used_at = now
        if self._config.name and now - self._used_at > self._config.idle_timeout:
            self._unload()
        elif engine and now - self._gauged_at > _GAUGES_EVERY[loading]:
            self._gauged_at = now
            self._send_status()

    def _wait(self, timeout: float) -> None:
        poller = zmq.Poller()
        engine = self._engines.current
        pipes = [pipe for process in self._engines for pipe in process.pipes]
        for source in (self._clients.socket, *([engine.channel.socket] if engine else []), *pipes):
            poller.register(source, zmq.POLLIN)
        dying = engine and not engine.pipes  # its pipes close a moment before it can be waited for
        poller.poll(0 if self._can_admit() else 5 if dying else 20 if self._pending else int(timeout * 1000))

    def _obey(self, message: ToSupervisor) -> None:
        match message:
            case Open():
                self._used_at = time.monotonic()
                if self._status.state == "failed":
                    self._obey(Restart())
            case Submit() if self._status.state != "failed":  # else the client has failed these already
                self._journal.add(message)
                if self._status.state == "unloaded":
                    self._start_engine()
            case Unload():
                self._unload()
            case Room() if self._engines.current:
                self._engines.current.channel.send(message)
            case Cancel():
                held = self._journal.cancel(message.ids)
                if self._recovery.trial and self._recovery.trial.entry.request.id in held:
                    self._recovery.trial = None  # with no verdict, the kernel comes back
                    self._start_engine(restart=True)
                elif self._engines.current and self._engines.current.ready:
                    self._engines.current.channel.send(Cancel(held))
            case Arm():
                self._engines.arm(message.faults)
            case Restart():
                self._recovery, self._checked_for = Recovery(), ""
                self._records.forget_unsaved()
                if not (self._intake or self._pending):
                    self._pending = PendingIntake(self._opening)
                self._start_engine(restart=True)

    def _hear(self, engine: EngineProcess, message: FromEngine) -> None:
        match message:
            case Stepped():
                self._deliver(message.outputs)
            case Ready():
                self._put_in_service(engine, message)
            case Notice():
                log.info("%s", message.text)
                self._clients.send(message)
            case NeedsRoom():
                self._clients.send(message)
            case Failed():
                self._fail(message.failure)

    def _adopt_intake(self, fetched: Future[Intake]) -> None:
        self._pending = None
        try:
            self._intake = fetched.result()
        except NbinferError as error:
            return self._fail(Failure.of(error))
        for text in self._intake.notices:
            self._clients.send(Notice(text))
        self._load()

    def _start_engine(self, restart: bool = False) -> None:
        try:
            engine = self._engines.replace()
        except OSError as error:
            return self._fail(Failure("internal_error", f"The engine's process could not be started: {error}."))
        state = "restarting" if restart else "starting"
        self._publish(state=state, engine_pid=engine.pid, restarts=self._status.restarts + restart)
        self._load()

    def _load(self) -> None:
        if self._intake and self._engines.current:
            load = Load(
                str(self._intake.folder),
                self._opening.config,
                str(self._folder / "scratch"),
                self._intake.calibration() if self._config.quantization else [],
                self._records.quarantines() + self._recovery.on_trial(),
                self._checked_for,
                self._intake.session_len if self._checked_for else 0,
                self._recovery.memory_pressure,
                synchronous=self._opening.debugging is not None,
            )
            self._engines.current.channel.send(load)

    def _put_in_service(self, engine: EngineProcess, ready: Ready) -> None:
        assert self._intake
        engine.ready = True
        self._recovery.started()
        self._checked_for = ready.platform
        self._intake.session_len = ready.config["session_len"]
        self._window = max(_SMALLEST_WINDOW, 2 * ready.config["max_batch_size"])
        facts = {name: getattr(ready, name) for name in ("kernels", "kv_bytes_per_token", "cache_tokens")}
        self._publish(state="ready", **facts)
        self._clients.send(self._intake.describe(self._opening.config | ready.config, self._log))
        self._run(self._recovery.order(self._journal.active.values()))
        if not self._journal:
            self._engines.warm_standby()

    def _can_admit(self) -> bool:
        engine = self._engines.current
        return bool(engine and engine.ready and not self._recovery.trial and self._journal.can_admit(self._window))

    def _admit(self) -> None:
        if self._intake and self._can_admit():
            entries, ended = self._journal.admit(self._window, self._intake.prepare)
            self._run(entries)
            if ended:
                self._clients.send(Progress(ended, self._status.tokens_generated))

    def _run(self, entries: list[Entry]) -> None:
        if entries and self._engines.current:
            active = (entry.prepared.task for entry in self._journal.active.values())
            self._engines.current.run([entry.prepared.task for entry in entries], active)

    def _deliver(self, outputs: list[Output]) -> None:
        deltas, stopped = [], []
        for output in outputs:
            entry = self._journal.active.get(output.id)
            if entry is None:  # cancelled, or ended by a stop string, while this step ran
                continue
            deltas.append(delta := self._journal.record(output))
            if guilty := self._recovery.progressed(entry, finished=bool(delta.finish_reason)):
                for record, report in guilty:
                    report.action = "The request ran with the reference kernel, so nbinfer quarantined its own."
                    self._records.file_report(report)
                    self._records.file_quarantine(record, report)
                self._run([other for other in self._journal.active.values() if other is not entry])
            self._status.tokens_generated += output.token is not None
            if delta.finish_reason and not output.finish_reason:
                stopped.append(output.id)
        if stopped and self._engines.current:
            self._engines.current.channel.send(Cancel(stopped))
        self._clients.send(Progress(deltas, self._status.tokens_generated))
        # After a restart, the standby's imports wait until the first tokens are out.
        self._engines.warm_standby()

    def _recover(self, engine: EngineProcess) -> None:
        report, step_ids, culprit_id, platform, fault = engine.examine()
        faults, active = self._engines.faults, self._journal.active
        self._engines.retire()
        self._engines.fault_fired(fault)
        report.model, report.settings = self._opening.model, changed_fields(self._config)
        explain(report)
        step = [active[number] for number in step_ids if number in active]
        culprit = None if culprit_id is None else active.get(culprit_id)
        # A function that crashed after its request was cancelled leaves nobody to suspect.
        suspects = [] if culprit_id is not None and culprit is None else step
        verdict = self._recovery.judge(report, platform, suspects, culprit, busy=bool(self._journal))
        report.action = "This was a replay, so nbinfer stopped." if self._opening.debugging else verdict.action
        self._records.file_report(report, step + [entry for entry in active.values() if entry not in step], faults)
        failure = Failure("engine_crashed", str(report), report.id)
        if verdict.give_up or self._opening.debugging:
            return self._fail(failure)
        for record in verdict.quarantined:
            self._records.file_quarantine(record, report)
        ended = [Output(entry.request.id, finish_reason="error", failure=failure) for entry in verdict.failed]
        deltas = [self._journal.record(output) for output in ended]
        if deltas and not self._journal:
            self._recovery.work_ended()
        self._start_engine(restart=True)
        if deltas:
            self._clients.send(Progress(deltas, self._status.tokens_generated))

    def _fail(self, failure: Failure) -> None:
        log.info("stopped: %s", failure.message)
        self._engines.close()
        self._journal = Journal()
        self._publish(state="failed", engine_pid=None)
        self._clients.send(Failed(failure))

    def _unload(self) -> None:
        if self._status.state == "ready" and not self._journal:
            self._engines.close()
            self._publish(state="unloaded", engine_pid=None)

    def _publish(self, **changes: Any) -> None:
        self._status = msgspec.structs.replace(self._status, **changes)
        log.info("%s, engine %s %s", self._status.state, self._status.engine_pid, self._status.kernels)
        with suppress(OSError):  # the notice about the log covers this too
            registry.publish(self._opening, os.getpid(), self._folder, self._status, self._log)
        self._send_status()

    def _send_status(self) -> None:
        engine, status = self._engines.current, self._status
        sample = engine.memory() if engine else None
        status.memory_bytes, status.gpu_bytes = (sample.engine_bytes, sample.gpu_used_bytes) if sample else (0, None)
        status.loading = None
        if engine and not engine.ready:
            status.loading = self._pending.progress if self._pending else engine.loading()
        self._clients.send(status)
