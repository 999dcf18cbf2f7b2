"""Tokenizing, templates, and turning tokens into text as they come."""

from functools import partial

import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st

from nbinfer import ChatTemplateConfig, ConfigError, PromptError
from nbinfer.text.stream import TextStream
from nbinfer.text.template import ChatTemplate
from nbinfer.text.tokenizer import Tokenizer
from tests.support import GPTQ, edit_json

TOKENIZER = Tokenizer(GPTQ)
DECODE = partial(TOKENIZER.decode, skip_special_tokens=True)
HI = [{"role": "user", "content": "Hi"}]
seeded = settings(derandomize=True, deadline=None, max_examples=200, database=None)


def stream_of(tokens, stream):
    pieces = []
    for token in tokens:
        pieces.append(stream.push(token))
        if stream.stopped:
            return pieces
    return [*pieces, stream.flush()]


@seeded
@given(st.lists(st.integers(0, 511), max_size=40))
def test_any_tokens_stream_to_their_decoded_text(tokens):
    pieces = stream_of(tokens, TextStream(DECODE))
    assert "".join(piece.text for piece in pieces) == DECODE(tokens)
    assert sum(piece.tokens for piece in pieces) == len(tokens)


@seeded
@given(
    st.text("ab the\né😀語", max_size=30),
    st.lists(st.text("ab h\né😀", min_size=1, max_size=3), max_size=2),
    st.booleans(),
)
def test_text_ends_at_the_first_stop_string_and_no_character_is_split(text, stops, keep):
    tokens = TOKENIZER.encode(text)
    ends = sorted((text.find(stop) + len(stop), text.find(stop)) for stop in stops if stop in text)
    expected = text[: ends[0][0 if keep else 1]] if ends else text
    pieces = stream_of(tokens, TextStream(DECODE, stop_strings=stops, keep_stop=keep))
    assert "".join(piece.text for piece in pieces) == expected
    assert DECODE(tokens[: sum(piece.tokens for piece in pieces)]).startswith(expected)
    # A new stream, fed what was released, goes on in the same way.
    half = pieces[: len(pieces) // 2]
    released = sum(piece.tokens for piece in half)
    resumed = TextStream(DECODE, stop_strings=stops, keep_stop=keep)
    resumed.skip(tokens[:released])
    assert "".join(piece.text for piece in half + stream_of(tokens[released:], resumed)) == expected


def test_a_tokenizer_that_drops_a_leading_space_keeps_it_within_and_after_a_text():
    vocabulary = {"<s>": 0, "▁Hello": 1, "▁world": 2, "<0xC3>": 3, "<0xA9>": 4}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], byte_fallback=True))
    backend.add_special_tokens(["<s>"])
    steps = tokenizers.decoders
    backend.decoder = steps.Sequence([steps.Replace("▁", " "), steps.ByteFallback(), steps.Fuse(), steps.Strip(" ", 1)])
    texts = [piece.text for piece in stream_of([1, 0, 2, 3, 4, 2], TextStream(backend.decode))]
    assert texts == ["Hello", "", " world", "", "é", " world", ""]
    assert TextStream(backend.decode, context=[1]).push(2).text == " world"


def test_end_tokens_come_from_every_file(model_copy):
    edit_json(model_copy / "config.json", eos_token_id=7)
    edit_json(model_copy / "tokenizer_config.json", eos_token={"content": "<|im_start|>"})
    assert Tokenizer(model_copy).end_ids == {7, 509, 510, 511}


def test_a_saved_truncation_is_not_applied_and_bos_comes_once(model_copy):
    truncation = {"direction": "Right", "max_length": 2, "strategy": "LongestFirst", "stride": 0}
    edit_json(model_copy / "tokenizer.json", truncation=truncation)
    edit_json(model_copy / "tokenizer_config.json", bos_token="<|endoftext|>", add_bos_token=True)
    expected = [509, *TOKENIZER.encode("one two three")]
    for text in ("one two three", "<|endoftext|>one two three"):
        assert Tokenizer(model_copy).encode_prompt(text) == expected


def render(folder, messages, variables=None, **fields):
    return ChatTemplate(folder, Tokenizer(folder), ChatTemplateConfig(**fields)).render(messages, variables or {}).text


def test_a_template_renders_as_in_transformers(model_copy):
    from transformers import AutoTokenizer

    (model_copy / "chat_template.jinja").write_text(
        "{% if tools %}\n  {{ tools | tojson(indent=1) }}\n{% endif %}\n{% for m in messages %}\n"
        "  {% if m.role == 'tool' %}{% continue %}{% endif %}\n"
        "[{{ m.role }}]{% generation %}{{ m.content | trim }}{% endgeneration %}{{ eos_token }}\n{% endfor %}\n"
        "{% if add_generation_prompt %}[assistant]{{ '' if enable_thinking else '<none>' }}{% endif %}"
    )
    theirs = partial(AutoTokenizer.from_pretrained(model_copy).apply_chat_template, tokenize=False)
    messages = [{"role": "system", "content": " <b> "}, {"role": "tool", "content": "x"}, *HI]
    variables = {"tools": [{"name": "é<", "a": 1}], "enable_thinking": False}
    assert render(model_copy, messages, variables) == theirs(messages, add_generation_prompt=True, **variables)
    begun = [*HI, {"role": "assistant", "content": "Well,"}]
    assert render(model_copy, begun) == theirs(begun, continue_final_message=True)


@pytest.mark.parametrize("source", ["{{ raise_exception('no system role') }}", "{{ ''.__class__.__mro__[1] }}"])
def test_a_template_that_refuses_or_leaves_its_sandbox_fails_the_prompt(model_copy, source):
    edit_json(model_copy / "tokenizer_config.json", chat_template=source)
    with pytest.raises(PromptError, match=r"no system role|unsafe"):
        render(model_copy, HI)


def test_lmdeploys_template_settings():
    assert render(GPTQ, HI, meta_instruction="Be brief").startswith("<|im_start|>system\nBe brief<|im_end|>")
    assert render(GPTQ, HI, capability="completion") == "Hi"
    markers = {"system": "S:", "eosys": ";", "user": "U:", "eoh": ".", "assistant": "A:", "eoa": "!", "separator": "|"}
    talk = [*HI, {"role": "assistant", "content": "Yo"}, *HI]
    assert render(GPTQ, talk, meta_instruction="m", **markers) == "S:m;U:Hi.A:Yo!|U:Hi.A:"
    with pytest.raises(ConfigError, match="`user` and `assistant`"):
        render(GPTQ, HI, system="You are kind")


def test_a_model_without_a_template_gets_plain_text_and_a_notice(model_copy):
    edit_json(model_copy / "tokenizer_config.json", chat_template=None)
    template = ChatTemplate(model_copy, Tokenizer(model_copy), ChatTemplateConfig())
    assert template.render(HI, {}).text == "Hi"
    assert "no chat template" in template.notices[0]


def test_the_token_that_ends_a_turn_stops_an_answer_even_if_no_file_lists_it(model_copy):
    for name in ("config.json", "generation_config.json"):
        edit_json(model_copy / name, eos_token_id=509)
    edit_json(model_copy / "tokenizer_config.json", eos_token="<|endoftext|>")
    assert ChatTemplate(model_copy, Tokenizer(model_copy), ChatTemplateConfig()).stop_words == ["<|im_end|>"]
