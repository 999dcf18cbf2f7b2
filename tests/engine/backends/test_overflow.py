"""A key or value that the cache cannot hold fails its request, and is never stored as some other number."""

import pytest
import torch
from safetensors.torch import load_file, save_file

from nbinfer.protocol.messages import Task
from tests.engine.harness import LocalEngine, generation, random_ids, tiny_model


@pytest.fixture(scope="module", params=["k_proj", "v_proj"])
def huge(request, tmp_path_factory):
    """One channel of one head is beyond float16, for token 7 alone."""
    tiny_model(folder := tmp_path_factory.mktemp("huge"), "llama")
    tensors = load_file(folder / "model.safetensors")
    tensors["model.embed_tokens.weight"][:, 0] = 0
    tensors["model.embed_tokens.weight"][7, 0] = 1
    tensors[f"model.layers.0.self_attn.{request.param}.weight"][15, 0] = -30_000
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


@pytest.mark.parametrize("kernels", ["cpu", "torch", "reference"])
@pytest.mark.parametrize(
    ("dtype", "bits", "fails"), [("auto", 0, True), ("auto", 4, True), ("bfloat16", 8, True), ("bfloat16", 0, False)]
)
def test_only_the_request_that_overflows_fails(huge, kernels, dtype, bits, fails):
    engine = LocalEngine(huge, checked=False, kernels=kernels, dtype=dtype, quant_policy=bits)
    sound = [token + 8 for token in random_ids(70)]
    spoiled = [*sound[:40], 7, *sound[41:]]
    tasks = [generation(spoiled, 2), generation(sound, 2), Task(-1, spoiled, max_length=70)]
    codes = [outputs[-1].failure and outputs[-1].failure.code for outputs in engine.run(tasks)]
    assert codes == (["invalid_logits", None, "invalid_logits"] if fails else [None] * 3)


@torch.inference_mode()
def test_a_failed_request_leaves_no_page_for_later_prompts(huge):
    engine, prompt = LocalEngine(huge), [7] * 70
    for _ in range(2):
        sequence = engine.engine.add(generation(prompt, 1))
        assert engine.engine.step().outputs[0].failure and sequence.cached_tokens == 0
