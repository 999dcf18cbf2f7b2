"""Checkpoints as their makers publish them, which is often not how transformers saves them today."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from nbinfer import ModelError
from nbinfer.model import adapter
from nbinfer.model.adapter_tensors import read_adapter, require_fit
from tests.engine.harness import LocalEngine, random_ids, tiny_model, transformers_scores
from tests.engine.loading.packers import awq, gptq, nf4, repack
from tests.engine.models.architectures import ARCHITECTURES, save
from tests.engine.shards import Ranks
from tests.support import DATA, edit_json, expected_cases

IDS = random_ids(60)
INTERNLM = DATA / "internlm2-gptq-actorder"
PACKERS = {"awq": awq(32), "bitsandbytes": nf4(), "gptq": gptq({"bits": 4, "group_size": 32, "desc_act": True})}


def rewrite(folder, change):
    """`change` maps the tensors, by name, to the new ones."""
    (path,) = folder.glob("*.safetensors")
    save_file({name: tensor.contiguous() for name, tensor in change(load_file(path)).items()}, path)


def assert_scores(folder, expected, ids=IDS):
    engine = LocalEngine(folder, dtype="float32", backend="native")
    assert engine.score(ids) == pytest.approx(expected, abs=0.002)
    assert not engine.notices


@pytest.mark.slow
@pytest.mark.parametrize("packer", PACKERS)
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_each_architecture_in_a_quantized_format(tmp_path, name, packer):
    save(tmp_path, name)
    expected = transformers_scores(repack(tmp_path, *PACKERS[packer], r"_proj|_qkv|_z|\.w\d|put_linear"), IDS)
    assert_scores(tmp_path, expected)
    assert Ranks(tmp_path, 2).score(IDS) == pytest.approx(expected, abs=0.002)


def test_gpt_oss_in_mxfp4(tmp_path):
    model, values = save(tmp_path, "gpt-oss"), torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    values = torch.cat([values, -values])

    def packed(tensors):
        for name in [name for name in tensors if name.endswith(("gate_up_proj", "down_proj"))]:
            experts, inputs, outputs = tensors.pop(name).shape
            codes = torch.randint(16, (experts, outputs, inputs // 32, 32))
            exponents = torch.randint(120, 124, codes.shape[:-1])
            model.get_parameter(name).data = (values[codes] * 2.0 ** (exponents[..., None] - 127)).flatten(2).mT
            tensors[f"{name}_blocks"] = (codes[..., 0::2] | codes[..., 1::2] << 4).to(torch.uint8)
            tensors[f"{name}_scales"] = exponents.to(torch.uint8)
        return tensors

    rewrite(tmp_path, packed)
    edit_json(tmp_path / "config.json", quantization_config={"quant_method": "mxfp4"})
    expected = transformers_scores(model, IDS)
    assert_scores(tmp_path, expected)
    assert Ranks(tmp_path, 2).score(IDS) == pytest.approx(expected, abs=0.002)


def test_experts_that_are_stored_with_their_inputs_first(tmp_path):
    model = tiny_model(tmp_path, "qwen3_moe", num_experts=3, num_experts_per_tok=2, moe_intermediate_size=96)
    fused = model.state_dict()
    rewrite(tmp_path, lambda _: {name: each.mT if ".experts." in name else each for name, each in fused.items()})
    assert_scores(tmp_path, transformers_scores(model, IDS))


def test_gemma_4_with_its_first_config_and_tensors_that_shared_caches_leave_unused(tmp_path):
    model = save(tmp_path, "gemma4")
    config = json.loads((tmp_path / "config.json").read_text())
    del config["per_layer_config"]
    (tmp_path / "config.json").write_text(json.dumps(config | {"global_head_dim": 64}))
    rewrite(tmp_path, lambda tensors: tensors | {"model.layers.3.self_attn.k_proj.weight": torch.ones(128, 128)})
    assert_scores(tmp_path, transformers_scores(model, IDS))


@pytest.mark.parametrize("model_type", ["internlm2", "internlmxcomposer2"])
def test_xcomposer_is_internlm2_for_text(tmp_path, model_type):
    shutil.copytree(INTERNLM, folder := tmp_path / "model")
    edit_json(folder / "config.json", model_type=model_type, architectures=["InternLMXComposer2ForCausalLM"])
    more = ("model.layers.0.attention.wqkv.Plora_A.weight", "vit.vision_tower.weight", "plora_glb_GN")
    rewrite(folder, lambda tensors: tensors | {name: torch.ones(2, 2) for name in more})
    case = expected_cases(INTERNLM)[1]
    assert_scores(folder, case["logprobs"], case["input_ids"])


@pytest.mark.parametrize("wrapper", ["language_model", "llm"], ids=["InternVL", "MiniCPM-V"])
def test_a_wrapped_language_model_in_awq(model_copy, wrapper):
    shutil.copytree(DATA / "qwen2-awq-int4", model_copy, dirs_exist_ok=True)
    inner = json.loads((model_copy / "config.json").read_text())
    outer = {"model_type": "internvl_chat", "llm_config": inner}
    (model_copy / "config.json").write_text(
        json.dumps(inner | {"model_type": "minicpmv", "version": 2.6} if wrapper == "llm" else outer)
    )
    rewrite(model_copy, lambda tensors: {f"{wrapper}.{name}": each for name, each in tensors.items()})
    case = expected_cases(model_copy)[1]
    engine = LocalEngine(model_copy, dtype="float32", backend="native")
    assert engine.score(case["input_ids"]) == pytest.approx(case["logprobs"], abs=0.002)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gemma3", "gemma4", "gemma4 with experts"])
def test_gemma_answers_rightly_in_float16_though_its_residual_stream_is_beyond_it(tmp_path, name):
    pytest.importorskip("triton")
    model = save(tmp_path, name)
    for key, parameter in model.named_parameters():
        if key.endswith(("post_attention_layernorm.weight", "post_feedforward_layernorm.weight")):
            parameter.data *= 3e5 if name == "gemma3" else 3e4
        if key.endswith("q_norm.weight") and name != "gemma3":  # which has no other scale on its scores
            parameter.data /= len(parameter) ** 0.5
    model.save_pretrained(tmp_path)
    assert max(each.abs().max() for each in model(torch.tensor([IDS]), output_hidden_states=True).hidden_states) > 65504
    engine = LocalEngine(tmp_path, kernels="triton", device="auto", dtype="float16", checked=False)
    assert engine.score(IDS[:30]) == pytest.approx(transformers_scores(model, IDS[:30]), abs=0.1)


def test_an_adapter_of_a_tower_is_not_taken_for_one_of_the_language_model(tmp_path):
    modules = (
        f"base_model.model.model.{part}.layers.0.self_attn.q_proj" for part in ("vision_tower", "language_model")
    )
    shapes = {"A": (2, 8), "B": (8, 2)}
    tensors = {f"{name}.lora_{side}.weight": torch.ones(shapes[side]) for name in modules for side in shapes}
    save_file(tensors, tmp_path / adapter.WEIGHTS)
    (tmp_path / adapter.CONFIG).write_text("{}")
    with pytest.raises(ModelError, match=r"adapts \S*vision_tower"):
        require_fit(tmp_path, read_adapter(tmp_path).terms, {"layers.0.self_attn.q_proj": (8, 8)})
