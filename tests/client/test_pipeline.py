"""The public interface, on a real supervisor and engine."""

import asyncio
import math
import random
import signal
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
import pandas as pd
import pytest
import torch

from nbinfer import ConfigError, GenerationConfig, NbinferError, NbinferWarning, Pipeline, Response
from nbinfer.text.tokenizer import Tokenizer
from tests.support import AWQ, GPTQ, SAMPLED, expected_cases, paced, token_ids, wait_until

TOKENIZER = Tokenizer(GPTQ)
SHORT = GenerationConfig(max_new_tokens=12, **SAMPLED)


def encode(text):
    return TOKENIZER.encode(text)


def says(text):
    """Settings that force `text` after the prompt [1]."""
    tokens = encode(text)

    def force(input_ids, logits):
        return logits.fill_(-math.inf).index_fill_(0, input_ids.new_tensor([tokens[len(input_ids) - 1]]), 0)

    return {"logits_processors": [force], "max_new_tokens": len(tokens)}


@pytest.mark.parametrize("folder", [GPTQ, AWQ], ids=lambda path: path.name)
def test_the_exact_mode_matches_the_reference(folder):
    cases = expected_cases(folder)
    with Pipeline(folder, dtype="float32", device="cpu") as pipe:
        for case in cases:
            assert pipe.score(case["input_ids"]) == pytest.approx(case["logprobs"], abs=0.002)
        prompts = [case["input_ids"] for case in cases]
        assert token_ids(pipe(prompts, max_new_tokens=16)) == [case["greedy"] for case in cases]
        assert pipe.get_ppl(prompts) == pytest.approx([-np.mean(case["logprobs"]) for case in cases], abs=1e-4)
        assert pipe.get_ppl(prompts[0]) == pipe.get_ppl(prompts)[:1]
        unfinished = pipe.submit("Hi", logits_processors=[paced(0.05)], ignore_eos=True)
    assert unfinished.result().finish_reason == "abort"
    assert pipe.status().state == "closed"
    with pytest.raises(NbinferError, match="closed"):
        pipe("Hi")


def test_status_and_the_settings_in_force(pipe):
    before = pipe.status()
    pipe("Hi", SHORT)
    status, config = pipe.status(), pipe.backend_config
    assert (status.state, status.backend, status.restarts) == ("ready", "native", 0)
    assert "C kernels" in status.kernels and "reference" not in status.kernels
    assert status.tokens_generated == before.tokens_generated + 12
    assert status.kv_bytes_per_token == 2 * 2 * 76  # layers, KV heads, and 64 + 12 bytes for a key and a value
    assert (config.device, config.dtype, config.kernels, config.max_batch_size) == ("cpu", "float16", "cpu", 64)


def test_every_shape_of_prompt(pipe):
    templated = "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"
    ids, messages = encode(templated), [{"role": "user", "content": "Hi"}]
    expected = pipe("Hi", SHORT)
    assert isinstance(expected, Response)
    assert (expected.input_token_len, expected.generate_token_len, expected.finish_reason) == (len(ids), 12, "length")
    assert expected.text == TOKENIZER.decode(expected.token_ids, skip_special_tokens=True)
    parts = [{"role": "user", "content": [{"type": "text", "text": "Hi"}]}]
    for prompt in (messages, parts, ids, np.array(ids), torch.tensor(ids), np.str_("Hi")):
        assert pipe(prompt, SHORT) == expected
    assert pipe(templated, SHORT, do_preprocess=False) == expected
    column = pd.Series(["Hi", "Hi"], index=[5, 3])
    for batch in (["Hi", messages], column, column.to_numpy(), np.array([ids, ids]), iter(["Hi", ids])):
        responses = pipe(batch, SHORT)
        assert token_ids(responses) == [expected.token_ids] * 2
        assert [response.index for response in responses] == [0, 1]
    assert pipe(["Hi"], SHORT) == [expected]
    assert pipe([]) == list(pipe.stream_infer([])) == pipe.get_ppl([]) == []


def test_a_config_for_each_prompt_with_keywords_on_top(pipe):
    configs = [GenerationConfig(max_new_tokens=count) for count in (3, 5)]
    assert [response.generate_token_len for response in pipe(["a", "b"], configs, ignore_eos=True)] == [3, 5]
    assert not configs[0].ignore_eos
    with pytest.raises(ConfigError, match="3 prompts but 2 configs"):
        pipe(["a", "b", "c"], configs)


