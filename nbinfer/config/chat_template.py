"""Settings that change or replace a model's chat template."""

from __future__ import annotations

import json
import os
from dataclasses import asdict, dataclass
from pathlib import Path

from nbinfer.config.checked import TEXT, WORD, ValidatedConfig, list_of, one_of, optional, setting
from nbinfer.errors import ConfigError

MARKERS = ("system", "eosys", "user", "eoh", "assistant", "eoa", "tool", "eotool", "separator")


@dataclass
class ChatTemplateConfig(ValidatedConfig):
    """`meta_instruction` is a default system prompt. Any of the markers replaces the model's own template."""

    model_name: str = setting("hf", WORD)
    model_path: str | None = setting(None, optional(TEXT))
    system: str | None = setting(None, optional(TEXT))
    meta_instruction: str | None = setting(None, optional(TEXT))
    eosys: str | None = setting(None, optional(TEXT))
    user: str | None = setting(None, optional(TEXT))
    eoh: str | None = setting(None, optional(TEXT))
    assistant: str | None = setting(None, optional(TEXT))
    eoa: str | None = setting(None, optional(TEXT))
    tool: str | None = setting(None, optional(TEXT))
    eotool: str | None = setting(None, optional(TEXT))
    separator: str | None = setting(None, optional(TEXT))
    capability: str | None = setting(None, optional(one_of("chat", "completion")))
    stop_words: list[str] | None = setting(None, optional(list_of(WORD)))

    @classmethod
    def from_json(cls, file_or_string: str | os.PathLike[str]) -> ChatTemplateConfig:
        source = os.fspath(file_or_string)
        try:
            return cls(**json.loads(source if source.lstrip().startswith("{") else Path(source).read_bytes()))
        except ConfigError:
            raise
        except (OSError, TypeError, ValueError) as error:
            raise ConfigError(f"Expected a JSON object, or a file that holds one: {error}") from None

    def to_json(self, file_path: str | os.PathLike[str] | None = None) -> str:
        text = json.dumps(asdict(self), ensure_ascii=False, indent=2)
        if file_path is not None:
            Path(file_path).write_text(text, encoding="utf-8")
        return text
