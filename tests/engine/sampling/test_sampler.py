import random

import pytest
import torch

from nbinfer_engine.sampling.gumbel import SamplerParams, draw, draw_among, largest, log_softmax, noise_key
from tests.engine.harness import LocalEngine, tiny_model

PROBABILITIES = torch.tensor([0.05, 0.4, 0.1, 0.25, 0.0, 0.2])
DRAWS = 20_000


def frequencies(params, keys):
    return torch.bincount(draw(PROBABILITIES.log().expand(DRAWS, -1), params, keys), minlength=6) / DRAWS


@pytest.mark.parametrize(
    ("params", "weights"),
    [
        (SamplerParams(), [0, 1, 0, 0, 0, 0]),
        (SamplerParams(1.0), [5, 40, 10, 25, 0, 20]),
        (SamplerParams(0.5), [25, 1600, 100, 625, 0, 400]),
        (SamplerParams(1e-30), [0, 1, 0, 0, 0, 0]),
        (SamplerParams(1.0, top_k=2), [0, 40, 0, 25, 0, 0]),
        (SamplerParams(1.0, top_k=100), [5, 40, 10, 25, 0, 20]),
        (SamplerParams(1.0, top_p=0.7), [0, 40, 0, 25, 0, 20]),
        (SamplerParams(1.0, top_p=0.0), [0, 1, 0, 0, 0, 0]),
        (SamplerParams(1.0, top_k=3, top_p=0.7), [0, 40, 0, 25, 0, 0]),  # top_p sees what top_k leaves: 65 of 85
        (SamplerParams(1.0, min_p=0.2), [0, 40, 10, 25, 0, 20]),
    ],
    ids=str,
)
def test_draws_follow_the_filtered_distribution(params, weights):
    expected = torch.tensor(weights) / sum(weights)
    found = frequencies(params, [noise_key(1, 0, position) for position in range(DRAWS)])
    assert torch.allclose(found, expected, atol=0.012)
    assert not found[expected == 0].any()


@pytest.mark.parametrize("key", [lambda n: noise_key(n, 0, 0), lambda n: noise_key(2**64 - 1, n, 5)])
def test_neighbouring_seeds_and_samples_draw_independently(key):
    assert torch.allclose(frequencies(SamplerParams(1.0), [key(n) for n in range(DRAWS)]), PROBABILITIES, atol=0.012)


def test_drawing_among_the_best_gives_the_token_that_drawing_from_all_does():
    torch.manual_seed(0)
    dice = random.Random(0)
    for position in range(500):
        logits = (torch.randn(300) * 2).masked_fill(torch.arange(300) >= dice.choice([1, 7, 300]), -torch.inf)
        cuts = dice.randint(2, 256), dice.choice([0, 0.5, 0.9, 1]), dice.choice([0, 0.1, 1])
        params, key = SamplerParams(dice.choice([0, 1e-30, 0.8, 2]), *cuts), noise_key(3, 0, position)
        best = [part.tolist() for part in logits.topk(params.top_k)]
        assert draw_among(*best, params, key) == draw(logits[None], params, [key]).item()


def test_top_k_may_exceed_a_small_vocabulary(tmp_path):
    tiny_model(tmp_path, "llama", vocab_size=65)
    engine = LocalEngine(tmp_path)
    assert engine.generate([[1, 2]], 9, do_sample=True, top_k=100) == engine.generate(
        [[1, 2]], 9, do_sample=True, top_k=0
    )


def test_the_largest_logits_come_in_order_and_the_lowest_token_wins_a_tie():
    torch.manual_seed(0)
    logits = torch.randint(-5, 5, (20, 301)) + torch.tensor(0.5)
    logits[:, ::7] = -torch.inf
    for rows in (logits, log_softmax(logits)):
        values, tokens = rows.sort(dim=1, descending=True, stable=True)
        assert all(map(torch.equal, largest(rows, 280), (values[:, :280], tokens[:, :280])))
    torch.testing.assert_close(log_softmax(logits), logits.log_softmax(dim=1))
