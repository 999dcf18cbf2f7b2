"""GGUF files: every architecture and type, the ways to name one, and damage. test_formats.py has the quantized ones."""

import json
import os
import shutil

import gguf
import numpy as np
import pytest
import torch

import nbinfer
from nbinfer import ModelError, Pipeline, pipeline
from nbinfer.model.source import identity
from nbinfer.model.source.gguf.choice import choose
from nbinfer.model.source.gguf.view import remote_view
from nbinfer.model.source.hub import fetch, locate
from nbinfer.model.spec import read_spec
from nbinfer.model.stored import StoredModel
from nbinfer.text.tokenizer import Tokenizer
from nbinfer_engine.loading.reader import CheckpointReader
from tests.engine.harness import LocalEngine
from tests.engine.shards import Ranks
from tests.model.test_hub import answers_as
from tests.support import DATA, GPTQ, edit_json, expected_cases

FLOAT = DATA / "gguf"
EXPECTED = json.loads((FLOAT / "expected.json").read_text())
LLAMA, QWEN = DATA / "llama-gguf-q4_k_m" / "model-Q4_K_M.gguf", DATA / "qwen3-gguf-iq4_xs" / "model-IQ4_XS.gguf"
PACKED = ["Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "IQ4_NL", "IQ4_XS", "MXFP4"]
RARE = ["IQ2_XXS", "IQ3_S", "TQ2_0"]
UP = "blk.1.ffn_up.weight"


def view(model):
    return fetch(locate(model), None, None)


def rewrite(target, source=LLAMA, tensors=None, metadata=None, **options):
    """With gguf's own writer. `tensors` has each new one's data and type. None leaves out a tensor or a key."""
    reader = gguf.GGUFReader(source)
    values = {key: field.contents() for key, field in reader.fields.items()} | (metadata or {})
    writer = gguf.GGUFWriter(target, values.pop("general.architecture"), **options)
    for key, value in values.items():
        if value is not None and not key.startswith("GGUF."):
            types = reader.fields[key].types if key in reader.fields else [gguf.GGUFValueType.get_type(value)]
            writer.add_key_value(key, value, *types)
    for name, found in (
        {each.name: (each.data, each.tensor_type) for each in reader.tensors} | (tensors or {})
    ).items():
        if found:
            writer.add_tensor(name, found[0], raw_dtype=found[1])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return target


def random_blocks(kind, name=UP):
    """Any bits, so long as they stand for weights of a usual size."""
    inputs, outputs = next(each.shape.tolist() for each in gguf.GGUFReader(LLAMA).tensors if each.name == name)
    weights, size = gguf.GGML_QUANT_SIZES[kind]
    blocks = np.random.default_rng(kind).integers(256, size=(60_000, size), dtype=np.uint8)
    with np.errstate(all="ignore"):
        largest = np.abs(gguf.dequantize(blocks, kind)).max(axis=1)
    return np.resize(blocks[(largest < 0.5) & (largest > 1e-3)], (outputs, inputs // weights * size))


@pytest.mark.parametrize("name", EXPECTED["logprobs"])
def test_each_architecture_as_llama_cpp_converts_it(name):
    ids, expected = EXPECTED["input_ids"], pytest.approx(EXPECTED["logprobs"][name], abs=0.002)
    engine = LocalEngine(FLOAT / f"{name}.gguf", dtype="float32")
    assert (engine.score(ids), engine.notices) == (expected, [])
    assert Ranks(view(FLOAT / f"{name}.gguf"), 2).score(ids[:60]) == pytest.approx(engine.score(ids[:60]), abs=1e-3)


@pytest.mark.parametrize("file", [LLAMA, DATA / "qwen3.5-gguf-q5_k_m"], ids=["llama", "qwen3.5"])
def test_ranks_split_packed_blocks(file):
    case = expected_cases(file if file.is_dir() else file.parent)[1]
    assert Ranks(view(file), 2).score(case["input_ids"]) == pytest.approx(case["logprobs"], abs=0.002)


@pytest.mark.parametrize("name", [*PACKED, *RARE, "BF16"])
@pytest.mark.slow
def test_each_type_is_what_ggufs_own_dequantization_gives(tmp_path, name):
    kind = gguf.GGMLQuantizationType[name]
    blocks = {each: (random_blocks(kind, each), kind) for each in (UP, "token_embd.weight")}
    floats = {each: (gguf.dequantize(*found), None) for each, found in blocks.items()}
    folder, ids = view(rewrite(tmp_path / "packed.gguf", tensors=blocks)), EXPECTED["input_ids"]
    stored = StoredModel(folder, read_spec(folder))
    [up] = (each for each in stored.projections() if each.name == "model.layers.1.mlp.up_proj")
    reader = CheckpointReader(stored, torch.device("cpu"), torch.float32, torch.float32, lambda size: None)
    torch.testing.assert_close(reader.dense(up), torch.from_numpy(floats[UP][0]), rtol=1e-6, atol=1e-7)
    assert (reader.parts(up)[0].weight.kernel == "block_linear") == (name in PACKED)
    engine = LocalEngine(folder, dtype="float32")
    expected = LocalEngine(rewrite(tmp_path / "float.gguf", tensors=floats), dtype="float32").score(ids)
    assert engine.score(ids) == pytest.approx(expected, abs=0.002)
    assert [f"no kernels for {name}" in each and "MiB" in each for each in engine.notices] == [True] * (name in RARE)


def test_the_tokenizer_is_the_originals():
    texts = ["Hello,  world!\n\n", "naïve 1234 日本語 🙂", "<|im_start|>user\nHi<|im_end|>"]
    ours, original = Tokenizer(view(QWEN)), Tokenizer(GPTQ)
    assert [ours.encode(text) for text in texts] == [original.encode(text) for text in texts]
    assert [ours.decode(ours.encode(text), skip_special_tokens=False) for text in texts[:2]] == texts[:2]


def test_a_split_file_by_any_part_or_its_folder(tmp_path):
    rewrite(tmp_path / "tiny.gguf", split_max_tensors=8)
    first, second, third = sorted(tmp_path.iterdir())
    assert view(first) == view(third) == view(tmp_path)
    assert LocalEngine(second).score([1, 2, 3]) == LocalEngine(LLAMA).score([1, 2, 3])
    second.unlink()
    assert f"{second} cannot be read" in nbinfer.check(first).problems[0]
    assert "is one of 3 parts" in nbinfer.check(first.rename(tmp_path / "whole.gguf")).problems[0]


def test_the_names_of_local_files(tmp_path):
    for file in (LLAMA, QWEN):
        shutil.copy(file, tmp_path)
    (tmp_path / "mmproj-F16.gguf").touch()
    with pytest.raises(ModelError, match=r"has 2 GGUF files\. Name one.*: model-IQ4_XS\.gguf, model-Q4_K_M\.gguf\.$"):
        view(tmp_path)
    with pytest.raises(ModelError, match="has no GGUF file for Q4_K"):
        view(f"{tmp_path}:Q4_K")
    assert view(f"{tmp_path}:q4_k_m") == view(tmp_path / LLAMA.name)
    assert nbinfer.check(shutil.copy(QWEN, tmp_path / "sha256-0a1b")).architecture == "qwen3"  # as Ollama keeps it


@pytest.mark.parametrize("model", ["lab/tiny:Q4_K_M", "lab/tiny/Q4_K_M/tiny-Q4_K_M.gguf"])
@pytest.mark.slow
def test_only_the_named_file_is_downloaded_and_check_reads_only_its_header(hub, model, monkeypatch):
    wanted = "Q4_K_M/tiny-Q4_K_M.gguf"
    hub.push("lab/tiny", {wanted: LLAMA.read_bytes(), "tiny-IQ4_XS.gguf": QWEN.read_bytes(), "config.json": b"{}"})
    report = nbinfer.check(model, device="cpu")
    assert (report.problems, report.format, hub.downloaded) == ([], "gguf", [])
    assert report.ranks[0].weight_bytes == pytest.approx(LLAMA.stat().st_size, rel=0.1)
    with pytest.raises(ModelError, match="lab/tiny has 2 GGUF files"):
        view("lab/tiny")
    with Pipeline(model, device="cpu", dtype="float32") as pipe:
        assert answers_as(pipe, LLAMA.parent) and hub.downloaded == [wanted]
    folder = view(model)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert view(model) == folder


def test_a_file_that_cannot_run_is_refused_before_its_download(hub):
    hub.push("lab/tiny", {"tiny.gguf": LLAMA.read_bytes().replace(b"llama", b"mamba")})
    with pytest.raises(ModelError, match="has the architecture 'mamba'"):
        Pipeline("lab/tiny")
    assert not hub.downloaded


@pytest.mark.slow
def test_a_rerun_after_a_new_export_gets_the_new_model(tmp_path):
    settings = {"device": "cpu", "dtype": "float32"}
    with pipeline(file := shutil.copyfile(LLAMA, tmp_path / "tuned.gguf"), **settings) as old:
        assert answers_as(old, LLAMA.parent) and pipeline(file, **settings) is old
        shutil.copyfile(QWEN, file)
        with pipeline(file, **settings) as new:
            assert answers_as(new, QWEN.parent) and old.status().engine_pid is None


def with_type(file, number):
    """The table of tensors has a name, a count of axes, two sizes, and then the type."""
    content = bytearray(LLAMA.read_bytes())
    content[content.index(UP.encode()) + len(UP) + 20] = number
    file.write_bytes(content)


DAMAGE = {
    r"is cut short: it ends before the tensor \S+ does": lambda file: file.write_bytes(LLAMA.read_bytes()[:-100]),
    "is cut short or damaged within its header": lambda file: file.write_bytes(LLAMA.read_bytes()[:2000]),
    "is not a GGUF file.*git lfs pull": lambda file: file.write_text("version https://git-lfs.github.com/"),
    "has GGUF version 1": lambda file: file.write_bytes(b"GGUF\1" + LLAMA.read_bytes()[5:]),
    f"{UP} in .* has type 200": lambda file: with_type(file, 200),
    f"{UP} in .* has type Q8_K": lambda file: with_type(file, gguf.GGMLQuantizationType.Q8_K),
    rf"{UP} in .* is F32 \[4, 32\]": lambda file: rewrite(file, tensors={UP: (np.ones((4, 32), "f"), None)}),
    "no tensor that stands for model.layers.1.mlp.up_proj": lambda file: rewrite(file, tensors={UP: None}),
    "pre-tokenizer 'novel'": lambda file: rewrite(file, metadata={"tokenizer.ggml.pre": "novel"}),
    "general.type='adapter'": lambda file: rewrite(file, metadata={"general.type": "adapter"}),
}


@pytest.mark.parametrize("message", DAMAGE)
@pytest.mark.slow
def test_damage_is_named_before_an_engine_starts(tmp_path, message):
    DAMAGE[message](file := tmp_path / "broken.gguf")
    with pytest.raises(ModelError, match=message) as caught:
        Pipeline(file)
    assert file.name in str(caught.value) and nbinfer.check(file).problems == [str(caught.value)]


def test_any_changed_byte_of_a_header_is_read_or_refused_by_name(tmp_path):
    content, random = LLAMA.read_bytes(), np.random.default_rng(0)
    table = content.index(b"token_embd.weight")
    for trial, place in enumerate([*random.integers(900, size=40), *random.integers(table, table + 900, size=40)]):
        changed = bytearray(content)
        changed[place] ^= 1 << trial % 8
        (file := tmp_path / "changed.gguf").write_bytes(changed)
        assert all(isinstance(problem, str) and problem for problem in nbinfer.check(file).problems)


def test_a_checkpoints_digest_follows_the_files_content_and_not_its_name(tmp_path):
    first = identity.digest(view(file := shutil.copyfile(LLAMA, tmp_path / "sha256-0a1b")))
    assert first == identity.digest(view(LLAMA)) != identity.digest(view(shutil.copyfile(QWEN, file)))


def test_the_digest_of_an_adapter_that_names_a_gguf_base_follows_its_training(tmp_path):
    tuned = shutil.copytree(DATA / "qwen2-lora-r8-qv", tmp_path / "tuned")
    edit_json(tuned / "adapter_config.json", base_model_name_or_path=str(QWEN))
    first = identity.digest(view(tuned))
    shutil.copy(DATA / "qwen2-lora-r4-all" / "adapter_model.safetensors", tuned)
    assert len({first, identity.digest(view(tuned)), identity.digest(view(QWEN))}) == 3


def test_a_second_first_load_leaves_the_files_that_another_engine_is_starting_from(tmp_path):
    earlier = identity.stamp(folder := view(file := shutil.copyfile(LLAMA, tmp_path / "shared.gguf")))
    remote_view([file], lambda file: file.open("rb"))  # as a process does that found no view a moment ago
    assert identity.is_unchanged(folder, earlier)


def test_a_model_may_have_imatrix_in_its_name():
    data = ["imatrix.gguf", "Qwen3-imatrix.gguf", "QwQ-32B.imatrix.gguf", "mmproj-F16.gguf"]
    for name in ("tiny-Q4_K_M-imatrix.gguf", "tiny-IMATRIX-iq4_xs.gguf"):
        assert choose("lab/tiny", [name, *data]) == [name]
    assert choose("lab/tiny", data, data[1]) == [data[1]]


MODELSCOPE = """
import pathlib, shutil
from fnmatch import fnmatch
def snapshot_download(model_id, revision, cache_dir, local_files_only=False, allow_patterns=(), ignore_patterns=()):
    (cache := pathlib.Path(cache_dir)).mkdir(exist_ok=True)
    for file in (pathlib.Path(__file__).parent / model_id).iterdir():
        allowed, ignored = (any(fnmatch(file.name, p) for p in some) for some in (allow_patterns, ignore_patterns))
        if allowed and not ignored:
            shutil.copy(file, cache)
    return cache
"""


@pytest.mark.parametrize("name", ["tiny-q4_k_m.gguf", "ggml-model-Q4_K_M.gguf"])
def test_modelscope_which_lists_nothing(tmp_path, monkeypatch, name):
    (tmp_path / "modelscope.py").write_text(MODELSCOPE)
    (repository := tmp_path / "lab" / "tiny").mkdir(parents=True)
    for each in (name, "tiny-Q8_0.gguf"):
        shutil.copy(LLAMA, repository / each)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setenv("LMDEPLOY_USE_MODELSCOPE", "True")
    monkeypatch.delenv("HF_HUB_OFFLINE")
    folder = fetch("lab/tiny:Q4_K_M", None, cache := str(tmp_path / "cache"))
    assert os.listdir(cache) == [name]
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert fetch("lab/tiny:Q4_K_M", None, cache) == fetch(f"lab/tiny/{name}", None, cache) == folder


def spelled(**settings):
    """A vocabulary of SentencePiece's kind, whose scores would join other pieces than its merges do."""
    tokens = ["<s>", "<turn>", "\u2581", "a", "b", "c", "ab", "bc", "\u2581c"]
    usual = {"model": "llama", "tokens": tokens, "token_type": [3, 3] + [1] * 7, "scores": [*map(float, range(9))]}
    usual |= {"merges": ["a b", "\u2581 c", "b c"], "bos_token_id": 0, "add_bos_token": True}
    return {f"tokenizer.ggml.{key}": value for key, value in (usual | settings).items()}


def test_a_space_goes_only_before_the_first_text_if_the_file_says_so(tmp_path):
    file = rewrite(
        tmp_path / "first.gguf", metadata=spelled(add_space_prefix=True, **{"metaspace.prepend_scheme": "first"})
    )
    assert [Tokenizer(view(file)).encode(text) for text in ("c<turn>c", "<turn> c")] == [[8, 1, 5], [1, 8]]


def test_the_tokenizers_of_ollamas_gemmas(tmp_path):
    third = rewrite(tmp_path / "3.gguf", FLOAT / "gemma3.gguf", metadata=spelled(pre="default"))
    fourth = rewrite(tmp_path / "4.gguf", FLOAT / "gemma4.gguf", metadata=spelled(pre="gemma4", add_bos_token=False))
    assert Tokenizer(view(third)).encode_prompt("<turn>abc") == [0, 1, 3, 7]
    assert Tokenizer(view(fourth)).encode_prompt("<turn>abc") == [0, 1, 6, 5]


@pytest.mark.parametrize(("name", "pre"), [("qwen2", None), ("mistral3", "default"), ("gpt-oss", "default")])
def test_a_file_that_names_no_pre_tokenizer_and_lists_its_ends(tmp_path, name, pre):
    metadata = {"tokenizer.ggml.pre": pre, "tokenizer.ggml.eos_token_ids": [7, 511]}
    tokenizer = Tokenizer(view(rewrite(tmp_path / "old.gguf", FLOAT / f"{name}.gguf", metadata=metadata)))
    assert tokenizer.encode("Hello, world") == Tokenizer(GPTQ).encode("Hello, world") and 7 in tokenizer.end_ids


# What Ollama's converter writes otherwise: the architecture's name, its keys, and parts of its tensors' names.
OLLAMA = {
    "gemma3": (
        "gemma3",
        dict.fromkeys(("rope.freq_base", "rope.freq_base_swa", "rope.scaling.type", "rope.scaling.factor"))
        | {"attention.layer_norm_rms_epsilon": None, "context_length": 131072, "mm.tokens_per_image": 256},
        {},
    ),
    "gemma4-experts": ("gemma4", {"audio.block_count": 1}, {"ffn_down_exps.scale": "ffn_gate_inp.per_expert_scale"}),
    "gpt-oss": (
        "gptoss",
        {"rope.scaling.type": None, "rope.scaling.yarn_truncate": None, "pooling_type": 0},
        {"attn_output": "attn_out", "attn_sinks.weight": "attn_sinks", "post_attention_norm": "ffn_norm"},
    ),
    "mistral3": (
        "mistral3",
        dict.fromkeys(("rope.scaling.yarn_log_multiplier", "attention.temperature_scale"))
        | {"rope.scaling.mscale_all_dim": 1.0, "rope.scaling_beta": 0.3, "rope.scaling.beta_fast": 32.0},
        {},
    ),
    "olmo2": ("olmo3", {"rope.scaling.attn_factor": 1.20794415}, {}),
    "qwen2": ("qwen25vl", {"rope.mrope_section": [2, 3, 3]}, {}),
    "qwen35moe": ("qwen35moe", {"image_token_id": 5, "norm_top_k_prob": True}, {"ssm_dt.bias": "ssm_dt"}),
}


@pytest.mark.parametrize("name", OLLAMA)
def test_each_architecture_as_ollama_converts_it(tmp_path, name):
    (architecture, keys, renamings), reader = OLLAMA[name], gguf.GGUFReader(FLOAT / f"{name}.gguf")
    prefix = reader.fields["general.architecture"].contents() + "."
    own = {key: field.contents() for key, field in reader.fields.items() if key.startswith(prefix)}
    keys = {key.removeprefix(prefix): value for key, value in own.items()} | keys | {"vision.block_count": 1}
    metadata = dict.fromkeys(own) | {f"{architecture}.{key}": value for key, value in keys.items()}
    tensors = {"v.blk.0.attn_q.weight": (np.ones((2, 2), "f2"), None)}
    for old, new in renamings.items():
        for each in (each for each in reader.tensors if old in each.name):
            tensors |= {each.name: None, each.name.replace(old, new): (each.data, each.tensor_type)}
    file = rewrite(
        tmp_path / "sha256-0a", reader.data.filename, tensors, metadata | {"general.architecture": architecture}
    )
    engine, expected = LocalEngine(file, dtype="float32"), EXPECTED["logprobs"][name]
    assert (engine.score(EXPECTED["input_ids"]), engine.notices) == (pytest.approx(expected, abs=0.002), [])


def test_ollamas_smallest_gemma_3_has_its_rope_and_not_the_cap_that_its_file_states(tmp_path):
    keys = {"rope.freq_base": None, "rope.global.freq_base": 1e6, "final_logit_softcapping": 30.0}
    metadata = {f"gemma3.{key}": value for key, value in keys.items()}
    spec = read_spec(view(rewrite(tmp_path / "1b.gguf", FLOAT / "gemma3.gguf", metadata=metadata)))
    assert (spec.logit_softcap, spec.layers) == (None, read_spec(view(FLOAT / "gemma3.gguf")).layers)
