"""A request's tokens depend on its prompt, settings and seed alone."""

import pytest
import torch

from nbinfer_engine.backends.native.graphs import DecodeGraphs
from nbinfer_engine.scheduling.blocks import BlockPool
from nbinfer_engine.scheduling.scheduler import Scheduler
from nbinfer_kernels.paging import CacheLayout
from tests.engine.harness import LocalEngine, generation, random_ids
from tests.support import GPTQ

SAMPLING = {"do_sample": True, "temperature": 1.2, "top_p": 0.95, "repetition_penalty": 1.1, "logprobs": 2}
PROMPTS = [random_ids(100)[:length] for length in (1, 31, 64, 100)] + [random_ids(70, seed=1)]
DEVICES = [
    {"device": "cpu"},
    {"device": "cpu", "kernels": "torch"},
    *(pytest.param({"device": "cuda", "kernels": kernels}, marks=pytest.mark.gpu) for kernels in ("auto", "torch")),
]


def answers(engine, prompts, resumed_from=None):
    """Tokens with their log-probabilities, which show a difference long before a token flips."""
    outputs = resumed_from or [()] * len(prompts)
    tasks = [generation(prompt, 45, output, **SAMPLING) for prompt, output in zip(prompts, outputs, strict=True)]
    return [[(output.token, output.logprobs) for output in outputs] for outputs in engine.run(tasks)]


def layout_of(bits):
    return CacheLayout(4, 2, 64, torch.float16, bits)


@pytest.mark.parametrize("device", DEVICES, ids=lambda fields: "-".join(fields.values()))
@pytest.mark.parametrize("bits", [0, 8, 4])
@pytest.mark.slow
def test_not_on_batch_chunking_prefix_hits_preemption_or_resuming(bits, device):
    engine = LocalEngine(GPTQ, quant_policy=bits, enable_prefix_caching=True, **device)
    expected = [answers(engine, [prompt])[0] for prompt in PROMPTS]
    for blocks, reusable, sequences, prefill_tokens in [
        (200, 0, 8, 512),
        (200, 200, 3, 13),
        (12, 0, 8, 40),
        (14, 14, 8, 512),
    ]:
        engine.engine.scheduler = Scheduler(BlockPool(blocks, layout_of(bits), reusable), sequences, prefill_tokens)
        assert answers(engine, PROMPTS) == expected
    cuts = [1, 33, 20, 44, 26]
    so_far = [[token for token, _ in answer[:cut]] for answer, cut in zip(expected, cuts, strict=True)]
    assert answers(engine, PROMPTS, so_far) == [answer[cut:] for answer, cut in zip(expected, cuts, strict=True)]


@pytest.mark.parametrize("bits", [0, 4])
def test_not_on_the_padding_and_fixed_buffers_of_graphs(bits):
    """A CPU has no graphs, so here a replay runs the step again on the buffers that a graph would read."""
    engine = LocalEngine(GPTQ, quant_policy=bits)
    expected, executor, replays = answers(engine, PROMPTS), engine.engine.runner.executor, []

    def record(step):
        step()
        return lambda: replays.append(1) or step()

    with torch.inference_mode():
        executor.graphs = DecodeGraphs(
            executor.recordable_step, executor.cache, 12, 256, torch.device("cpu"), record, engine.engine.injector
        )
    assert answers(engine, PROMPTS) == expected
    assert len(replays) == 44


@pytest.mark.gpu
@pytest.mark.parametrize("bits", [0, 8, 4])
def test_not_on_cuda_graphs(bits):
    graphed, eager = (LocalEngine(GPTQ, quant_policy=bits, device="cuda", eager_mode=mode) for mode in (False, True))
    assert graphed.engine.runner.executor.graphs and not eager.engine.runner.executor.graphs
    assert answers(graphed, PROMPTS) == answers(eager, PROMPTS)
