"""The supervisor's policies over scripted engines, so that hundreds of crashes among replicas take seconds."""

import random
from collections import defaultdict
from dataclasses import asdict
from itertools import count
from types import SimpleNamespace

import msgspec
import pytest
import torch

from nbinfer import EngineConfig
from nbinfer.crash.environment import new_report
from nbinfer.crash.flight_recorder import EngineActivity
from nbinfer.crash_report import KernelCall
from nbinfer.protocol.messages import (
    Cancel,
    Crashed,
    Failed,
    Load,
    MemoryFreed,
    NeedsMemory,
    Notice,
    Open,
    Progress,
    Ready,
    Request,
    SamplingParams,
    StepOutputs,
    Submit,
    Task,
    TaskOutput,
)
from nbinfer.supervisor.preprocessor import Preprocessor
from nbinfer.supervisor.process.memory_requests import MemoryRequests
from nbinfer.supervisor.recovery.blame import Evidence
from nbinfer.supervisor.replica_pool import ReplicaPool
from nbinfer_engine.scheduling.blocks import BlockPool
from nbinfer_engine.scheduling.scheduler import Scheduler
from nbinfer_engine.scheduling.sequence import Sequence
from nbinfer_kernels.paging import CacheLayout
from tests.support import GPTQ

BATCH, TOKENS, POISON = 8, 6, 499
_ids = count()


def next_token(tokens):
    return 40 + sum(tokens) * len(tokens) % 50


def expected(prompt):
    tokens = list(prompt)
    for _ in range(TOKENS):
        tokens.append(next_token(tokens))
    return tokens[len(prompt) :]


class ScriptedProcess:
    """It loads in a few turns, and then takes one step in each. `fate(process, sequences)` may name its death."""

    def __init__(self, fate):
        self.channel, self.ready, self.load, self.death = self, None, None, None
        self.address = "nowhere"
        self._fate, self._turns, self._step = fate, 0, []
        self._scheduler = Scheduler(BlockPool(999, CacheLayout(1, 1, 16, torch.float16), 0), BATCH, 9999)

    def send(self, message):
        if isinstance(message, Load):
            self.load = message
        elif isinstance(message, Cancel):
            self._scheduler.remove(set(message.ids))

    def run(self, tasks, active):
        for task in tasks:
            self._scheduler.add(Sequence(msgspec.convert(msgspec.to_builtins(task), Task)))

    def receive(self):
        self._turns += bool(self.load)
        if self._turns == 3:
            config = {"max_batch_size": BATCH, "session_len": 4096 - self.load.replica}
            yield Ready(config, "here", "", 0, 0)
        elif not self.death and (chunks := self._scheduler.schedule()):
            self._step = [chunk.sequence for chunk in chunks]
            self.death = self._fate(self, self._step)
            if not self.death:
                outputs = []
                for sequence in self._step:
                    token = next_token(sequence.tokens)
                    outputs.append(TaskOutput(sequence.task.id, token, finish_reason=sequence.append(token)))
                self._scheduler.complete(chunks, {output.id for output in outputs if output.finish_reason})
                yield StepOutputs(outputs)

    def examine(self, activity):
        kind, culprit, kernel = self.death
        report = new_report(
            kind, phase="decode", injected=True, kernel=kernel and KernelCall(kernel, "", True, True, "torch")
        )
        return Evidence(report, [sequence.task.id for sequence in self._step], culprit, "here", None)

    def has_exited(self):
        return bool(self.death)

    def activity(self):
        return EngineActivity("idle")

    def failed_first(self):
        return ()

    def nothing(self, *arguments):
        pass

    is_stalled = note_oom_kills = read_output = kill = close = nothing


@pytest.fixture
def simulate(home, tmp_path, monkeypatch):
    def make(fate=lambda process, step: None, **fields):
        monkeypatch.setattr(
            "nbinfer.supervisor.process.launcher.EngineProcess", lambda *arguments: ScriptedProcess(fate)
        )
        return Simulation(Open(str(GPTQ), asdict(EngineConfig(device="cpu", **fields))), tmp_path)

    return make


