"""Guessing ahead changes the number of steps, and nothing else."""

import random

import pytest
import torch

from nbinfer_engine.backends.native.graphs import DecodeGraphs
from nbinfer_engine.scheduling.blocks import BlockPool
from nbinfer_engine.scheduling.ngram_proposer import NgramProposer
from nbinfer_engine.scheduling.scheduler import Scheduler
from nbinfer_kernels.paging import CacheLayout
from tests.engine.harness import LocalEngine, generation, random_ids
from tests.support import GPTQ

PROMPTS = [random_ids(40)[:length] for length in (3, 31, 40)]
SETTINGS = [
    {},
    {"do_sample": True, "temperature": 1.2, "top_p": 0.95},
    {"do_sample": True, "repetition_penalty": 1.2, "logprobs": 2},
    {"min_new_tokens": 20},
]


def answers(engine):
    tasks = [generation(prompt, 70, **fields) for prompt in PROMPTS for fields in SETTINGS]
    for task in tasks[3::4]:
        task.stop_ids = list(range(0, 512, 40))
    return [[(out.token, out.logprobs, out.finish_reason) for out in outputs] for outputs in engine.run(tasks)]


@pytest.mark.parametrize("bits", [0, 4])
@pytest.mark.slow
def test_right_and_wrong_guesses_give_the_same_tokens(bits, monkeypatch):
    engine = LocalEngine(GPTQ, quant_policy=bits, enable_prefix_caching=True)
    layout, dice, results = CacheLayout(4, 2, 64, torch.float16, bits), random.Random(bits), []
    expected = answers(engine)
    wholes = [PROMPTS[row // len(SETTINGS)] + [token for token, *_ in answer] for row, answer in enumerate(expected)]

    def propose(self, tokens, most):
        whole = dice.choice([whole for whole in wholes if whole[: len(tokens)] == tokens])
        ahead = (whole[len(tokens) :] + [7] * most)[:most]
        return [token if dice.random() < 0.85 else 7 for token in ahead]

    monkeypatch.setattr(NgramProposer, "propose", propose)
    monkeypatch.setattr(NgramProposer, "learn", lambda self, guessed, right: results.append((guessed, right)))
    for blocks, sequences, graphs in [(200, 3, False), (11, 8, False), (200, 2, True)]:
        pool, executor = BlockPool(blocks, layout, blocks), engine.engine.runner.executor
        engine.engine.scheduler = Scheduler(pool, sequences, 512, speculative_tokens=8)
        if graphs:
            with torch.inference_mode():
                executor.graphs = DecodeGraphs(
                    executor.recordable_step,
                    executor.cache,
                    20,
                    256,
                    torch.device("cpu"),
                    lambda f: f,
                    engine.engine.injector,
                )
        assert answers(engine) == expected
        assert pool.available == blocks
    assert {(8, 8), (8, 3), (8, 0)} <= set(results)


def test_a_guess_continues_the_latest_match_and_grows_while_it_holds():
    proposer, text = NgramProposer(), [1, 2, 3, 9, *range(1, 20)]
    assert proposer.propose(text, 8) == []
    assert proposer.propose([*text, 1, 2, 3], 8) == [4, 5, 6, 7]
    proposer.learn(4, 4)
    assert proposer.propose([*text, *range(1, 9)], 8) == list(range(9, 17))
    proposer.learn(8, 0)
    assert proposer.propose([*text, *range(1, 10)], 8) == [10, 11, 12, 13]
    assert NgramProposer().propose([5, 6, 5, 6, 5], 8) == [6, 5, 6, 5]