def test_seeds_and_samples(pipe):
    fresh = token_ids(pipe(["Hi"] * 4, SHORT, random_seed=None, temperature=2))
    assert len(set(map(tuple, fresh))) == 4
    response = pipe("Hi", SHORT, n=3, temperature=2)
    assert response.token_ids == response.samples[0].token_ids == pipe("Hi", SHORT, temperature=2).token_ids
    assert len({tuple(sample.token_ids) for sample in response.samples}) == 3
    assert pipe("Hi", SHORT, n=3, temperature=2) == response


def test_chunks_add_up_to_the_answers(pipe):
    config = GenerationConfig(max_new_tokens=40, logprobs=2, **SAMPLED)
    answers = [Response("", 0, 0), Response("", 0, 0)]
    for chunk in pipe.stream_infer(["Hi", "Ho"], config):
        assert answers[chunk.index].finish_reason is None
        assert not (chunk.finish_reason and chunk.text)
        answers[chunk.index].extend(chunk)
    assert answers == pipe(["Hi", "Ho"], config) == list(pipe.stream_infer(["Hi", "Ho"], config, stream_response=False))
    assert [chunk.text for chunk in pipe.stream_infer([1], **says("😀é"))] == ["😀", "é", ""]


@pytest.mark.parametrize(
    ("text", "fields", "expected", "reason"),
    [
        ("one<|im_end|>two", {}, "one", "stop"),
        ("one<|endoftext|>two", {}, "one", "stop"),
        ("one<|im_end|>two", {"ignore_eos": True}, "onetwo", "length"),
        ("one<|im_end|>two", {"ignore_eos": True, "skip_special_tokens": False}, "one<|im_end|>two", "length"),
        ("one<|im_start|>two", {"stop_words": ["<|im_start|>"]}, "one", "stop"),
        ("one two three four", {"stop_words": ["four", "o thr"]}, "one tw", "stop"),
        ("one two three", {"stop_words": ["o thr"], "include_stop_str_in_output": True}, "one two thr", "stop"),
        ("one two", {"stop_words": ["two three"]}, "one two", "length"),
        ("1;2;3;4", {"stop_words": [";"], "min_new_tokens": 3}, "1;2", "stop"),
        ("1234", {"stop_token_ids": encode("3")}, "12", "stop"),
        ("1234", {"stop_token_ids": encode("3"), "include_stop_str_in_output": True}, "123", "stop"),
        ("0121212129", {"repetition_ngram_size": 2, "repetition_ngram_threshold": 3}, "0121212", "stop"),
    ],
)
def test_what_ends_an_answer(pipe, text, fields, expected, reason):
    response = pipe([1], logprobs=0, **says(text), **fields)
    assert (response.text, response.finish_reason) == (expected, reason)
    assert response.generate_token_len == len(response.token_ids) == len(response.logprobs)


def test_the_context_ends_an_answer(pipe):
    response = pipe([1] * 505, max_new_tokens=None, ignore_eos=True)
    assert (response.generate_token_len, response.finish_reason) == (7, "length")


def test_bans_minimum_length_and_penalty(pipe):
    def prefers(*tokens):
        def rank(input_ids, logits):
            logits[:] = 0
            logits[list(tokens)] = logits.new_tensor([10.0, 9.0, 8.0][: len(tokens)])
            return logits

        return {"logits_processors": [rank], "max_new_tokens": 4}

    one, two = encode("12")
    assert pipe([1], **prefers(511, one), min_new_tokens=2).text == "11"
    assert pipe([1], **prefers(one, two), bad_token_ids=[one]).text == "2222"
    assert pipe([1], **prefers(one, two), bad_words=["11"]).text == "1212"
    assert pipe([1], **prefers(one, two), repetition_penalty=2).text == "1211"
    assert pipe([one], **prefers(one, two), repetition_penalty=2).text == "2111"


def test_logprobs_are_the_models_own_and_equal_its_scores(pipe):
    prompt = list(range(40))
    response = pipe(prompt, SHORT, logprobs=3, temperature=2, max_new_tokens=40)
    chosen = [entry[token] for entry, token in zip(response.logprobs, response.token_ids, strict=True)]
    assert chosen == pytest.approx(pipe.score(prompt + response.token_ids)[39:], abs=1e-5)
    assert {len(entry) for entry in response.logprobs} == {3, 4}
    assert pipe.score("Hello there") == pipe.score(encode("Hello there"))
    assert pipe.score([5]) == []


def test_a_shared_prefix_is_reused(pipe):
    prompt = list(range(100, 200))
    first, second = pipe(prompt, SHORT), pipe(prompt, SHORT)
    assert (first.cached_tokens, second.cached_tokens) == (0, 96)
    assert first.token_ids == second.token_ids


