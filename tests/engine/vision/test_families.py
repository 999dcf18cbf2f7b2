"""Images for each family on the native backend, against transformers."""

import re
import shutil
from functools import cache

import pytest
import torch
from msgspec.structs import replace
from safetensors.torch import load_file, save_file

from nbinfer import EngineConfig, ModelError, Pipeline, PromptError
from nbinfer.model.source.files import read_json
from nbinfer.model.support import choose_backend
from nbinfer.model.vision_tower import image_marker
from nbinfer.protocol.messages import IMAGE_TOKEN, Task
from nbinfer.text.tokenizer import Tokenizer
from nbinfer_engine.diagnostics.failures import RowFailed
from tests.engine.harness import LocalEngine
from tests.engine.loading.packers import gptq
from tests.engine.simulated_card import SimulatedCard
from tests.engine.vision.families import FAMILIES
from tests.engine.vision.test_vision import answers, seeing
from tests.support import AWQ, edit_json
from tests.vision_models import greedy, picture

IMAGES = [picture(60, 170, 1), picture(400, 300, 2)]
TEXT = f"user\n{IMAGE_TOKEN}What is this? And how does it differ from{IMAGE_TOKEN}\n" + "Say it in a few words. " * 4
QUICK = ("qwen3_vl", "gemma3")


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    @cache
    def build(family):
        folder = tmp_path_factory.mktemp(family)
        return folder, *FAMILIES[family](folder)

    return build


def task_for(folder, images=IMAGES, tokens=6, text=TEXT):
    tokenizer = Tokenizer(folder)
    text = text.replace(IMAGE_TOKEN, image_marker(read_json(folder / "config.json"), tokenizer.token_name))
    return replace(seeing(tokenizer.encode_prompt(text), images, tokens), text=text)


def local(folder, **fields):
    return LocalEngine(folder, checked=False, **{"dtype": "float32", "session_len": 512} | fields)


@pytest.mark.parametrize(
    "family", [pytest.param(name, marks=[pytest.mark.slow] * (name not in QUICK)) for name in FAMILIES]
)
def test_two_images_match_transformers_in_small_steps_and_after_a_prefix_hit(built, family):
    folder, model, process = built(family)
    engine, task = local(folder, max_prefill_token_num=32, enable_prefix_caching=True), task_for(folder)
    inputs = process(task.text, IMAGES)
    tokens, logprobs = greedy(model, inputs, 6)
    assert engine.engine.runner.executor.admit(task).task.prompt == inputs["input_ids"][0].tolist()
    first, swapped = answers(engine, task, task_for(folder, [picture(60, 170, 3), IMAGES[1]]))
    assert first == (tokens, pytest.approx(logprobs, abs=2e-3)) != swapped
    (again,) = engine.run([task_for(folder)])
    assert again[0].cached_tokens > 0
    assert [each.logprobs[each.token] for each in again] == first[1]
    scored = Task(0, task.prompt + tokens, images=task.images, text=task.text, scored_from=len(task.prompt))
    if family != "internvl_large":  # its rotations depend on the prompt's length
        assert engine.run([scored])[0][-1].scores == pytest.approx(logprobs, abs=2e-3)
    assert not engine.notices


@pytest.mark.slow
def test_a_pipeline_marks_an_image_for_a_template_that_takes_only_strings(built):
    folder, model, process = built("internvl")
    inputs = process("<|im_start|>user\n<image>\nDescribe it.<|im_end|>\n<|im_start|>assistant\n", IMAGES[1:])
    with Pipeline(str(folder), device="cpu", dtype="float32", session_len=256, cache_max_entry_count=0.05) as pipe:
        response = pipe(("Describe it.", IMAGES[1]), max_new_tokens=4, ignore_eos=True)
        assert (response.input_token_len, response.token_ids) == (
            inputs["input_ids"].numel(),
            greedy(model, inputs, 4)[0],
        )
        for kind in ("audio", "video"):
            with pytest.raises(PromptError, match="Audio and video are not supported"):
                pipe([{"role": "user", "content": [{"type": kind, kind: "clip"}]}])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "large"), [("gemma3", "1.mlp.fc2.bias"), ("gemma4", "post_feedforward_layernorm.weight")]
)
def test_gemmas_tower_does_not_overflow_float16(built, tmp_path, family, large):
    folder = shutil.copytree(built(family)[0], tmp_path / "model")
    tensors = load_file(folder / "model.safetensors")
    scaled = {name: tensor * 1e6 for name, tensor in tensors.items() if "vision_tower" in name and name.endswith(large)}
    save_file(tensors | scaled, folder / "model.safetensors")
    exact = answers(local(folder), task_for(folder, tokens=1))
    with SimulatedCard(capability=(7, 5)).installed():
        half = answers(local(folder, device="cuda", kernels="torch", dtype="float16"), task_for(folder, tokens=1))
    assert scaled and half[0][1] == pytest.approx(exact[0][1], abs=0.05)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["internvl", "minicpmv", "mistral3"])
