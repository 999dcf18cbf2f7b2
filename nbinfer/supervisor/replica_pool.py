"""A pipeline's replicas: requests go to their engines, outputs to the clients, and a dead engine is replaced."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any

import zmq

from nbinfer.config.checked import changed_fields
from nbinfer.config.engine import EngineConfig
from nbinfer.crash_report import CrashReport
from nbinfer.protocol.faults import Fault
from nbinfer.protocol.messages import (
    Failed,
    Failure,
    FromEngine,
    Load,
    Message,
    NeedsRoom,
    Notice,
    Open,
    Output,
    Progress,
    Ready,
    Request,
    Stepped,
)
from nbinfer.protocol.quarantine import FALLBACKS, Quarantine
from nbinfer.supervisor.journal import Journal
from nbinfer.supervisor.log import log
from nbinfer.supervisor.preprocessor import Preprocessor
from nbinfer.supervisor.process.engine_handle import Engine
from nbinfer.supervisor.process.engine_process import EngineProcess
from nbinfer.supervisor.process.launcher import Launcher
from nbinfer.supervisor.process.memory_requests import RoomRequests
from nbinfer.supervisor.recovery.crash_log import Records
from nbinfer.supervisor.replica import Replica
from nbinfer.supervisor.routing import Router


class ReplicaPool:
    """`on_change` is called when a replica's state has changed."""

    def __init__(
        self,
        context: zmq.Context[Any],
        folder: Path,
        opening: Open,
        send: Callable[[Message], None],
        on_change: Callable[[], None],
    ) -> None:
        self._folder, self._opening, self._send, self._on_change = folder, opening, send, on_change
        self._config = config = EngineConfig(**opening.config)
        self.replicas = [Replica(number, config.dp > 1) for number in range(config.dp)]
        self.journal, self.room = Journal(), RoomRequests(send)
        self.preprocessor: Preprocessor | None = None
        self._router, self._records = Router(config), Records(opening, send)
        self._launcher = Launcher(context, folder, config, opening)
        self._settled = False  # all have been ready, so session_len is final
        self._quarantines: list[Quarantine] = []  # those that the running engines keep to
        self._note_idle_faults(opening.faults)

    @property
    def state(self) -> str:
        states = {replica.state for replica in self.replicas}
        return next(state for state in ("starting", "restarting", "ready", "unloaded", "failed") if state in states)

    @property
    def engines(self) -> list[Engine]:
        return [replica.engine for replica in self.replicas if replica.engine]

    @property
    def processes(self) -> list[EngineProcess]:
        return [*(rank for engine in self.engines for rank in engine.ranks), *self._launcher.standbys]

    @property
    def tokens_generated(self) -> int:
        return sum(replica.tokens_generated for replica in self.replicas)

    def start(self, restart: bool = False) -> None:
        self._stop_engines()
        for replica in self.replicas:
            replica.state = "restarting" if restart else "starting"
        # One process can import while the model downloads. Several wait to hear that the machine can hold them.
        if self.preprocessor or self._config.tp * self._config.dp == 1:
            self._start_missing()
        else:
            self._on_change()

    def start_over(self) -> None:
        self._settled = False
        self._records.forget_unsaved()
        for replica in self.replicas:
            replica.start_over()
        self.start(restart=True)

    def adopt(self, preprocessor: Preprocessor) -> None:
        self.preprocessor = preprocessor
        for replica in self.replicas:
            self._load(replica)
        self._start_missing()

    def turn(self, look: bool = True) -> None:
        """A `look` at the processes costs more than passing on a token, so not every turn takes one."""
        if look:
            for process in self.processes:
                process.read_output()
            self._launcher.drop_dead_standbys()
        for replica in self.replicas:
            if engine := replica.engine:
                exited = look and engine.has_exited()  # asked first, so that all it sent before dying is read below
                for rank, message in engine.receive():
                    self._hear(replica, rank, message)
                if look and engine is replica.engine and (exited or (self.preprocessor and replica.is_hung())):
                    self._recover(replica)
        self._admit()

    def can_admit(self) -> bool:
        return bool(self._router or self.journal.has_queued()) and self._router.room(self._taking_work()) > 0

    def cancel(self, ids: list[int]) -> None:
        held = self.journal.cancel(ids)
        self._router.cancel(held)
        for replica in self.replicas:
            replica.cancel(held)
        for replica in self.replicas:
            if replica.recovery.trial and replica.recovery.trial.entry.request.id in held:
                replica.recovery.trial = None  # with no verdict, the kernel comes back
                self._start(replica, restart=True)

    def arm(self, faults: list[Fault]) -> None:
        self._note_idle_faults(faults)
        self._launcher.arm(faults)
        for engine in self.engines:
            engine.arm(self._launcher.armed)

    def unload(self) -> None:
        if self.state == "ready" and not self.journal:
            self._end_all("unloaded")

    def fail(self, failure: Failure) -> None:
        log.info("stopped: %s", failure.message)
        self.journal, self._router = Journal(), Router(self._config)
        self._end_all("failed")
        self._send(Failed(failure))

    def close(self) -> None:
        self._stop_engines()
        self._launcher.close()

    def _note_idle_faults(self, faults: list[Fault]) -> None:
        for rank in {fault.rank for fault in faults if fault.rank >= self._config.tp}:
            self._send(Notice(f"A fault for rank {rank} will never strike, since tp is {self._config.tp}."))

    def _stop_engines(self) -> None:
        for engine in self.engines:
            engine.kill()  # all at once, since each takes a while to go
        for replica in self.replicas:
            replica.stop()

    def _end_all(self, state: str) -> None:
        self.close()
        for replica in self.replicas:
            replica.release(suspects_too=True)
            replica.state, replica.recovery.trial = state, None
        self._on_change()

    def _start_missing(self) -> None:
        for replica in self.replicas:
            if not replica.engine and replica.state != "failed":
                self._start(replica, restart=replica.state == "restarting")

    def _start(self, replica: Replica, restart: bool) -> None:
        replica.stop()
        self._router.take_back(replica, replica.release())
        try:
            replica.begin(self._launcher.launch(), restart)
        except OSError as error:
            failure = Failure("internal_error", f"The engine's process could not be started: {error}.")
            return self._give_up(replica, failure)
        self._on_change()
        self._load(replica)

    def _load(self, replica: Replica) -> None:
        if self.preprocessor and replica.engine:
            if self.engines == [replica.engine]:
                self._quarantines = self._records.quarantines()
            replica.keep_to(self._quarantines + replica.recovery.on_trial())
            load = Load(
                str(self.preprocessor.folder),
                self._opening.config,
                str(self._folder / "scratch"),
                self.preprocessor.calibration() if self._config.quantization else [],
                replica.quarantines,
                replica.checked_for,
                self.preprocessor.session_len if self._settled else 0,
                replica.recovery.memory_pressure,
                synchronous=self._opening.debugging is not None,
                without_graphs=replica.recovery.without_graphs,
                adapter_copies=str(self._folder / "adapters"),
                replica=replica.number,
                stamp=self.preprocessor.stamp,
            )
            replica.engine.load(load)

    def _hear(self, replica: Replica, rank: EngineProcess, message: FromEngine) -> None:
        match message:
            case Stepped():
                self._deliver(replica, message.outputs)
            case Ready():
                rank.ready = message
                if replica.engine and replica.engine.ready:
                    self._put_in_service(replica)
            case Notice():
                log.info("%s", message.text)
                self._send(message)
            case NeedsRoom():
                self.room.ask(rank, message)
            case Failed():
                self._give_up(replica, message.failure)

    def _put_in_service(self, replica: Replica) -> None:
        assert self.preprocessor
        replica.put_in_service()
        if self.state == "ready" and not self._settled:
            self._settled = True
            self.preprocessor.session_len = min(
                each.ready.config["session_len"] for each in self.replicas if each.ready
            )
        self._on_change()
        if self.state == "ready" and not self.journal:
            self._launcher.warm_standbys()

    def _taking_work(self) -> list[Replica]:
        # A replay's requests crashed one engine together.
        candidates = self.replicas[:1] if self._opening.debugging else self.replicas
        return [replica for replica in candidates if self._settled and replica.takes_work]

    def _admit(self) -> None:
        if self.preprocessor and self.can_admit():
            replicas = self._taking_work()
            self._router.place_waiting(replicas)
            window = len(self.journal.active) + self._router.room(replicas)
            entries, ended = self.journal.admit(window, self.preprocessor.prepare)
            for entry in entries:
                self._router.place(entry, replicas)
            if ended:
                self._send(Progress(ended, self.tokens_generated))
        for replica in self.replicas if self._settled else ():
            replica.send_work(self._is_private)

    def _is_private(self, request: Request) -> bool:
        return not request.may_be_stored(self._config.store_prompts)

    def _deliver(self, replica: Replica, outputs: list[Output]) -> None:
        deltas, stopped, guilty = [], [], []
        for output in outputs:
            entry = replica.entries.get(output.id)
            if entry is None:  # cancelled, or ended by a stop string, while this step ran
                continue
            deltas.append(delta := self.journal.record(output))
            guilty += replica.recovery.progressed(entry, finished=bool(delta.finish_reason))
            replica.tokens_generated += output.token is not None
            if delta.finish_reason:
                replica.forget(output.id)
                if not output.finish_reason:
                    stopped.append(output.id)
        if stopped:
            replica.withdraw(stopped)
        for record, report in guilty:
            report.action = f"The request ran with {FALLBACKS[record.fallback]}, so nbinfer quarantined the kernel."
            self._send(Notice(record.notice()))  # a starting engine tells of the others, once it knows where they end
            self._records.file_report(report)
        self._quarantine(replica, guilty)
        self._send(Progress(deltas, self.tokens_generated))
        # After a restart, the standbys' imports wait until the first tokens are out.
        if self.state == "ready":
            self._launcher.warm_standbys()

    def _quarantine(self, finder: Replica, guilty: list[tuple[Quarantine, CrashReport]]) -> None:
        """The other replicas load again too, so that a request gets the same tokens from any of them."""
        for record, report in guilty:
            self._records.file_quarantine(record, report)
            self._quarantines.append(record)
        for other in self.replicas if guilty else ():
            if other is not finder and other.engine:
                self._start(other, restart=other.state != "starting")

    def _recover(self, replica: Replica) -> None:
        report, verdict, entries, fault = replica.judge_crash(
            busy=bool(replica.entries or self._router or self.journal.has_queued())
        )
        report.model, report.settings = self._opening.model, changed_fields(self._config)
        report.action = verdict.action
        if self._opening.debugging:
            report.action = "This was a replay, so nbinfer stopped."
        elif verdict.give_up and self._can_do_without(replica):
            report.action = (
                "It kept crashing, so nbinfer went on with the other replicas. pipe.restart() tries it again."
            )
        self._records.file_report(report, entries, self._launcher.faults_for_replay(fault))
        failure = Failure("engine_crashed", str(report), report.id)
        if self._opening.debugging or (verdict.give_up and not self._can_do_without(replica)):
            return self.fail(failure)
        ended = [Output(entry.request.id, finish_reason="error", failure=failure) for entry in verdict.failed]
        deltas = [self.journal.record(output) for output in ended]
        for output in ended:
            replica.forget(output.id)
        if deltas and not self.journal:
            replica.recovery.work_ended()
        self._quarantine(replica, [(record, report) for record in verdict.quarantined])
        if verdict.give_up:
            self._give_up(replica, failure)
        elif replica.state != "failed":
            self._start(replica, restart=True)
        if deltas:
            self._send(Progress(deltas, self.tokens_generated))

    def _can_do_without(self, replica: Replica) -> bool:
        """A pipeline opens only with all that was asked for."""
        return self._settled and any(other.state != "failed" for other in self.replicas if other is not replica)

    def _give_up(self, replica: Replica, failure: Failure) -> None:
        if not self._can_do_without(replica):
            return self.fail(failure)
        replica.stop()
        replica.state, replica.recovery.trial = "failed", None
        self._router.take_back(replica, replica.release(suspects_too=True))
        reason = failure.message.partition("\n")[0]
        self._send(
            Notice(f"Replica {replica.number} is out of service until pipe.restart(), so work is slower. {reason}")
        )
        self._on_change()
