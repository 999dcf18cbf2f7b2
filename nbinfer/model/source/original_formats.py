"""Chat templates for the models that keep their conversation format in Python code, which is never run."""

from __future__ import annotations

import json
from typing import Any

ORIGINAL_LAYOUTS = ("internvl_chat", "internlmxcomposer2", "minicpmv")  # they tokenize a chat as any other text

_CHATML = "<|im_start|>%s\n"
# The system prompts that these models were trained with.
_INTERNVL_2 = (
    "你是由上海人工智能实验室联合商汤科技开发的书生多模态大模型\uff0c英文名叫InternVL, 是一个有用无害的人工智能助手。"
)
_INTERNVL_2_5 = (
    "你是书生·万象\uff0c英文名是InternVL\uff0c"
    "是由上海人工智能实验室、清华大学及多家合作单位联合开发的多模态大语言模型。"
)
_INTERNVL = {  # by config.json's `template`
    "Hermes-2": (_CHATML, "<|im_end|>", _INTERNVL_2),
    "internlm2-chat": (_CHATML, "<|im_end|>", _INTERNVL_2),
    "phi3-chat": ("<|%s|>\n", "<|end|>", _INTERNVL_2),
    "internvl2_5": (_CHATML, "<|im_end|>\n", _INTERNVL_2_5),
}
_XCOMPOSER_TURN = {"92543": "[UNUSED_TOKEN_146]", "92542": "[UNUSED_TOKEN_145]"}


def original_template(config: dict[str, Any], tokenizer_config: dict[str, Any]) -> str | None:
    """It writes no BOS token. The template in such a model's files is that of the language model it was made from."""
    if config.get("model_type") == "internvl_chat" and (known := _INTERNVL.get(str(config.get("template")))):
        return _template(*known)
    if config.get("model_type") == "internlmxcomposer2":
        renamed = tokenizer_config.get("added_tokens_decoder") or {}
        start, end = (renamed.get(number, {}).get("content", name) for number, name in _XCOMPOSER_TURN.items())
        return _template(start + "%s\n", end + "\n", "")
    return None


def _template(header: str, end: str, system: str) -> str:
    header, end, system = map(json.dumps, (header, end, system))
    return (
        "{% if " + system + " and messages[0].role != 'system' %}"
        "{{ (" + header + " % 'system') + " + system + " + " + end + " }}{% endif %}"
        "{% for message in messages %}{{ (" + header + " % message.role) + message.content + " + end + " }}{% endfor %}"
        "{% if add_generation_prompt %}{{ " + header + " % 'assistant' }}{% endif %}"
    )
