"""A replayed step gives the bits of an eager one, and still says which kernel is running."""

from __future__ import annotations

import pytest
import torch

from nbinfer.crash.flight_recorder import FlightRecorder
from nbinfer.faults import Fault
from nbinfer_kernels import cpu
from nbinfer_kernels.cpu.library import load
from nbinfer_kernels.cpu.recorded_step import RecordedStep
from nbinfer_kernels.trials import KernelHarness
from tests.engine.harness import LocalEngine, generation, random_ids
from tests.support import DATA, GPTQ


@pytest.fixture
def replays(monkeypatch: pytest.MonkeyPatch) -> list[bool]:
    outcomes, replay = [], RecordedStep.replay
    monkeypatch.setattr(RecordedStep, "replay", lambda tape: outcomes.append(replay(tape)) or outcomes[-1])
    return outcomes


@pytest.mark.parametrize("name", ["internlm2-gptq-actorder", "qwen2-moe-gptq", "qwen2-vptq"])
def test_steps_with_torch_operations_between_the_kernels(name: str, replays: list[bool]) -> None:
    def answers(**fields: bool) -> list[list[object]]:
        tasks = [generation(random_ids(25 + n, seed=n), 4 * n, logprobs=3, ignore_eos=True) for n in range(1, 6)]
        outputs = LocalEngine(DATA / name, quant_policy=4, **fields).run(tasks)
        return [[output.logprobs for output in each] for each in outputs]

    expected = answers(eager_mode=True)
    assert not replays
    assert answers() == expected
    assert len(replays) >= 12 and all(replays)


@pytest.mark.parametrize("bits", [0, 4])
def test_guessed_tokens_share_a_replayed_step(bits: int, replays: list[bool]) -> None:
    prompts = [random_ids(6, seed=n) * (9 + n) for n in range(2)]
    expected = LocalEngine(GPTQ, quant_policy=bits, eager_mode=True).generate(prompts, 60, ignore_eos=True)
    engine = LocalEngine(GPTQ, quant_policy=bits, speculative_tokens=3)
    assert engine.generate(prompts, 60, ignore_eos=True) == expected
    assert replays and all(replays)


def test_a_replay_names_its_kernels_and_armed_faults_still_strike(monkeypatch: pytest.MonkeyPatch, replays) -> None:
    named, silu_mul = [], load().nb_silu_mul
    engine = LocalEngine(GPTQ)
    words: FlightRecorder = engine.engine.monitor._words
    monkeypatch.setattr(load(), "nb_silu_mul", lambda *given: named.append(words.kernel(True)) or silu_mul(*given))
    engine.generate([[5]], 3, ignore_eos=True)
    assert len(replays) == 2 and len(named) == 6 and words.kernel(True) is None
    assert all(call == named[0] and call.name == "silu_mul" for call in named)

    engine.engine.monitor._injector.arm([Fault("nan", at="silu_mul", after=3)])
    assert engine.run([generation([5], 3, ignore_eos=True)])[0][-1].finish_reason == "error"


def test_outputs_share_memory_only_once_they_are_dead() -> None:
    t = KernelHarness(cpu.kernel_set(exact=False, threads=1))
    linear, x, addresses = t.kernels.linear(t.float_weight(64, 64, torch.float16)), t.activations(2, 64), set()

    def step() -> torch.Tensor:
        y, kept = x, linear(x)[1:]
        for _ in range(10):
            addresses.add((y := linear(y)).data_ptr())
        return y + kept

    tape = RecordedStep(step)
    assert len(addresses) == 2
    x.normal_()
    assert tape.replay() and torch.equal(tape.result, step())


def test_a_step_that_reads_a_tensor_on_the_host_is_not_replayed() -> None:
    x = torch.ones(2)
    assert RecordedStep(lambda: x * len(x)).replayable
    assert not RecordedStep(lambda: x * x.tolist()[0]).replayable
    assert not RecordedStep(lambda: x if x[0] > 0 else -x).replayable


def test_nor_is_one_that_would_keep_much_memory() -> None:
    x = torch.ones(1 << 20)
    assert not RecordedStep(lambda: sum((x + n)[:1] for n in range(20))).replayable