def test_a_lower_limit_on_pixels_saves_tokens(built, family):
    folder = built(family)[0]
    task = replace(task_for(folder, IMAGES[1:], text=IMAGE_TOKEN), image_sizes=[{"max_pixels": 56 * 42}])
    engine = local(folder)
    assert engine.engine.runner.executor.admit(task).task.prompt.count(512 if family == "mistral3" else 513) == 4
    assert len(engine.run([task])[0]) == 6


@pytest.mark.slow
def test_a_marker_or_an_image_token_in_the_text_fails_its_row(built):
    folder = built("internvl")[0]
    engine = local(folder).engine
    for extra in ("<image>", "<IMG_CONTEXT>"):
        with pytest.raises(RowFailed, match="2 images, but the model's image token 3 times"):
            engine.add(task_for(folder, text=TEXT + extra))


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3_5", "gemma3", "gemma4", "mistral3", "internvl", "minicpmv"])
def test_a_damaged_tower_is_refused_before_any_image(built, tmp_path, family):
    folder = shutil.copytree(built(family)[0], tmp_path / "model")
    tensors = load_file(folder / "model.safetensors")
    name = next(name for name in tensors if any(root in name for root in ("visual.", "vision_", "vpm.")))
    save_file({key: tensors[key] for key in tensors if key != name}, folder / "model.safetensors")
    with pytest.raises(ModelError, match="lacks the tensor .*" + name[-12:]):
        local(folder)


def test_a_checkpoint_without_its_tower_reads_only_text(built, tmp_path):
    folder = shutil.copytree(built("gemma3")[0], tmp_path / "model")
    assert choose_backend(folder, EngineConfig()).sees_images
    tensors = load_file(folder / "model.safetensors")
    save_file({name: tensors[name] for name in tensors if "language_model" in name}, folder / "model.safetensors")
    assert not choose_backend(folder, EngineConfig()).sees_images
    assert local(folder).score([1, 2, 3]) == local(built("gemma3")[0]).score([1, 2, 3])


@pytest.mark.slow
@pytest.mark.parametrize(("family", "prefix"), [("internvl", "language_model."), ("minicpmv", "llm.")])
def test_a_language_model_in_awq_under_a_tower_in_float(built, tmp_path, family, prefix):
    folder = shutil.copytree(built(family)[0], tmp_path / "model")
    tensors = {
        name: each for name, each in load_file(folder / "model.safetensors").items() if not name.startswith(prefix)
    }
    language = read_json(AWQ / "config.json") | {"vocab_size": 520, "head_dim": 64}
    if family == "internvl":  # its projector is half as wide as this language model
        tensors |= {
            name: each.repeat_interleave(2, 0)
            for name, each in tensors.items()
            if name.startswith(("mlp1.1", "mlp1.3"))
        }
        tensors["mlp1.3.weight"] = tensors["mlp1.3.weight"].repeat(1, 2)
        edit_json(folder / "config.json", llm_config=language)
    else:
        edit_json(folder / "config.json", **language | {"model_type": "minicpmv", "architectures": ["MiniCPMV"]})
    for name, each in load_file(AWQ / "model.safetensors").items():
        tensors[prefix + name] = torch.cat([each, each[:8]]) if "embed" in name or "lm_head" in name else each
    save_file(tensors, folder / "model.safetensors")
    engine = local(folder)
    first, second = answers(engine, *(task_for(folder, [picture(90, 70, seed)], text=IMAGE_TOKEN) for seed in (1, 2)))
    assert first != second and not engine.notices


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3_vl", "gemma3", "mistral3"])
def test_a_quantized_tower_gives_what_its_weights_give_in_float(built, tmp_path, family):
    packed, plain = (shutil.copytree(built(family)[0], tmp_path / name) for name in ("packed", "plain"))
    settings, packer = gptq({"bits": 4, "group_size": 16, "desc_act": True})
    floats = load_file(plain / "model.safetensors")
    tensors = dict(floats)
    for key in [key for key in floats if re.search(r"(visual|vision_tower)\..*(_proj|qkv|fc\d)\.weight", key)]:
        floats[key], own = packer(key, *tensors.pop(key).shape)
        tensors |= {key.removesuffix("weight") + ending: each.contiguous() for ending, each in own.items()}
    save_file(floats, plain / "model.safetensors")
    save_file(tensors, packed / "model.safetensors")
    edit_json(packed / "config.json", quantization_config=settings)
    engine = local(packed)
    ((tokens, logprobs),) = answers(local(plain), task_for(plain))
    assert len(tensors) > len(floats) and not engine.notices
    assert answers(engine, task_for(packed)) == [(tokens, pytest.approx(logprobs, abs=2e-3))]
