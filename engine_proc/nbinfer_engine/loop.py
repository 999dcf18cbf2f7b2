"""The engine's life: load once, then schedule, run and report until it is killed."""

from __future__ import annotations

from typing import TypeVar

import torch

from nbinfer.crash.flight_recorder import FlightRecorder
from nbinfer.crash_report import Step
from nbinfer.errors import ConfigError, ModelError
from nbinfer.protocol.messages import (
    ArmFaults,
    Cancel,
    Failed,
    Failure,
    Load,
    MemoryFreed,
    NeedsMemory,
    Notice,
    RunTasks,
    SamplingParams,
    StepOutputs,
    Task,
    TaskOutput,
)
from nbinfer.protocol.transport import Channel
from nbinfer_engine.diagnostics.failures import RowFailed
from nbinfer_engine.diagnostics.injector import Injector
from nbinfer_engine.distributed.placement import take_place
from nbinfer_engine.engine import Engine
from nbinfer_engine.follower import follow
from nbinfer_engine.model_runner import failed
from nbinfer_engine.output_buffer import OutputBuffer
from nbinfer_engine.startup import start

Expected = TypeVar("Expected")


@torch.inference_mode()
def serve(channel: Channel, flight_recorder: FlightRecorder, injector: Injector) -> None:
    def wait_for(kind: type[Expected]) -> Expected:
        while True:
            for message in channel.receive(timeout=None):
                if isinstance(message, kind):
                    return message
                if isinstance(message, ArmFaults):
                    injector.arm(message.faults, message.tickets, message.rank)

    def ask_for_room(device: torch.device) -> bool:
        channel.send(NeedsMemory(str(device)))
        return wait_for(MemoryFreed).freed

    flight_recorder.enter("idle")
    load = wait_for(Load)
    flight_recorder.enter("load")
    try:
        engine = start(
            take_place(load), flight_recorder, injector, lambda text: channel.send(Notice(text)), ask_for_room
        )
    except (ConfigError, ModelError) as error:
        channel.send(Failed(Failure.of(error)))
        while True:  # exiting could lose the message, so wait to be killed
            wait_for(Load)
    flight_recorder.enter("idle")
    channel.send(engine.ready)
    if load.rank:
        follow(channel, engine, flight_recorder, injector)
    buffer = OutputBuffer(channel.send)
    while True:
        _receive(channel, engine, flight_recorder, injector)
        outputs, sequences, phase = engine.step(before_prefill=buffer.flush)  # which may take long
        buffer.add(outputs, sequences)
        if phase == "prefill" or injector.faults:
            buffer.flush()


def _receive(channel: Channel, engine: Engine, flight_recorder: FlightRecorder, injector: Injector) -> None:
    """Handle all that has arrived, and wait until there is work."""
    timeout: float | None = 0
    while True:
        for message in channel.receive(timeout):
            match message:
                case RunTasks():
                    if refused := _admit(_tasks(message, engine.settings), engine, flight_recorder):
                        channel.send(StepOutputs(refused))
                case Cancel():
                    engine.scheduler.remove(set(message.ids))
                case ArmFaults():
                    injector.arm(message.faults, message.tickets, message.rank)
        if engine.scheduler:
            return
        injector.reach("idle")
        timeout = None


def _tasks(run: RunTasks, known: dict[int, SamplingParams]) -> list[Task]:
    for key in run.dropped_settings:
        del known[key]
    known.update(run.new_settings)
    for task, settings_key in zip(run.tasks, run.settings_keys, strict=True):
        task.settings = None if settings_key is None else known[settings_key]
    return run.tasks


def _admit(tasks: list[Task], engine: Engine, flight_recorder: FlightRecorder) -> list[TaskOutput]:
    """Returns the failures of those that cannot run."""
    refused = []
    for task in tasks:
        if task.images or task.adapter:  # reading these can crash, and the task is then the suspect
            flight_recorder.enter_step(Step(0, "prefill", 1, 0), [task.id], engine.monitor.synchronous)
        try:
            refused += engine.outgrown([engine.add(task)])
        except RowFailed as error:
            refused.append(failed(task.id, error))
        if task.images or task.adapter:
            flight_recorder.enter("idle")
    engine.scheduler.remove({output.id for output in refused})
    return refused
