"""Finds the kinds of prompt that now get other tokens than under version 1 of the checkpoint keys, and so new keys."""

from __future__ import annotations

from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from nbinfer.errors import PromptError
from nbinfer.model.source.chat_format import token_text
from nbinfer.model.source.files import read_json

if TYPE_CHECKING:
    from nbinfer.text.template import ChatTemplate
    from nbinfer.text.tokenizer import Tokenizer


def revised_prompts(folder: Path, tokenizer: Tokenizer, template: ChatTemplate, sees_images: bool) -> list[str]:
    """Version 1 knew four named tokens, and gave every prompt one BOS if the config or the tokenizer had it."""
    config = read_json(folder / "special_tokens_map.json") | read_json(folder / "tokenizer_config.json")
    known = {name: token_text(config.get(name)) for name in ("bos_token", "eos_token", "pad_token", "unk_token")}
    bos = tokenizer.token_id(known["bos_token"] or "")
    usually = (folder / "tokenizer.model").exists() and not (folder / "tokenizer.json").exists()
    start = [bos] if bos is not None and (config.get("add_bos_token", usually) or tokenizer.prefix[:1] == [bos]) else []
    text = chats = tokenizer.is_respaced or (tokenizer.prefix, tokenizer.suffix) != (start, [])
    if template.is_jinja:
        with suppress(PromptError):
            if not sees_images:
                first = tokenizer.encode(template.render([{"role": "user", "content": "?"}], {}).text)[: len(start)]
                chats = tokenizer.is_respaced or first != start
        chats |= any(known.get(name) != template.tokens.get(name) for name in template.variables if "_token" in name)
    return ["text"] * text + ["messages"] * chats
