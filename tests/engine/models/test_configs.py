"""All that changes transformers' result changes ours: a config's keys, overrides, a model's own code and its head."""

import json
import shutil
import sys

import pytest
import transformers
from safetensors.torch import load_file, save_file

import nbinfer
from nbinfer import EngineConfig, ModelError
from nbinfer.model.revisions import is_revised
from nbinfer.model.support import examine
from tests.engine.harness import LocalEngine, random_ids, tiny_model, transformers_scores
from tests.support import DATA, edit_json, expected_cases

IDS = random_ids(80)
YARN = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
LINEAR = {"rope_type": "linear", "factor": 2.0}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
ALTERNATING = ["sliding_attention", "full_attention"]


def assert_scores(engine, folder, **options):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, **options)
    assert engine.score(IDS) == pytest.approx(transformers_scores(model, IDS), abs=1e-3)


@pytest.mark.parametrize(
    ("model_type", "saved", "edits"),
    [
        ("mistral", {"sliding_window": 9}, {"layer_types": ALTERNATING}),
        ("mixtral", {"sliding_window": 9, "num_local_experts": 4}, {"layer_types": ALTERNATING}),
        (
            "qwen3_moe",
            {"use_sliding_window": True, "sliding_window": 9, **EXPERTS},
            {"layer_types": ALTERNATING},
        ),
        ("llama", {"rope_scaling": dict(YARN)}, {"original_max_position_embeddings": 16}),
        ("llama", {"attention_bias": True}, {"attention_bias": False}),
    ],
)
def test_a_key_means_what_it_means_to_transformers(tmp_path, model_type, saved, edits):
    tiny_model(tmp_path, model_type, **saved)
    assert not is_revised(tmp_path, EngineConfig())
    edit_json(tmp_path / "config.json", **edits)
    assert is_revised(tmp_path, EngineConfig()) == (model_type != "mixtral")
    engine = LocalEngine(tmp_path, dtype="float32")
    assert engine.engine.ready.config["backend"] == "native"
    assert_scores(engine, tmp_path)


def test_the_config_may_name_its_weights(tmp_path):
    tiny_model(tmp_path, "llama")
    tensors = load_file(tmp_path / "model.safetensors")
    save_file({name: tensor * 1.1 for name, tensor in tensors.items()}, tmp_path / "tuned.safetensors")
    edit_json(tmp_path / "config.json", transformers_weights="tuned.safetensors")
    assert_scores(LocalEngine(tmp_path, dtype="float32"), tmp_path)