class Simulation:
    def __init__(self, opening, folder):
        self.heard, self.tokens, self.endings = defaultdict(list), defaultdict(list), {}
        self.pool = ReplicaPool(None, folder, opening, self._hear, lambda: None)
        self.journal = self.pool.dispatcher.journal
        self.pool.start()
        self.pool.load_model(Preprocessor(opening, pytest.fail))
        self.settle()

    def _hear(self, message):
        self.heard[type(message)].append(message)
        for delta in message.deltas if isinstance(message, Progress) else ():
            assert delta.id not in self.endings
            self.tokens[delta.id] += delta.tokens
            if delta.finish_reason:
                self.endings[delta.id] = delta.finish_reason

    def turn(self):
        self.pool.poll()
        if self.pool.is_settled:
            self.pool.dispatcher.dispatch(self.pool.preprocessor.prepare)

    def cancel(self, ids):
        self.pool.dispatcher.cancel(ids)
        self.pool.drop_trials_of(ids)

    def submit(self, prompts):
        requests = [Request(next(_ids), tokens=prompt, settings=0) for prompt in prompts]
        self.journal.add(Submit(requests, [SamplingParams({"max_new_tokens": TOKENS, "ignore_eos": True})]))
        return [request.id for request in requests]

    def settle(self, each_turn=lambda: None):
        for _ in range(20_000):
            if not self.journal and self.pool.state in ("ready", "failed"):
                return
            self.turn()
            each_turn()
        pytest.fail("the work never ended")

    def answers(self, prompts):
        """None for a row that failed."""
        ids = self.submit(prompts)
        self.settle()
        return [self.tokens[number] if self.endings.get(number) == "length" else None for number in ids]

    def holder(self, number):
        return next(replica.number for replica in self.pool.replicas if number in replica.entries)


def poisoned(in_own_function):
    def fate(process, step):
        bad = next((sequence for sequence in step if sequence.tokens[0] == POISON and sequence.generated == 2), None)
        return bad and ("segfault", bad.task.id if in_own_function else None, None)

    return fate


@pytest.mark.parametrize(("dp", "seed"), [(1, 0), (2, 1), (2, 2), (3, 3)])
def test_under_random_deaths_cancels_and_restarts_every_row_ends_once_and_right(simulate, dp, seed):
    dice = random.Random(seed)

    def fate(process, step):
        return (dice.choice(["killed", "segfault"]), None, None) if dice.random() < 0.04 else None

    run = simulate(fate, dp=dp, enable_prefix_caching=True)
    stems = [[dice.randrange(400) for _ in range(100)] for _ in range(3)]
    prompts = [[*dice.choice(stems)[: dice.randrange(100)], row] for row in range(300)]
    ids, cancelled = run.submit(prompts[:200]) + run.submit(prompts[200:]), set()

    def disturb():
        held = [number for replica in run.pool.replicas for number in replica.entries]
        assert len(held) == len(set(held)) and set(held) <= run.journal.active.keys()
        if dice.random() < 0.05:
            cancelled.update(chosen := dice.sample(ids, 3))
            run.cancel(chosen)
        elif dice.random() < 0.005:
            run.pool.start_over()

    run.settle(disturb)
    assert run.heard[Crashed] and not run.heard[Failed]
    for number, prompt in zip(ids, prompts, strict=True):
        got = run.tokens[number]
        assert got == expected(prompt)[: len(got) if number in cancelled else None]
    assert all(replica.tokens_generated for replica in run.pool.replicas)
    assert run.pool.preprocessor.session_len == 4096 - (dp - 1)


def test_a_bad_request_crashes_only_its_own_replica(simulate):
    run = simulate(poisoned(in_own_function=False), dp=3)
    prompts = [[POISON if row == 7 else row] for row in range(100)]
    assert run.answers(prompts) == [None if prompt == [POISON] else expected(prompt) for prompt in prompts]
    assert [message.report.replica for message in run.heard[Crashed]] == [1] * 5
    assert [replica.state for replica in run.pool.replicas] == ["ready"] * 3


@pytest.mark.parametrize("dp", [1, 2])
def test_a_long_run_of_bad_rows_takes_neither_the_good_ones_nor_a_replica(simulate, dp):
    run = simulate(poisoned(in_own_function=True), dp=dp)
    good = [[1], [2], [3], [4]]
    assert run.answers([[POISON, row] for row in range(10)] + good) == [None] * 10 + list(map(expected, good))
    assert {replica.state for replica in run.pool.replicas} == {"ready"}


