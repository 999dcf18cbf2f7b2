"""Quantized checkpoints: those packed by the real quantizers, other shapes packed here, and rounding on load."""

import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from nbinfer_engine.checkpoints.on_load import quantize
from nbinfer_kernels.weights import FloatWeight
from tests.engine.harness import LocalEngine, random_ids, tiny_model, transformers_scores
from tests.support import AWQ, DATA, GPTQ, edit_json, expected_cases

CHECKPOINTS = sorted(path for path in DATA.iterdir() if (path / "expected.json").exists())


@pytest.mark.parametrize("folder", CHECKPOINTS, ids=lambda path: path.name)
@pytest.mark.parametrize(
    ("fields", "largest_error"),
    [
        ({"dtype": "float32"}, 0.002),
        ({"dtype": "float32", "kernels": "reference"}, 0.002),
        ({"dtype": "float16", "kernels": "reference"}, 0.15),
        pytest.param({"dtype": "float32", "device": "cuda"}, 0.002, marks=pytest.mark.gpu),
        pytest.param({"dtype": "float16", "device": "cuda"}, 0.15, marks=pytest.mark.gpu),
        pytest.param({"dtype": "float16", "device": "cuda", "deterministic": True}, 0.15, marks=pytest.mark.gpu),
        pytest.param({"dtype": "bfloat16", "device": "cuda"}, 0.8, marks=pytest.mark.gpu),
    ],
    ids=str,
)
def test_real_checkpoints_match_their_references(folder, fields, largest_error):
    if fields["dtype"] == "bfloat16" and torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("this card has no bfloat16")
    engine = LocalEngine(folder, **fields)
    cases = expected_cases(folder)
    for case in cases:
        assert engine.score(case["input_ids"]) == pytest.approx(case["logprobs"], abs=largest_error)
    if fields["dtype"] != "bfloat16":
        assert engine.generate([case["input_ids"] for case in cases], 16) == [case["greedy"] for case in cases]
    assert not engine.notices


def pack(fields, order=range(8)):
    """Eight 4-bit fields of the last axis to a word."""
    nibbles = fields.numpy().astype(np.uint32).reshape(*fields.shape[:-1], -1, 8)[..., list(order)]
    return torch.from_numpy((nibbles << np.arange(0, 32, 4, dtype=np.uint32)).sum(-1, dtype=np.uint32).view(np.int32))


def repack(folder, model, config, left_in_float=()):
    """Replace the layers of a saved float model, and of `model`, with random quantized ones."""
    tensors = load_file(folder / "model.safetensors")
    for name, module in model.named_modules():
        if not name.endswith("_proj") or name.endswith(left_in_float):
            continue
        outputs, inputs = tensors.pop(f"{name}.weight").shape
        size = inputs if config["group_size"] == -1 else config["group_size"]
        groups = (torch.randperm(inputs) if config.get("desc_act") else torch.arange(inputs)) // size
        codes, zeros = torch.randint(16, (inputs, outputs)), torch.randint(16, (int(groups.max()) + 1, outputs))
        scales = (torch.randn(zeros.shape) * 0.015).half()
        module.weight.data = ((codes - zeros[groups]) * scales[groups].float()).T
        if config["quant_method"] == "awq":
            order = (0, 2, 4, 6, 1, 3, 5, 7)
            packed = {"qweight": pack(codes, order), "qzeros": pack(zeros, order)}
        else:
            less_one = pack(zeros) - 0x11111111 if "meta" in config else pack((zeros - 1) % 16)
            packed = {"qweight": pack(codes.T).T, "qzeros": less_one, "g_idx": groups.int()}
        tensors |= {f"{name}.{key}": value.contiguous() for key, value in (packed | {"scales": scales}).items()}
    save_file(tensors, folder / "model.safetensors")
    edit_json(folder / "config.json", quantization_config={"bits": 4, **config})


@pytest.mark.parametrize(
    "config",
    [
        *({"quant_method": method, "group_size": size} for method in ("gptq", "awq") for size in (32, 64, 128)),
        {"quant_method": "gptq", "group_size": -1},
        {"quant_method": "gptq", "group_size": 64, "desc_act": True},
        {"quant_method": "gptq", "group_size": 64, "meta": {"quantizer": ["gptqmodel:2.2.0"]}},
    ],
    ids=str,
)
@pytest.mark.parametrize("left_in_float", [(), ("k_proj", "down_proj")], ids=["all packed", "some in float"])
def test_other_group_sizes_and_shapes(tmp_path, config, left_in_float):
    model = tiny_model(tmp_path, "qwen2", hidden_size=192, intermediate_size=352, num_attention_heads=6)
    repack(tmp_path, model, config, left_in_float)
    ids = random_ids(60)
    assert LocalEngine(tmp_path, dtype="float32").score(ids) == pytest.approx(transformers_scores(model, ids), abs=5e-4)


@pytest.mark.parametrize(("quantization", "mean_error"), [("int8", 0.03), ("int4", 0.35)])
def test_rounding_on_load_is_close_and_the_same_after_a_restart(tmp_path, quantization, mean_error):
    model = tiny_model(tmp_path, "qwen2")
    ids, scratch = random_ids(100), tmp_path / "scratch"
    first = LocalEngine(tmp_path, scratch, quantization=quantization).score(ids)
    assert 0 < np.abs(np.subtract(first, transformers_scores(model, ids))).mean() < mean_error
    assert len(list(scratch.iterdir())) == 14
    for folder in (scratch, tmp_path / "empty"):
        again = LocalEngine(tmp_path, folder, quantization=quantization)
        assert again.score(ids) == first
        assert not again.notices


def test_a_layer_that_cannot_be_grouped_stays_in_float_with_a_notice(tmp_path):
    tiny_model(tmp_path, "llama", intermediate_size=200)
    assert "200 inputs stay in float" in LocalEngine(tmp_path, tmp_path / "scratch", quantization="int8").notices[0]


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("weighted", [False, True])
def test_rounding_takes_constant_zero_and_tiny_groups(bits, weighted):
    torch.manual_seed(0)
    values = torch.cat([torch.zeros(1, 64), torch.full((1, 64), -3.0), torch.randn(2, 64) * 1e-9, torch.randn(4, 64)])
    error = quantize(FloatWeight(values), bits, torch.rand(64) if weighted else None).dequantize() - values
    assert error[:4].abs().max() < 0.01
    assert error[4:].std() < 2.0 / 2**bits


@pytest.mark.parametrize(
    ("folder", "name", "settings"),
    [
        (GPTQ, "quantize_config.json", {"bits": 4, "group_size": 128}),
        (AWQ, "quant_config.json", {"w_bit": 4, "q_group_size": 128, "version": "GEMM"}),
    ],
)
def test_settings_in_a_file_of_their_own(tmp_path, folder, name, settings):
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    edit_json(tmp_path / "config.json", quantization_config=None)
    (tmp_path / name).write_text(json.dumps(settings))
    assert LocalEngine(tmp_path).score([1, 2, 3]) == LocalEngine(folder).score([1, 2, 3])
