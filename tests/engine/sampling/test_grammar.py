import re

import pytest

from nbinfer.text.tokenizer import Tokenizer
from tests.engine.harness import LocalEngine, generation, random_ids, tiny_model

PATTERN = r"(ab[0-9] ){6}[^\n]{8}!"
FIELDS = {"response_format": {"type": "regex_schema", "regex_schema": PATTERN}, "do_sample": True, "top_k": 8}


@pytest.fixture(scope="module")
def padded(tmp_path_factory):
    """Its head has 128 rows that stand for no token."""
    folder = tmp_path_factory.mktemp("padded")
    tiny_model(folder, "llama", vocab_size=640)
    return folder


def answers(engine, prompts, outputs=None, **fields):
    outputs = outputs or [()] * len(prompts)
    tasks = [generation(prompt, 90, output, **FIELDS | fields) for prompt, output in zip(prompts, outputs, strict=True)]
    results = engine.run(tasks)
    assert {each[-1].finish_reason for each in results} == {"stop"}
    return [[*given, *(output.token for output in each)] for given, each in zip(outputs, results, strict=True)]


def test_every_way_to_an_answer_gives_the_same_text_tokens(padded):
    engine, prompts = LocalEngine(padded), [random_ids(6, seed) for seed in range(6)]
    plain = answers(engine, prompts)
    assert all(re.fullmatch(PATTERN, Tokenizer(padded).decode(tokens, skip_special_tokens=False)) for tokens in plain)
    assert answers(engine, prompts, logprobs=1) == plain  # through all the logits
    assert answers(engine, prompts, [tokens[: 3 + 4 * row] for row, tokens in enumerate(plain)]) == plain
    assert answers(LocalEngine(padded, speculative_tokens=4), prompts) == plain
    tempted = answers(engine, prompts, logit_bias=dict.fromkeys(map(str, range(509, 640)), 100))
    assert max(map(max, tempted)) < 509


def test_a_special_tokens_text_is_spelled_out_even_if_the_model_lacks_tokens(tmp_path):
    tiny_model(tmp_path, "llama", vocab_size=500)
    (outputs,) = LocalEngine(tmp_path).run([generation([1, 2], 40, choices=["<|im_start|>"])])
    tokens = [output.token for output in outputs]
    assert Tokenizer(tmp_path).decode(tokens, skip_special_tokens=True) == "<|im_start|>"