def test_a_broken_replica_leaves_service_until_a_restart(simulate):
    run = simulate(lambda process, step: process.load.replica == 0 and ("cuda_device_lost", None, None), dp=2)
    prompts = [[row] for row in range(100)]
    assert run.answers(prompts) == list(map(expected, prompts))
    assert (run.pool.state, [replica.state for replica in run.pool.replicas]) == ("ready", ["failed", "ready"])
    assert "Replica 0 is out of service" in run.heard[Notice][-1].text
    assert "other replicas" in run.heard[Crashed][-1].report.action
    run.pool.start_over()
    run.settle()
    assert [replica.state for replica in run.pool.replicas] == ["ready", "ready"]


@pytest.mark.parametrize("dp", [1, 2])
def test_the_pipeline_fails_with_its_last_replica(simulate, dp):
    run = simulate(lambda process, step: ("cuda_device_lost", None, None), dp=dp)
    assert run.answers([[row] for row in range(100)]) == [None] * 100
    assert (run.pool.state, len(run.heard[Failed]), run.pool.processes) == ("failed", 1, [])
    assert len(run.heard[Crashed]) == 10 * dp
    assert "10 crashes without progress" in run.heard[Failed][0].failure.message


def test_one_replicas_trial_quarantines_the_kernel_in_all(simulate):
    def fate(process, step):
        meets_it = any(sequence.tokens[0] == POISON for sequence in step)
        return meets_it and not process.load.quarantines and ("segfault", None, "rope")

    run = simulate(fate, dp=2)
    prompts = [[POISON if row == 3 else row] for row in range(100)]
    assert run.answers(prompts) == list(map(expected, prompts))
    assert [[record.kernel for record in rank.load.quarantines] for rank in run.pool.ranks] == [["rope"]] * 2


def test_a_trial_whose_request_is_cancelled_gives_the_kernel_back(simulate):
    run = simulate(lambda process, step: not process.load.quarantines and ("segfault", None, "rope"))
    ids, (replica,) = run.submit([[1]]), run.pool.replicas
    while not replica.recovery.trial:
        run.turn()
    assert [record.kernel for record in replica.ranks[0].load.quarantines] == ["rope"]
    run.cancel(ids)
    run.settle()
    assert replica.ranks[0].load.quarantines == [] and not run.heard[Notice]


def test_lack_of_memory_presses_only_on_its_replica(simulate):
    def fate(process, step):
        return (process.load.replica, process.load.memory_pressure) == (1, 0) and ("device_out_of_memory", None, None)

    run = simulate(fate, dp=2)
    assert run.answers([[1], [2]]) == [expected([1]), expected([2])]
    assert [rank.load.memory_pressure for rank in run.pool.ranks] == [0, 1]


@pytest.mark.parametrize("shares", [True, False])
def test_routing_by_load_and_by_prefix(simulate, shares):
    run = simulate(dp=2, enable_prefix_caching=shares)
    first, second = [1] * 300, [2] * 300
    run.answers([first, second])
    ids = run.submit([[*second, 5], [*second, 6], [*first, 7], [*first, 8]])
    run.turn()
    assert list(map(run.holder, ids)) == ([1, 1, 0, 0] if shares else [0, 1, 0, 1])
    run.submit([[*first, row] for row in range(200)])
    run.turn()
    assert all(len(replica.entries) >= BATCH for replica in run.pool.replicas)


def test_ranks_that_need_room_ask_the_client_one_at_a_time():
    asked, answers = [], defaultdict(list)
    requests = MemoryRequests(asked.append)

    def ask(name, device):
        channel = SimpleNamespace(send=answers[name].append, socket=SimpleNamespace(closed=False))
        requests.ask(SimpleNamespace(channel=channel), NeedsMemory(device))

    for name, device in (("a", "cuda:0"), ("b", "cuda:1"), ("c", "cuda:2")):
        ask(name, device)
    requests.answer(MemoryFreed(False))
    requests.answer(MemoryFreed(True))
    assert asked == [NeedsMemory("cuda:0"), NeedsMemory("cuda:1")]
    assert answers == {"a": [MemoryFreed(False)], "b": [MemoryFreed(True)], "c": [MemoryFreed(True)]}
