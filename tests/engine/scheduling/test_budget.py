"""How the cache's memory is divided among full pages, sliding windows and recurrent states."""

import random

import numpy
import pytest

import nbinfer
from nbinfer import EngineConfig, ModelError
from nbinfer.model.budget import Budget
from nbinfer.model.cache import CacheSpec
from nbinfer.model.spec import ModelSpec, read_spec
from nbinfer_kernels.paging import CacheLayout
from tests.engine.harness import LocalEngine, random_ids, tiny_model
from tests.support import GPTQ


@pytest.mark.parametrize("seed", range(5))
def test_the_cache_stays_within_its_share_and_what_is_wanted_holds_a_sequence(seed, monkeypatch):
    dice, plain = random.Random(seed), read_spec(GPTQ)
    monkeypatch.setattr(ModelSpec, "cache", lambda spec, scope: cache)
    for _ in range(200):
        bits, windows = dice.choice([0, 4, 8]), dice.choices([0, 0, 128, 1024], k=dice.randint(1, 4))
        layouts = [
            CacheLayout(8, dice.choice([1, 8]), dice.choice([64, 512]), numpy.dtype("f2"), bits) for _ in windows
        ]
        cache = CacheSpec(layouts, windows, [dice.choice([100, 5_000_000])] * dice.choice([0, 3]))
        config = EngineConfig(session_len=dice.choice([100, 4096, 100_000]), max_batch_size=dice.choice([1, 64]))
        budget = Budget(plain, plain.scope(), "cpu", 4, config)
        wanted = budget.wanted_bytes(0) + 2
        assert budget.longest_sequence(budget.cache_size(wanted)) >= config.session_len
        room = int((wanted - budget.working_bytes()) * dice.choice([0.1, 0.6, 1, 30]))
        try:
            size = budget.cache_size(budget.working_bytes() + room)
        except ModelError:
            assert room < wanted - budget.working_bytes()
            continue
        blocks = [size.blocks[window if window < config.session_len else 0] for window in windows]
        taken = sum(count * each.kv_heads * each.block_bytes for count, each in zip(blocks, layouts, strict=True))
        assert taken + size.slots * 4 * sum(cache.state_sizes) <= room * config.cache_max_entry_count
        assert size.slots >= 2 or not cache.state_sizes


@pytest.mark.parametrize(("full_layers", "sliding_layers"), [(1, 3), (0, 2)])
def test_a_sliding_layer_holds_only_its_window(full_layers, sliding_layers, tmp_path, monkeypatch):
    """The cache is too small for every layer to hold the whole prompt."""
    for module in ("nbinfer_engine.loading.memory", "nbinfer.model.hardware"):
        monkeypatch.setattr(f"{module}.available_memory", lambda: 1 << 40)
    options = {"head_dim": 32, "use_sliding_window": True, "sliding_window": 40, "max_position_embeddings": 1024}
    tiny_model(
        tmp_path, "qwen3", num_hidden_layers=full_layers + sliding_layers, max_window_layers=full_layers, **options
    )
    layer_bytes, settings = 2 * 2 * 32 * 4, {"device": "cpu", "dtype": "float32", "session_len": 1024}
    settings["cache_max_entry_count"] = layer_bytes * (2200 if full_layers else 300) / 2**40
    local, foretold = LocalEngine(tmp_path, **settings), nbinfer.check(tmp_path, **settings)
    ready = local.engine.ready
    assert (ready.config["session_len"], foretold.session_len, local.notices) == (1024, 1024, [])
    assert ready.kv_bytes_per_token == foretold.kv_bytes_per_token == layer_bytes * (full_layers or sliding_layers)
    assert ready.cache_tokens == foretold.ranks[0].cache_tokens
    assert 0.8 < ready.cache_bytes / (settings["cache_max_entry_count"] * 2**40) <= 1
    assert local.score(ids := random_ids(1000)) == LocalEngine(tmp_path, dtype="float32", session_len=1024).score(ids)
