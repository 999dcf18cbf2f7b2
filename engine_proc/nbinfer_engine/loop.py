"""The engine's life: load once, then schedule, run and report until it is killed."""

from __future__ import annotations

from itertools import count
from typing import TypeVar

import torch

from nbinfer.crash.last_words import LastWords
from nbinfer.crash.report import Step
from nbinfer.errors import ConfigError, ModelError
from nbinfer.protocol import Arm, Cancel, Failed, Failure, Load, NeedsRoom, Notice, Output, Room, Run, Stepped
from nbinfer.transport import Channel
from nbinfer_engine.injector import Injector
from nbinfer_engine.sequence import Sequence
from nbinfer_engine.startup import Engine, start

Expected = TypeVar("Expected")


@torch.inference_mode()
def serve(channel: Channel, words: LastWords, injector: Injector) -> None:
    def wait_for(kind: type[Expected]) -> Expected:
        while True:
            for message in channel.receive(timeout=None):
                if isinstance(message, kind):
                    return message
                if isinstance(message, Arm):
                    injector.arm(message.faults)

    def ask_for_room(device: torch.device) -> bool:
        channel.send(NeedsRoom(str(device)))
        return wait_for(Room).freed

    words.enter("idle")
    load = wait_for(Load)
    words.enter("load")
    try:
        engine = start(load, words, injector, lambda text: channel.send(Notice(text)), ask_for_room)
    except (ConfigError, ModelError) as error:
        channel.send(Failed(Failure.of(error)))
        while True:  # exiting could lose the message, so wait to be killed
            wait_for(Load)
    words.enter("idle")
    channel.send(engine.ready)
    for number in count(1):
        _take_orders(channel, engine, injector)
        chunks = engine.scheduler.schedule()
        sequences = [chunk.sequence for chunk in chunks]
        phase = "decode" if all(chunk.tokens == 1 and chunk.sequence.generated for chunk in chunks) else "prefill"
        # A suspect runs eagerly and synchronized, so that the kernel named at a crash is the guilty one.
        engine.monitor.synchronize = load.synchronous or sequences[0].alone
        step = Step(number, phase, len(chunks), sum(chunk.tokens for chunk in chunks))
        words.enter_step(step, [sequence.task.id for sequence in sequences], engine.monitor.synchronous)
        injector.prompts = [sequence.task.prompt for sequence in sequences]
        injector.reach(phase)
        outputs = engine.runner.run(chunks, eager=engine.monitor.synchronize)
        engine.scheduler.complete(chunks, {output.id for output in outputs if output.finish_reason})
        words.enter("idle")
        if outputs:
            channel.send(Stepped(outputs))


def _take_orders(channel: Channel, engine: Engine, injector: Injector) -> None:
    """Handle all that has arrived, and wait until there is work."""
    timeout: float | None = 0
    while True:
        for message in channel.receive(timeout):
            match message:
                case Run():
                    _add(message, channel, engine)
                case Cancel():
                    engine.scheduler.remove(set(message.ids))
                case Arm():
                    injector.arm(message.faults)
        if engine.scheduler:
            return
        injector.reach("idle")
        timeout = None


def _add(run: Run, channel: Channel, engine: Engine) -> None:
    longest = engine.scheduler.pool.longest_sequence
    for task in run.tasks:
        if task.max_length <= longest:
            engine.scheduler.add(Sequence(task))
            continue
        # The supervisor checked against the first engine's cache; this one may have found less memory.
        message = (
            f"After a restart the cache holds only {longest} tokens, and this request may need {task.max_length}. "
            "Free some memory and call pipe.restart(), or lower max_new_tokens."
        )
        channel.send(Stepped([Output(task.id, finish_reason="error", failure=Failure("out_of_memory", message))]))
