"""The supervisor's loop: requests go to the engine, outputs to the client, and a dead engine is replaced."""

from __future__ import annotations

import os
import threading
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import msgspec
import zmq

from nbinfer.config.checked import changed_fields
from nbinfer.config.engine import EngineConfig
from nbinfer.crash.diagnosis import explain
from nbinfer.errors import ModelError, NbinferError
from nbinfer.protocol import (
    Arm,
    Cancel,
    Failed,
    Failure,
    Load,
    Notice,
    Open,
    Output,
    Progress,
    Ready,
    Restart,
    Run,
    Status,
    Stepped,
    Submit,
)
from nbinfer.supervisor import registry
from nbinfer.supervisor.engine_process import EngineProcess
from nbinfer.supervisor.engines import Engines
from nbinfer.supervisor.intake import Intake
from nbinfer.supervisor.journal import Entry, Journal
from nbinfer.supervisor.log import log, start_logging
from nbinfer.supervisor.records import Records
from nbinfer.supervisor.recovery import Recovery
from nbinfer.system.folders import unwritable_home_notice
from nbinfer.transport import Channel

_SMALLEST_WINDOW = 64  # requests that the engine holds, so that it never waits for us


class Supervisor:
    def __init__(self, context: zmq.Context[Any], client: Channel, folder: Path, owner_pid: int, opening: Open) -> None:
        self._client, self._folder, self._owner_pid, self._opening = client, folder, owner_pid, opening
        self._config = EngineConfig(**opening.config)
        self._engines = Engines(context, folder, self._config.hang_timeout, opening.faults, opening.debugging)
        self._records = Records(opening, client.send)
        self._journal, self._recovery = Journal(), Recovery()
        self._status = Status(model=opening.model, supervisor_pid=os.getpid())
        self._intake: Intake | None = None
        self._checked_for = ""
        self._window = _SMALLEST_WINDOW
        self._log: Path | None = None
        try:
            self._log = start_logging()
        except OSError as error:
            client.send(Notice(unwritable_home_notice(error)))
        log.info("opening %s with %s", opening.model, changed_fields(self._config))
        # The engine imports torch while the model downloads.
        self._start_engine()
        self._fetching: Future[Intake] | None = _in_background(opening)

    def turn(self, timeout: float) -> None:
        self._wait(timeout)
        for message in self._client.receive():
            self._obey(message)
        if self._fetching and self._fetching.done():
            self._adopt_intake(self._fetching)
        for process in self._engines:
            process.read_output()
        self._engines.drop_dead_standby()
        if engine := self._engines.current:
            exited = engine.has_exited()  # asked first, so that all it sent before dying is read below
            for message in engine.channel.receive():
                self._hear(engine, message)
            if engine is self._engines.current and (exited or engine.is_hung(bool(self._journal.active))):
                self._recover(engine)
        self._admit()

    def close(self) -> None:
        self._engines.close()
        registry.withdraw(os.getpid())

    def _wait(self, timeout: float) -> None:
        poller = zmq.Poller()
        engine = self._engines.current
        pipes = [pipe for process in self._engines for pipe in process.pipes]
        for source in (self._client.socket, *([engine.channel.socket] if engine else []), *pipes):
            poller.register(source, zmq.POLLIN)
        dying = engine and not engine.pipes  # its pipes close a moment before it can be waited for
        poller.poll(0 if self._can_admit() else 5 if dying or self._fetching else int(timeout * 1000))

    def _obey(self, message: Submit | Cancel | Arm | Restart) -> None:
        match message:
            case Submit() if self._status.state != "failed":  # else the client has failed these already
                self._journal.add(message)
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
                self._start_engine(restart=True)

    def _hear(self, engine: EngineProcess, message: Ready | Failed | Stepped | Notice) -> None:
        match message:
            case Stepped():
                self._deliver(message.outputs)
            case Ready():
                self._put_in_service(engine, message)
            case Notice():
                log.info("%s", message.text)
                self._client.send(message)
            case Failed():
                self._fail(message.failure)

    def _adopt_intake(self, fetched: Future[Intake]) -> None:
        self._fetching = None
        try:
            self._intake = fetched.result()
        except NbinferError as error:
            return self._fail(Failure.of(error))
        for text in self._intake.notices:
            self._client.send(Notice(text))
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
                str(self._folder / "quantized"),
                self._intake.calibration() if self._config.quantization else [],
                self._records.quarantines() + self._recovery.on_trial(),
                self._checked_for,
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
        self._client.send(self._intake.describe(self._opening.config | ready.config))
        # Others wait during a trial, so that none of their tokens comes from a kernel that is then given up.
        trial = self._recovery.trial
        self._run([trial.entry] if trial else sorted(self._journal.active.values(), key=lambda entry: entry.strikes))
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
                self._client.send(Progress(ended))

    def _run(self, entries: list[Entry]) -> None:
        if entries and self._engines.current:
            self._engines.current.channel.send(Run([entry.prepared.task for entry in entries]))

    def _deliver(self, outputs: list[Output]) -> None:
        deltas, stopped, tokens = [], [], 0
        for output in outputs:
            entry = self._journal.active.get(output.id)
            if entry is None:  # cancelled, or ended by a stop string, while this step ran
                continue
            if guilty := self._recovery.progressed(entry):
                for record, report in guilty:
                    report.action = "The request ran with the reference kernel, so nbinfer quarantined its own."
                    self._records.file_report(report)
                    self._records.file_quarantine(record, report.injected)
                self._run([other for other in self._journal.active.values() if other is not entry])
            deltas.append(delta := self._journal.record(output))
            tokens += output.token is not None
            if delta.finish_reason and not output.finish_reason:
                stopped.append(output.id)
        if stopped and self._engines.current:
            self._engines.current.channel.send(Cancel(stopped))
        self._client.send(Progress(deltas, tokens))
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
        report.action = verdict.action
        self._records.file_report(report, step + [entry for entry in active.values() if entry not in step], faults)
        failure = Failure("engine_crashed", str(report), report.id)
        if verdict.give_up or self._opening.debugging:
            return self._fail(failure)
        for record in verdict.quarantined:
            self._records.file_quarantine(record, report.injected)
        ended = [Output(entry.request.id, finish_reason="error", failure=failure) for entry in verdict.failed]
        deltas = [self._journal.record(output) for output in ended]
        if deltas and not self._journal:
            self._recovery.work_ended()
        self._start_engine(restart=True)
        if deltas:
            self._client.send(Progress(deltas))

    def _fail(self, failure: Failure) -> None:
        log.info("stopped: %s", failure.message)
        self._engines.close()
        self._journal = Journal()
        self._publish(state="failed", engine_pid=None)
        self._client.send(Failed(failure))

    def _publish(self, **changes: Any) -> None:
        self._status = msgspec.structs.replace(self._status, **changes)
        log.info("%s, engine %s %s", self._status.state, self._status.engine_pid, self._status.kernels)
        self._client.send(self._status)
        registry.publish(self._opening.model, self._owner_pid, self._status, self._log)


def _in_background(opening: Open) -> Future[Intake]:
    """A download can take an hour, and the owner must be watched meanwhile."""
    future: Future[Intake] = Future()

    def work() -> None:
        try:
            future.set_result(Intake(opening))
        except NbinferError as error:
            future.set_exception(error)
        except Exception as error:
            log.exception("reading the model failed")
            message = (
                f"A config or tokenizer file of {opening.model} is not as expected ({error!r}). Download it again."
            )
            future.set_exception(ModelError(message))

    threading.Thread(target=work, name="fetch", daemon=True).start()
    return future