def test_a_processor_from_a_module_on_the_clients_path(pipe, tmp_path, monkeypatch):
    (tmp_path / "my_rules.py").write_text("def seven(ids, logits):\n    logits[7] = 1e4\n    return logits.numpy()\n")
    monkeypatch.syspath_prepend(tmp_path)
    import my_rules

    assert pipe("Hi", logits_processors=[my_rules.seven], max_new_tokens=2).token_ids == [7, 7]


def test_chat_keeps_the_conversation(pipe):
    session = pipe.chat("Hi", gen_config=SHORT)
    first = session.response.text
    streamed = "".join(chunk.text for chunk in pipe.chat("More", session, SHORT, stream_response=True))
    turns = zip(["user", "assistant", "user"], ["Hi", first, "More"], strict=True)
    assert streamed == pipe([{"role": role, "content": text} for role, text in turns], SHORT).text
    assert session.history == [("Hi", first), ("More", streamed)]
    with pipe.session(SHORT) as other:
        assert other("Hi").text == first


def test_a_job_can_be_watched_and_cancelled(pipe):
    job = pipe.submit(["a", "b"], [SHORT, GenerationConfig(logits_processors=[paced(0.05)], ignore_eos=True)])
    wait_until(lambda: job.responses[0].finish_reason)
    with pytest.raises(TimeoutError):
        job.result(timeout=0.01)
    assert not job.done()
    assert job is pipe.last_job is pipe.jobs[-1]
    job.cancel()
    assert [response.finish_reason for response in job.result()] == ["length", "abort"]
    assert job.result()[1].token_ids


def test_a_bad_row_of_a_streamed_batch_gets_one_closing_chunk(pipe):
    with pytest.warns(NbinferWarning, match="1 of 2 rows failed"):
        chunks = list(pipe.stream_infer(["Hi", None], max_new_tokens=2))
    assert [(chunk.finish_reason, chunk.error_code) for chunk in chunks if chunk.index] == [
        ("error", "invalid_request")
    ]
    assert chunks[-1].finish_reason == "length"


def test_a_dropped_stream_is_cancelled(pipe):
    next(pipe.stream_infer("a", logits_processors=[paced(0.05)], ignore_eos=True))
    assert pipe.last_job.result().finish_reason == "abort"


@pytest.mark.slow
def test_a_short_call_does_not_wait_for_a_long_batch(pipe):
    long = pipe.submit(["a"] * 20_000, SHORT)
    pipe("b", SHORT)
    assert sum(response.finish_reason is None for response in long.responses) > 15_000
    long.cancel()


def test_threads_and_await_get_their_own_answers(pipe):
    prompts = [f"prompt {number}" for number in range(24)]
    expected = token_ids(pipe(prompts, SHORT))
    with ThreadPoolExecutor(8) as pool:
        assert token_ids(pool.map(lambda prompt: pipe(prompt, SHORT), prompts)) == expected

    async def gather():
        return await asyncio.gather(*(pipe.submit(prompt, SHORT) for prompt in prompts))

    assert token_ids(asyncio.run(gather())) == expected


@pytest.mark.slow
def test_no_message_is_lost_in_a_large_batch(pipe):
    responses = pipe([[1 + row % 400] for row in range(5000)], max_new_tokens=1, ignore_eos=True)
    assert token_ids(responses) == (token_ids(responses[:400]) * 13)[:5000]
    assert all(response.generate_token_len == 1 for response in responses)


@pytest.mark.parametrize(
    ("fields", "notice"),
    [({"min_p": 0.2}, "no effect: min_p"), ({"enable_thinking": False}, "enable_thinking has no effect")],
)
def test_a_setting_without_effect_is_mentioned_once(pipe, fields, notice):
    with pytest.warns(NbinferWarning, match=notice) as caught:
        pipe("Hi", max_new_tokens=1, **fields)
    assert caught[0].filename == __file__
    with warnings.catch_warnings(action="error"):
        pipe("Hi", max_new_tokens=1, **fields)


@pytest.mark.slow
def test_interrupts_at_any_line_of_a_wait_leave_the_pipeline_usable(pipe):
    def interrupt(number, frame):
        raise KeyboardInterrupt

    dice, previous = random.Random(0), signal.signal(signal.SIGALRM, interrupt)
    try:
        for _ in range(200):
            job = pipe.submit("a", max_new_tokens=2, ignore_eos=True)
            with suppress(KeyboardInterrupt):
                # It repeats, since Python drops an interrupt that lands in a callback of the garbage collector.
                signal.setitimer(signal.ITIMER_REAL, dice.uniform(1e-5, 2e-3), 2)
                while True:
                    job.done(), job.responses, pipe.status()
                    with suppress(TimeoutError):
                        job.result(timeout=1e-6)
            signal.setitimer(signal.ITIMER_REAL, 0)
            assert job.result(timeout=60).finish_reason == "length"
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)
