from types import SimpleNamespace

import pytest

from nbinfer.protocol.messages import TaskOutput
from nbinfer_engine import output_buffer as buffer
from nbinfer_engine.scheduling.sequence import Sequence
from tests.engine.harness import generation


@pytest.mark.parametrize(
    ("seconds", "alone_until", "sizes"),
    [(0.001, 0, [5, 2]), (0.03, 0, [2, 2, 2, 1]), (0.05, 0, [1] * 7), (0.001, 2, [1] * 7)],
)
def test_only_quick_steps_of_unsuspected_requests_wait(monkeypatch, seconds, alone_until, sizes):
    clock, sent, task = SimpleNamespace(monotonic=lambda: 0), [], generation([1], 7)
    monkeypatch.setattr(buffer, "time", clock)
    box, task.alone_until = buffer.OutputBuffer(sent.append), alone_until
    for step in range(7):
        clock.monotonic = lambda step=step: (step + 1) * seconds
        box.add([TaskOutput(task.id, step, finish_reason="length" if step == 6 else None)], [Sequence(task)])
    assert [len(message.outputs) for message in sent] == sizes
    assert [output.token for message in sent for output in message.outputs] == list(range(7))
