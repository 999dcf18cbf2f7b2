"""Our forward pass against transformers'."""

import json
from collections import OrderedDict
from copy import deepcopy
from types import SimpleNamespace

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from nbinfer import ModelError
from tests.engine.harness import LocalEngine, random_ids, tiny_model, transformers_scores
from tests.support import edit_json

LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 64}
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 64}
DYNAMIC = {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 4.0}
ALTERNATING = ["sliding_attention", "full_attention"]
MODELS = {
    "llama, sharded, with biases": ("llama", {"shard_size": "300KB", "attention_bias": True, "mlp_bias": True}),
    "llama, tied": ("llama", {"tie_word_embeddings": True, "num_key_value_heads": 4}),
    "llama3 rope": ("llama", {"rope_parameters": {"rope_type": "llama3", "rope_theta": 5e5, **LLAMA3}}),
    "linear rope": ("llama", {"rope_parameters": {"rope_type": "linear", "rope_theta": 1e4, "factor": 2.0}}),
    "mistral, sliding": ("mistral", {"sliding_window": 24}),
    "mistral, no window": ("mistral", {"sliding_window": None, "head_dim": 48}),
    "qwen2, one layer sliding": ("qwen2", {"use_sliding_window": True, "sliding_window": 40, "max_window_layers": 1}),
    "qwen2, yarn": ("qwen2", {"rope_parameters": YARN}),
    "dynamic rope": ("llama", {"rope_parameters": DYNAMIC, "max_position_embeddings": 64}),
    "padded vocabulary": ("qwen2", {"vocab_size": 576}),
    "ministral": ("ministral", {"sliding_window": 24, "head_dim": 32, "layer_types": ALTERNATING}),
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
        ({"quantization_config": {"quant_method": "gptq", "bits": 5}}, "bits=5"),
        ({"quantization_config": {"bits": 4, "checkpoint_format": "marlin"}}, "checkpoint_format='marlin'"),
        ({"rope_scaling": {"rope_type": "spiral"}}, "'spiral' rope scaling"),
        ({"rope_scaling": {"rope_type": "longrope", "short_factor": [1], "long_factor": [1]}}, "must have 32 numbers"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"rope_scaling": {"rope_type": "linear"}}, "missing or invalid value: 'factor'"),
        ({"head_dim": 72}, "head size of 72"),
        ({"hidden_act": "gelu"}, "hidden_act='gelu'"),
        ({"hidden_size": "big"}, "hidden_size"),
    ],
)
def test_a_config_that_cannot_be_run_is_named(model_copy, changes, message):
    edit_json(model_copy / "config.json", **changes)
    with pytest.raises(ModelError, match=message):
        LocalEngine(model_copy, backend="native")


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
    monkeypatch.setattr("nbinfer_engine.loading.memory.available_memory", lambda: 100_000)
    with pytest.raises(ModelError, match=r"The weights need .* is free on cpu"):
        LocalEngine(model_copy)


@pytest.mark.parametrize("zipped", [True, False], ids=["zip", "before torch 1.6"])
def test_pickled_weights_in_several_files(model_copy, zipped):
    expected, tensors = LocalEngine(model_copy).score([1, 2, 3]), load_file(model_copy / "model.safetensors")
    (model_copy / "model.safetensors").unlink()
    tensors["model.norm.weight"] = torch.nn.Parameter(tensors["model.norm.weight"])
    for shard in (1, 2):
        part = OrderedDict(list(tensors.items())[shard - 1 :: 2])
        part._metadata = {"": {"version": 1}}  # as a state_dict has
        torch.save(part, model_copy / f"pytorch_model-0000{shard}-of-00002.bin", _use_new_zipfile_serialization=zipped)
    torch.save(SimpleNamespace(), model_copy / "training_args.bin")
    assert LocalEngine(model_copy).score([1, 2, 3]) == expected


@pytest.mark.parametrize(("model_type", "old"), [("qwen2_vl", True), ("qwen2_5_vl", False)])
def test_the_language_model_of_qwen_vl_in_old_and_new_layouts(tmp_path, model_type, old):
    text = {"vocab_size": 512, "hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2}
    text |= {"num_attention_heads": 4, "num_key_value_heads": 2, "bos_token_id": 0, "eos_token_id": 1}
    rope = {"rope_scaling": {"type": "mrope", "mrope_section": [4, 6, 6]}}
    vision = {
        "depth": 1,
        "embed_dim": 32,
        "hidden_size": 128,
        "out_hidden_size": 128,
        "intermediate_size": 32,
        "num_heads": 2,
    }
    config = transformers.AutoConfig.for_model(model_type, text_config=text | deepcopy(rope), vision_config=vision)
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_config(config).eval()
    for name, parameter in model.named_parameters():
        parameter.data = torch.randn_like(parameter) * 0.1 + ("norm" in name)
    config.save_pretrained(tmp_path)
    tensors = model.state_dict()
    if old:
        (tmp_path / "config.json").write_text(
            json.dumps({"model_type": model_type, "vision_config": vision} | text | rope)
        )
        tensors = {
            name.replace("language_model.", "").replace("model.visual", "visual"): t for name, t in tensors.items()
        }
    save_file(tensors, tmp_path / "model.safetensors")
    engine, ids = LocalEngine(tmp_path, dtype="float32"), random_ids(50)
    assert engine.score(ids) == pytest.approx(transformers_scores(model, ids), abs=2e-4)
    assert not engine.notices
