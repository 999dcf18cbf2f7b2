"""Models whose conversation format is in their Python code."""

import re

import pytest

from nbinfer.config.chat_template import ChatTemplateConfig
from nbinfer.text.template import ChatTemplate
from nbinfer.text.tokenizer import Tokenizer
from tests.support import edit_json

CHAT = [{"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}, {"role": "user", "content": "R"}]


def template_of(folder, **config):
    edit_json(folder / "config.json", **config)
    return ChatTemplate(folder, Tokenizer(folder), ChatTemplateConfig())


@pytest.mark.parametrize(
    ("name", "header", "end"),
    [
        ("internlm2-chat", "<|im_start|>{}\n", "<|im_end|>"),
        ("internvl2_5", "<|im_start|>{}\n", "<|im_end|>\n"),
        ("phi3-chat", "<|{}|>\n", "<|end|>"),
    ],
)
def test_internvl_chats_in_the_format_that_its_config_names(model_copy, name, header, end):
    edit_json(model_copy / "tokenizer_config.json", chat_template="{{ tools | length }} of the language model's")
    template = template_of(model_copy, model_type="internvl_chat", template=name)
    chat = [{"role": "system", "content": "S"}, *CHAT]
    expected = "".join(header.format(each["role"]) + each["content"] + end for each in chat)
    assert template.render(chat, {}).text == expected + header.format("assistant")
    assert re.sub("你是.*InternVL.*。", "S", template.render(CHAT, {}).text) == template.render(chat, {}).text
    assert template.render(CHAT, {"tools": [{}]}).text == "1 of the language model's"


@pytest.mark.parametrize("is_renamed", [False, True])
def test_xcomposer_marks_turns_with_two_tokens_under_either_of_their_names(model_copy, is_renamed):
    start, end = ("<go>", "<halt>") if is_renamed else ("[UNUSED_TOKEN_146]", "[UNUSED_TOKEN_145]")
    added = {"92543": {"content": start}, "92542": {"content": end}} if is_renamed else {"600": {"content": end}}
    edit_json(model_copy / "tokenizer_config.json", added_tokens_decoder=added)
    template = template_of(model_copy, model_type="internlmxcomposer2")
    assert template.render(CHAT[:1], {}).text == f"{start}user\nQ{end}\n{start}assistant\n"
    assert template.stop_words == [end]
