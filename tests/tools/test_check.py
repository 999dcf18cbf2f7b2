"""Preflight: what it says is what a load then does, and every fault of a model's files is named without torch."""

import json
import math
import os
import pickle
import struct
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file

import nbinfer
from nbinfer import ConfigError, EngineConfig, ModelError
from nbinfer.model.support import examine
from tests.engine.harness import LocalEngine
from tests.mock_hub import files_of
from tests.support import DATA, GPTQ, ROOT, edit_json

GIB = 2**30


def test_the_command_imports_no_torch_and_exits_0_only_if_the_model_would_run(model_copy):
    script = (
        "import sys; from nbinfer.cli import main\ntry: sys.exit(main())\nfinally: assert 'torch' not in sys.modules"
    )

    def run(*arguments):
        return subprocess.run(
            [sys.executable, "-c", script, "check", *map(str, arguments)], capture_output=True, text=True
        )

    good = run(DATA / "internlm2-gptq-actorder", "--json", "--device", "cpu", "--tp", 2, "--dp", 2, "--quant-policy", 4)
    report = json.loads(good.stdout)
    assert (good.returncode, good.stderr, report["ok"], report["backend"]) == (0, "", True, "native")
    assert [(rank["replica"], rank["rank"]) for rank in report["ranks"]] == [(0, 0), (0, 1), (1, 0), (1, 1)]
    edit_json(model_copy / "config.json", num_hidden_layers=3)
    bad = run(model_copy)
    assert (bad.returncode, bad.stderr) == (1, "")
    assert "would not run" in bad.stdout and "no tensor model.layers.2" in bad.stdout


def test_a_hub_model_is_checked_without_keeping_its_weights(hub, tmp_path):
    commit = hub.push("lab/tiny", files_of(GPTQ))
    command = [sys.executable, "-m", "nbinfer", "check", "lab/tiny", "--revision", commit, "--json"]
    report = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    assert (report["ok"], report["format"]) == (True, "gptq")
    assert list(tmp_path.rglob("config.json")) and not list(tmp_path.rglob("*.safetensors"))


@pytest.mark.parametrize("name", ["qwen2-moe-gptq", "llama-fp8", "qwen2-vptq"])
def test_it_foretells_the_load(name, monkeypatch):
    for module in ("nbinfer_engine.loading.memory", "nbinfer.model.hardware"):
        monkeypatch.setattr(f"{module}.available_memory", lambda: 24 << 20)
    settings = {"device": "cpu", "session_len": 4096, "quant_policy": 4, "cache_max_entry_count": 0.01}
    result, engine = nbinfer.check(DATA / name, **settings), LocalEngine(DATA / name, **settings)
    ready, stored = engine.engine.ready, (DATA / name / "model.safetensors").stat().st_size
    assert result and result.kv_bytes_per_token == ready.kv_bytes_per_token
    assert (result.kernels, result.dtype) == (ready.config["kernels"], ready.config["dtype"])
    assert result.ranks[0].weight_bytes == pytest.approx(stored, rel=0.1)
    # The stand-in for free memory does not fall as the weights load.
    assert 0.6 * ready.config["session_len"] < result.session_len <= ready.config["session_len"] < 4096
    assert [notice[:18] for notice in result.notices] == [notice[:18] for notice in engine.notices]


def edit_tensors(folder, **changes):
    tensors = load_file(folder / "model.safetensors") | changes
    save_file({name: value for name, value in tensors.items() if value is not None}, folder / "model.safetensors")


def enlarge(folder, vocabulary):
    """An embedding that takes no room on the disk."""
    path, shape = folder / "model.safetensors", [vocabulary, 256]
    edit_tensors(folder, **{"model.embed_tokens.weight": None})
    content = path.read_bytes()
    end = 8 + struct.unpack("<Q", content[:8])[0]
    header, data = json.loads(content[8:end]), content[end:]
    offsets = [len(data), len(data) + 2 * math.prod(shape)]
    header["model.embed_tokens.weight"] = {"dtype": "F16", "shape": shape, "data_offsets": offsets}
    text = json.dumps(header).encode()
    with path.open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text + data)
        file.truncate(8 + len(text) + offsets[1])
    edit_json(folder / "config.json", vocab_size=vocabulary)


def rename(name):
    return lambda folder: (folder / "model.safetensors").rename(folder / name)


def configure(**changes):
    return lambda folder: edit_json(folder / "config.json", **changes)


FAULTS = {
    "model-00002-of-00002.safetensors cannot be read": rename("model-00001-of-00002.safetensors"),
    "no tensor model.norm.weight": lambda folder: edit_tensors(folder, **{"model.norm.weight": None}),
    "model.norm.weight in .* is F32 .3.": lambda folder: edit_tensors(folder, **{"model.norm.weight": torch.ones(3)}),
    "Git LFS pointer": lambda folder: (folder / "model.safetensors").write_text("version https://git-lfs.github.com/"),
    "model.safetensors is a GGUF file": lambda folder: (folder / "model.safetensors").write_bytes(b"GGUF\3\0\0\0"),
    "pytorch_model.bin is truncated or damaged": rename("pytorch_model.bin"),
    "quant_method='exl2'": configure(quantization_config={"quant_method": "exl2"}),
    "version='gemv'": configure(quantization_config={"quant_method": "awq", "version": "GEMV"}),
    "group_size=0": configure(quantization_config={"bits": 4, "group_size": 0}),
    "quantization_config .* not valid.*bits": configure(quantization_config={"bits": "many"}),
    "quantization_config .* must be an object": configure(quantization_config="gptq"),
    "config.json is not valid JSON": lambda folder: (folder / "config.json").write_text("{,}"),
    "not valid.*hidden_size": configure(hidden_size=0),
    "The weights need 1280.00 GiB of memory": lambda folder: enlarge(folder, 2**31),
    "model_type='novel', which neither": configure(model_type="novel"),
    "trust_remote_code=True": configure(model_type="novel", auto_map={"AutoModel": "code.Novel"}),
    "holds MiniCPM-V": configure(model_type="minicpmo"),
    "holds InternLM-XComposer": configure(model_type="InternLMXComposer"),
}


