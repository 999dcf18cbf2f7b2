"""Our forward pass against transformers'."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from nbinfer import ModelError
from tests.engine.harness import LocalEngine, random_ids, tiny_model, transformers_scores
from tests.support import edit_json

LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 64}
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 64}
MODELS = {
    "llama, sharded, with biases": ("llama", {"shard_size": "300KB", "attention_bias": True, "mlp_bias": True}),
    "llama, tied": ("llama", {"tie_word_embeddings": True, "num_key_value_heads": 4}),
    "llama3 rope": ("llama", {"rope_parameters": {"rope_type": "llama3", "rope_theta": 5e5, **LLAMA3}}),
    "linear rope": ("llama", {"rope_parameters": {"rope_type": "linear", "rope_theta": 1e4, "factor": 2.0}}),
    "mistral, sliding": ("mistral", {"sliding_window": 24}),
    "mistral, no window": ("mistral", {"sliding_window": None, "head_dim": 48}),
    "qwen2, one layer sliding": ("qwen2", {"use_sliding_window": True, "sliding_window": 40, "max_window_layers": 1}),
    "qwen2, yarn": ("qwen2", {"rope_parameters": YARN}),
    "qwen3": ("qwen3", {"head_dim": 64}),
}


@pytest.mark.parametrize("kernels", ["cpu", "reference"])
@pytest.mark.parametrize("name", MODELS)
def test_matches_transformers(tmp_path, name, kernels):
    model_type, options = MODELS[name]
    model = tiny_model(tmp_path, model_type, **options)
    engine = LocalEngine(tmp_path, dtype="float32", kernels=kernels, max_prefill_token_num=50)
    ids = random_ids(120)
    assert engine.score(ids) == pytest.approx(transformers_scores(model, ids), abs=2e-4)
    expected = model.generate(torch.tensor([ids]), max_new_tokens=12, do_sample=False, eos_token_id=None)
    assert engine.generate([ids], 12) == [expected[0, len(ids) :].tolist()]
    assert not engine.notices


@pytest.mark.parametrize("head_size", [32, 64, 80, 96, 128, 256])
def test_every_head_size_runs_with_every_cache_width(tmp_path, head_size):
    model = tiny_model(tmp_path, "llama", head_dim=head_size)
    ids = random_ids(150)
    expected = torch.tensor(transformers_scores(model, ids))
    errors = {
        bits: float((torch.tensor(LocalEngine(tmp_path, quant_policy=bits).score(ids)) - expected).abs().mean())
        for bits in (0, 8, 4)
    }
    assert errors[0] < errors[8] < errors[4]
    assert errors[0] < 0.002 and errors[8] < 0.01 and errors[4] < 0.17  # 4-bit steps are 17 times as wide


def test_old_spellings_of_rope_scaling_mean_the_same(tmp_path):
    model = tiny_model(tmp_path, "qwen2", rope_parameters=YARN)
    old = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
    edit_json(tmp_path / "config.json", rope_parameters=None, rope_theta=10000)
    engine = LocalEngine(tmp_path, dtype="float32", hf_overrides={"rope_scaling": old})
    assert engine.score(random_ids(100)) == pytest.approx(transformers_scores(model, random_ids(100)), abs=2e-4)


def test_a_saved_head_that_differs_from_a_tied_embedding_is_used(tmp_path):
    model = tiny_model(tmp_path, "llama", tie_word_embeddings=False)
    edit_json(tmp_path / "config.json", tie_word_embeddings=True)
    scores = LocalEngine(tmp_path, dtype="float32").score(random_ids(20))
    assert scores == pytest.approx(transformers_scores(model, random_ids(20)), abs=2e-4)


def test_no_tensor_is_left_random_or_dropped_unseen(model_copy):
    path = model_copy / "model.safetensors"
    tensors = load_file(path)
    save_file(tensors | {"model.extra.weight": torch.ones(2)}, path)
    assert "model.extra.weight" in LocalEngine(model_copy).notices[0]
    for name in ("model.layers.1.self_attn.k_proj.bias", "model.layers.0.mlp.up_proj.scales", "model.norm.weight"):
        save_file({key: value for key, value in tensors.items() if key != name}, path)
        with pytest.raises(ModelError, match=f"no tensor {name}"):
            LocalEngine(model_copy)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"intermediate_size": 384}, r"gate_proj.qweight .* \[32, 512\], but config.json implies I32 \[32, 384\]"),
        ({"quantization_config": {"quant_method": "hqq"}}, "quant_method='hqq'"),
        ({"quantization_config": {"quant_method": "gptq", "bits": 3}}, "bits=3"),
        ({"quantization_config": {"bits": 4, "checkpoint_format": "marlin"}}, "checkpoint_format='marlin'"),
        ({"rope_scaling": {"rope_type": "longrope"}}, "'longrope' rope scaling"),
        ({"rope_scaling": {"rope_type": "linear"}}, "missing or invalid value: 'factor'"),
        ({"head_dim": 72}, "head size is 72"),
        ({"hidden_act": "gelu"}, "hidden_act='gelu'"),
        ({"hidden_size": "big"}, "hidden_size"),
    ],
)
def test_a_config_that_cannot_be_run_is_named(model_copy, changes, message):
    edit_json(model_copy / "config.json", **changes)
    with pytest.raises(ModelError, match=message):
        LocalEngine(model_copy)


def test_a_config_with_a_bom_and_crlf_loads(model_copy):
    path, expected = model_copy / "config.json", LocalEngine(model_copy).score([1, 2, 3])
    path.write_text(json.dumps(json.loads(path.read_text()), indent=2), encoding="utf-8-sig", newline="\r\n")
    assert LocalEngine(model_copy).score([1, 2, 3]) == expected


def test_a_tied_model_saved_with_only_its_head_loads(model_copy):
    expected, tensors = LocalEngine(model_copy).score([1, 2, 3]), load_file(model_copy / "model.safetensors")
    tensors["lm_head.weight"] = tensors.pop("model.embed_tokens.weight")
    save_file(tensors, model_copy / "model.safetensors")
    assert LocalEngine(model_copy).score([1, 2, 3]) == expected


def test_weights_that_do_not_fit_are_refused_before_loading(model_copy, monkeypatch):
    monkeypatch.setattr("nbinfer_engine.memory.available_memory", lambda: 100_000)
    with pytest.raises(ModelError, match=r"The weights need .* is free on cpu"):
        LocalEngine(model_copy)
