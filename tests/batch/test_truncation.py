"""truncate=True cuts only values, and only as far as an answer needs."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nbinfer import NbinferWarning, Pipeline
from nbinfer.batch import sources
from nbinfer.batch.template import Template, value_spans
from nbinfer.client.prompts import encode
from nbinfer.protocol.messages import Request
from nbinfer.text.tokenizer import Tokenizer
from nbinfer.text.truncation import fit
from tests.support import GPTQ
from tests.vision_models import picture, tiny_qwen

TOKENIZER = Tokenizer(GPTQ)
SESSION = 512  # of `pipe`
LONG = "long " * 600
TEXTS = st.builds(lambda text, repeats: f"x{text * repeats}", st.text("ab the\né😀語", max_size=60), st.integers(1, 9))
PARTS = [{"type": "text", "text": "EXAMPLE"}, {"type": "text", "text": "<{a}> {{RULE}}"}]
TEMPLATES = [
    "EXAMPLE\n<{a}> {{RULE}}|<{b}> END",
    [{"role": "system", "content": "EXAMPLE\n<{a}> {{RULE}}"}, {"role": "user", "content": "<{b}> END"}],
    [{"role": "user", "content": PARTS}, {"role": "assistant", "content": "<{b}> END"}],
]


def whole(request):
    return "|".join(message["content"] for message in request.messages)


def count(request):
    return len(TOKENIZER.encode(whole(request)))


def is_cut_from(part, value):
    return len(part) <= len(value) and any(
        value.startswith(part[:at]) and value.endswith(part[at:]) for at in range(len(part) + 1)
    )


@settings(derandomize=True, database=None, deadline=None, max_examples=100)
@given(st.sampled_from(TEMPLATES), TEXTS, TEXTS, st.integers(1, 40))
def test_only_values_are_cut_and_the_longest_first(template, a, b, room):
    (prompt,) = sources.read([{"a": a, "b": b}], Template(template)).prompts
    fields = encode(prompt, templated=True)
    request = Request(0, truncate_for=room, cuttable=value_spans(prompt, fields), **fields)
    cut = fit(request, 160, count, TOKENIZER)
    first, second = whole(cut).removeprefix("EXAMPLE\n<").removesuffix("> END").split("> {RULE}|<")
    assert is_cut_from(first, a) and is_cut_from(second, b)
    assert cut == request if count(request) <= 160 - room else 160 - room - 16 <= count(cut) <= 160 - room
    assert all(kept == value for kept, value in ((first, a), (second, b)) if len(TOKENIZER.encode(value)) < 30)


def ends_after(length):
    """A logits processor for answers of this length."""
    end, made = min(TOKENIZER.end_ids), []

    def end_there(ids, logits):
        made.append(None)
        logits[end if len(made) > length else 7] += 1000
        return logits

    return {"logits_processors": [end_there]}


def prompt_of(pipe, data, template, **fields):
    """As the engine got it."""

    def tell(ids, logits):
        raise ValueError(ids.tolist())

    with pytest.warns(NbinferWarning, match="1 of 1 row failed"):
        (answer,) = pipe.map(data, template, truncate=True, logits_processors=[tell], **fields)
    ids = answer.error.partition("[")[2].partition("]")[0]
    return TOKENIZER.decode([int(each) for each in ids.split(",")], skip_special_tokens=False)


def test_the_template_stays_even_where_it_is_longer_than_the_value(pipe):
    example = "Example: " + "word " * 110 + "\nNow summarise the next one.\n"
    seen = prompt_of(pipe, [f"START {LONG}STOP"], example + "{text}\nSummary:")
    assert f"{example}START long" in seen and "long STOP\nSummary:" in seen
    with pytest.warns(NbinferWarning, match="too long"):
        assert pipe.map(["a"], LONG + "{text}", truncate=True)[0].error_code == "context_length_exceeded"


@pytest.mark.parametrize("fields", [ends_after(5), {"choices": ["yes", "no"]}, {"max_new_tokens": 6}])
def test_a_prompt_that_fits_with_its_answer_is_untouched(pipe, fields):
    prompt = [5] * (SESSION - 6)
    (answer,) = pipe.map([prompt], truncate=True, **fields)
    assert not answer.truncated and answer == pipe(prompt, **fields)


def test_the_cut_follows_the_answer(pipe):
    def room(rows, template=None, **fields):
        (answer,) = pipe.map(rows, template, truncate=True, **fields)
        assert answer.truncated
        return SESSION - answer.input_token_len, answer.generate_token_len, answer.finish_reason

    too_long, nearly = [[5] * 600], [[5] * (SESSION - 2)]
    for rows in (too_long, nearly):
        assert room(rows, choices=["yes", "no"])[::2] == (5, "stop")
        assert room(rows, **ends_after(10)) == (32, 10, "stop")
        assert room(rows, **ends_after(40)) == (64, 40, "stop")
        assert room(rows, max_new_tokens=50, **ends_after(99)) == (50, 50, "length")
    assert room(too_long, max_new_tokens=None, ignore_eos=True) == (256, 256, "length")
    assert 5 <= room([LONG * 100], "Say: {text}", choices=["yes", "no"], n=2, do_sample=True)[0] <= 7


def test_a_cut_answer_is_kept_only_for_the_same_values(pipe, tmp_path):
    def tokens_for(row, template):
        before = pipe.status().tokens_generated
        pipe.map([row], template, truncate=True, checkpoint=tmp_path / "run.db", max_new_tokens=3, ignore_eos=True)
        return pipe.status().tokens_generated - before

    assert [tokens_for(f"Rule {LONG}", "{a}"), tokens_for(f"Rule {LONG}", "{a}"), tokens_for(LONG, "Rule {a}")] == [
        3,
        0,
        3,
    ]


@pytest.mark.slow
def test_images_count(tmp_path):
    fields = {"truncate": True, "max_new_tokens": 8, **ends_after(99)}
    tiny_qwen(tmp_path)
    with Pipeline(tmp_path, device="cpu", session_len=200) as pipe:
        image = picture(112, 112)
        free = 200 - pipe(("Say x", image), max_new_tokens=1).input_token_len
        texts = ["x", "x" * (free - 2), "x" * (free + 5), LONG]
        rows = [{"text": text, "image": image} for text in texts]
        answers = pipe.map(rows, ("Say {text}", "{image}"), **fields)
    assert [(each.truncated, each.generate_token_len) for each in answers] == [(False, 8)] + [(True, 8)] * 3
    assert all(190 <= each.input_token_len <= 192 for each in answers[1:])