@pytest.mark.parametrize("message", FAULTS)
@pytest.mark.slow
def test_a_fault_is_named_by_check_and_before_a_load(model_copy, message):
    FAULTS[message](model_copy)
    with pytest.raises(ModelError, match=message) as raised:
        examine(model_copy, EngineConfig(device="cpu"))
    result = nbinfer.check(model_copy, device="cpu")
    assert not result and [problem[:30] for problem in result.problems] == [str(raised.value)[:30]]


def test_a_pickle_that_would_run_code_is_refused_unrun(model_copy):
    class Payload:
        def __reduce__(self):
            return open, (str(model_copy / "ran"), "w")

    (model_copy / "model.safetensors").unlink()
    torch.save({"weight": Payload()}, model_copy / "pytorch_model.bin")
    assert "asks to run" in nbinfer.check(model_copy).problems[0]
    (model_copy / "pytorch_model.bin").write_bytes(pickle.dumps(Payload()))
    assert "asks to run" in nbinfer.check(model_copy).problems[0]
    assert not (model_copy / "ran").exists()


def test_odd_file_names_beside_a_stale_index_and_an_adapter(model_copy):
    rename("gptq_model-4bit-128g.safetensors")(model_copy)
    (model_copy / "model.safetensors.index.json").write_text(
        '{"weight_map": {"a": "model-00001-of-00001.safetensors"}}'
    )
    save_file({"lora_A": torch.ones(1)}, model_copy / "adapter_model.safetensors")
    result = nbinfer.check(model_copy, device="cpu")
    assert result and not result.notices


def test_problems_with_the_tokenizer_and_adapters_are_listed_together(model_copy):
    adapters = {"a": DATA / "qwen2-lora-r4-all"}
    assert nbinfer.check(model_copy, adapters=adapters)
    (model_copy / "tokenizer.json").write_text("{")
    assert "tokenizer.json" in nbinfer.check(model_copy).problems[0]
    assert "trained for" in nbinfer.check(DATA / "llama-fp8", adapters=adapters).problems[0]
    assert "no folder" in nbinfer.check(model_copy / "nowhere").problems[0]
    with pytest.raises(ConfigError, match="Did you mean 'quant_policy'"):
        nbinfer.check(GPTQ, quant_polcy=4)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"model_type": "gemma"}, "'gemma'"),
        ({"hidden_act": "gelu"}, "'gelu'"),
        ({"rope_scaling": {"type": "su"}}, "'su'"),
    ],
)
def test_what_is_not_native_falls_to_transformers_unless_a_setting_forbids(model_copy, change, reason):
    edit_json(model_copy / "config.json", quantization_config=None, **change)
    result = nbinfer.check(model_copy)
    assert result and result.backend == "transformers" and reason in result.notices[0]
    assert not nbinfer.check(model_copy, backend="transformers").notices
    with pytest.raises(ModelError, match=reason):
        examine(model_copy, EngineConfig(backend="native"))
    with pytest.raises(ConfigError, match=f"{reason}.* cannot honour tp=2"):
        examine(model_copy, EngineConfig(quant_policy=8, tp=2))


@pytest.fixture
def cards(monkeypatch, tmp_path_factory):
    """CUDA's driver, as it answers for a T4, a P100 and a MIG instance."""
    folder = tmp_path_factory.mktemp("driver")
    subprocess.run(["cc", "-shared", "-fPIC", "-o", folder / "libcuda.so.1", ROOT / "tests/fake_cuda.c"], check=True)
    monkeypatch.setenv("LD_LIBRARY_PATH", str(folder), prepend=os.pathsep)
    monkeypatch.setattr("nbinfer.model.hardware._torch_has_cuda", lambda: True)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


def test_each_card_gets_a_type_and_kernels_that_it_can_run(cards):
    pytest.importorskip("triton")
    t4, p100, a100 = (nbinfer.check(DATA / "llama-compressed-tensors-w4a16", device=f"cuda:{n}") for n in range(3))
    assert (t4.dtype, t4.kernels) == ("float16", "triton") and "T4 has no bfloat16" in t4.notices[0]
    assert p100.kernels == "torch" and "plain torch kernels" in p100.notices[1]
    assert (a100.dtype, a100.notices) == ("bfloat16", [])
    assert "no bfloat16" in nbinfer.check(GPTQ, dtype="bfloat16").problems[0]


def test_ranks_and_replicas_need_visible_cards_with_room(cards, model_copy, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2,0")
    ranks = nbinfer.check(GPTQ, tp=2).ranks
    assert [(rank.device, round(rank.free_bytes / GIB)) for rank in ranks] == [("cuda:0", 40), ("cuda:1", 15)]
    for settings, message in [({"tp": 2, "dp": 2}, "need 4 GPUs"), ({"tp": 5, "device": "cpu"}, "4 query heads")]:
        with pytest.raises(ConfigError, match=message):
            examine(GPTQ, EngineConfig(**settings))
    enlarge(model_copy, 2**25)
    assert nbinfer.check(model_copy, max_batch_size=1)
    [problem] = nbinfer.check(model_copy, max_batch_size=1, dp=2).problems
    assert "free on cuda:1" in problem
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert nbinfer.check(GPTQ).device == "cpu"