@pytest.mark.parametrize("backend", ["native", "transformers"])
@pytest.mark.parametrize("old", [False, True], ids=["rope_parameters", "rope_scaling"])
@pytest.mark.parametrize(
    ("overrides", "meant"),
    [
        ({"rope_theta": 1e6}, LINEAR | {"rope_theta": 1e6}),
        ({"rope_parameters": {"rope_theta": 1e6}}, LINEAR | {"rope_theta": 1e6}),
        ({"rope_scaling": None}, {"rope_type": "default", "rope_theta": 500.0}),
        ({"rope_scaling": YARN}, YARN | {"rope_theta": 500.0}),
        ({"rope_parameters": {"rope_type": "default"}}, {"rope_type": "default", "rope_theta": 500.0}),
    ],
)
@pytest.mark.slow
def test_an_override_holds_however_the_file_spells_its_rope(tmp_path, backend, old, overrides, meant):
    model = tiny_model(tmp_path, "llama", rope_parameters=dict(meant))
    config = json.loads((tmp_path / "config.json").read_text())
    del config["rope_parameters"]
    stated = {"rope_theta": 500.0, "rope_scaling": {"type": "linear", "factor": 2.0}}
    config |= stated if old else {"rope_parameters": LINEAR | {"rope_theta": 500.0}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    engine = LocalEngine(tmp_path, dtype="float32", backend=backend, hf_overrides=overrides)
    assert engine.score(IDS) == pytest.approx(transformers_scores(model, IDS), abs=1e-3)
    assert not engine.notices + nbinfer.check(tmp_path, backend=backend, hf_overrides=overrides).notices


def test_rope_theta_reaches_a_model_with_a_rope_for_each_kind_of_layer(tmp_path):
    tiny_model(tmp_path, "gemma3_text", head_dim=32, layer_types=ALTERNATING)
    rope = json.loads((tmp_path / "config.json").read_text())["rope_parameters"]
    rope["full_attention"]["rope_theta"] = 50.0
    assert_scores(LocalEngine(tmp_path, hf_overrides={"rope_theta": 50.0}), tmp_path, rope_parameters=rope)


def test_an_override_that_changes_nothing_is_named(tmp_path):
    tiny_model(tmp_path, "llama")
    overrides = {
        "rope_tetha": 5,
        "rms_norm_eps": 0.1,
        "hidden_size": 128,
        "eos_token_id": [3, 4],
        "torch_dtype": "float16",
    }
    support = examine(tmp_path, EngineConfig(device="cpu", hf_overrides=overrides))
    assert support.notices == ["These hf_overrides change nothing in this llama model: rope_tetha."]
    assert (support.end_ids, support.dtype) == ({3, 4}, "float16")
    (notice,) = LocalEngine(tmp_path, backend="transformers", hf_overrides=overrides).notices
    assert notice.endswith("LlamaConfig: rope_tetha.")


@pytest.mark.parametrize("backend", ["native", "transformers"])
@pytest.mark.parametrize(
    ("stated", "rope", "length"),
    [
        (64, YARN, 256),
        (80, YARN, 256),
        (512, YARN, 512),
        (64, {"rope_type": "yarn", "factor": 2}, 128),
        (64, LINEAR, 64),
    ],
)
def test_yarn_lengthens_the_context(tmp_path, backend, stated, rope, length):
    tiny_model(tmp_path, "qwen2", max_position_embeddings=stated)
    edit_json(tmp_path / "config.json", rope_scaling=rope)
    engine = LocalEngine(tmp_path, dtype="float32", backend=backend, session_len=None if length > len(IDS) else 128)
    assert nbinfer.check(tmp_path, backend=backend).session_len == length
    assert_scores(engine, tmp_path)


def test_trusted_code_runs_though_the_architecture_is_native(tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.setattr("sys.path", list(sys.path))
    tiny_model(folder := tmp_path / "model", "llama")
    edit_json(folder / "config.json", auto_map={"AutoModelForCausalLM": "scaled.Scaled"})
    assert nbinfer.check(folder, trust_remote_code=True).backend == "native"  # the file is not there
    (folder / "scaled.py").write_text(
        "from transformers import LlamaForCausalLM\n"
        "class Scaled(LlamaForCausalLM):\n"
        "    def __init__(self, config):\n"
        "        super().__init__(config)\n"
        "        self.model.norm.register_forward_hook(lambda module, given, result: result / 2)\n"
    )
    untrusted = nbinfer.check(folder)
    assert untrusted.backend == "native" and "scaled.Scaled" in untrusted.notices[0]
    engine = LocalEngine(folder, tmp_path, trust_remote_code=True)
    assert_scores(engine, folder, trust_remote_code=True)
    assert engine.score(IDS) != pytest.approx(LocalEngine(folder).score(IDS), abs=0.1)


@pytest.mark.parametrize("source", ["", "lab/base--"])
def test_internlm2s_published_code_is_not_needed_even_if_trusted(source):
    overrides = {"auto_map": {"AutoModelForCausalLM": f"{source}modeling_internlm2.InternLM2ForCausalLM"}}
    config = EngineConfig(device="cpu", trust_remote_code=True, quant_policy=4, hf_overrides=overrides)
    support = examine(DATA / "internlm2-gptq-actorder", config)
    assert support.backend == "native" and "runs its built-in internlm2" in support.notices[0]


@pytest.mark.parametrize("model_type", ["qwen2", "gemma"])
@pytest.mark.parametrize("task", ["SequenceClassification", "TokenClassification"])
def test_a_classifier_is_refused_though_its_embedding_could_serve_as_a_head(tmp_path, model_type, task):
    tiny_model(tmp_path, model_type, tie_word_embeddings=True)
    getattr(transformers, f"AutoModelFor{task}").from_pretrained(tmp_path).save_pretrained(tmp_path)
    with pytest.raises(ModelError, match=f"For{task}, which is not trained to write text"):
        examine(tmp_path, EngineConfig())
    edit_json(tmp_path / "config.json", architectures=None)
    assert "with the head score." in nbinfer.check(tmp_path).problems[0]
    assert nbinfer.check(tmp_path, hf_overrides={"architectures": ["Qwen2ForCausalLM"]})


def test_a_model_without_a_head_is_named_as_such(tmp_path):
    tiny_model(tmp_path, "qwen3").model.save_pretrained(tmp_path)
    assert "without its head" in nbinfer.check(tmp_path).problems[0]
    edit_json(tmp_path / "config.json", is_causal=False)
    assert "also looks ahead" in nbinfer.check(tmp_path).problems[0]


MLX = {"group_size": 64, "bits": 4}


@pytest.mark.parametrize("repeated", [MLX, None])
def test_another_runtimes_format_is_named(model_copy, repeated):
    edit_json(model_copy / "config.json", quantization=MLX, quantization_config=repeated)
    assert "was quantized by MLX" in nbinfer.check(model_copy).problems[0]


@pytest.mark.parametrize("place", ["config.json", "hf_quant_config.json"])
def test_modelopt_loads_with_its_first_configs(tmp_path, place):
    folder = shutil.copytree(DATA / "llama-modelopt-nvfp4", tmp_path / "model")
    if place == "config.json":
        (folder / "hf_quant_config.json").unlink()
    edit_json(folder / "config.json", quantization_config={"quant_algo": "NVFP4"} if place == "config.json" else None)
    case = expected_cases(folder)[1]
    assert LocalEngine(folder, dtype="float32").score(case["input_ids"]) == pytest.approx(case["logprobs"], abs=2e-3)


@pytest.mark.parametrize("key", ["quant_config", "quantization_config"])
def test_vptq_loads_with_its_first_configs(tmp_path, key):
    source = DATA / "qwen2-vptq"
    config = json.loads((source / "config.json").read_text())
    config[key] = config.pop("quantization_config")["config_for_layers"]
    (tmp_path / "config.json").write_text(json.dumps(config))
    for name in ("model.safetensors", "tokenizer.json"):
        (tmp_path / name).symlink_to(source / name)
    case = expected_cases(source)[1]
    assert LocalEngine(tmp_path, dtype="float32").score(case["input_ids"]) == pytest.approx(case["logprobs"], abs=2e-3)
