"""The life of every rank but the first: run its shard of the layers for each step that the first one announces."""

from __future__ import annotations

from typing import NoReturn

import torch

from nbinfer.crash.flight_recorder import FlightRecorder
from nbinfer.protocol.messages import ArmFaults
from nbinfer.protocol.transport import Channel, wait_for
from nbinfer_engine.backends.native.executor import NativeExecutor
from nbinfer_engine.diagnostics.injector import Injector
from nbinfer_engine.engine import Engine


def follow(supervisor: Channel, engine: Engine, flight_recorder: FlightRecorder, injector: Injector) -> NoReturn:
    executor = engine.runner.executor
    assert isinstance(executor, NativeExecutor)
    leader = executor.ranks.from_leader
    assert leader
    while True:
        injector.reach("idle")
        wait_for([supervisor.socket, leader.socket], None)
        for message in supervisor.receive():
            if isinstance(message, ArmFaults):
                injector.arm(message.faults, message.tickets, message.rank)
        for step in leader.receive():
            activity = step.activity
            engine.monitor.synchronize = activity.synchronous
            flight_recorder.enter_step(activity.steps[-1], activity.requests, activity.synchronous)
            injector.reach(activity.phase)
            if executor.follow(step).is_cuda:
                torch.cuda.synchronize()  # or this rank would never learn of a fault on its GPU
            flight_recorder.enter("idle")
