"""A model's tokenizer, straight from its files: importing transformers would cost seconds."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import tokenizers

from nbinfer.model.files import read_json
from nbinfer.text.vocabularies import load_vocabulary

LONGEST_TOKEN = 256  # characters; more than in any known vocabulary
_SPECIAL_NAMES = ("bos_token", "eos_token", "pad_token", "unk_token")
_BOUNDARY = "\n"  # a word does not merge with it
_ADDED_OPTIONS = ("single_word", "lstrip", "rstrip", "normalized", "special")


class Tokenizer:
    def __init__(self, folder: Path, trust_remote_code: bool = False) -> None:
        self.config = read_json(folder / "special_tokens_map.json") | read_json(folder / "tokenizer_config.json")
        self._backend = load_vocabulary(folder, self.config, trust_remote_code)
        # A file saved after training or calibration may still cut or pad every prompt.
        self._backend.no_truncation()
        self._backend.no_padding()
        self.special_tokens = {name: text for name in _SPECIAL_NAMES if (text := _content(self.config.get(name)))}
        converted = not (folder / "tokenizer.json").exists()
        self._add_tokens(self.config.get("added_tokens_decoder") or (self._older_entries(folder) if converted else {}))
        self._added = {token.content: number for number, token in self._backend.get_added_tokens_decoder().items()}
        bos = self.token_id(self.special_tokens.get("bos_token", ""))
        usually = converted and (folder / "tokenizer.model").exists()  # as Llama's tokenizer does
        adds_bos = self.config.get("add_bos_token", usually) or self._backend.encode("").ids[:1] == [bos]
        self._start = [bos] if adds_bos and bos is not None else []
        self.end_ids = self._find_end_ids(folder)

    def encode(self, text: str) -> list[int]:
        return list(self._backend.encode(text, add_special_tokens=False).ids)

    def encode_prompt(self, text: str) -> list[int]:
        """With one BOS token if this tokenizer uses one, whether or not a template has written it."""
        ids = self.encode(text)
        return ids if ids[:1] == self._start else self._start + ids

    def encode_continuation(self, text: str) -> list[int]:
        """Without the space that some tokenizers put before a text."""
        before, ids = self.encode(_BOUNDARY), self.encode(_BOUNDARY + text)
        return ids[len(before) :] if ids[: len(before)] == before and ids != before else self.encode(text)

    def token_starts(self, text: str) -> list[int]:
        return [start for start, _ in self._backend.encode(text, add_special_tokens=False).offsets]

    def to_json(self) -> str:
        """As a tokenizer.json, whichever files it came from."""
        return str(self._backend.to_str())

    def decode(self, ids: Sequence[int], *, skip_special_tokens: bool) -> str:
        return str(self._backend.decode(ids, skip_special_tokens=skip_special_tokens))

    def token_id(self, token: str) -> int | None:
        number: int | None = self._backend.token_to_id(token)
        return number

    def token_name(self, number: int) -> str | None:
        """As the vocabulary spells it."""
        name: str | None = self._backend.id_to_token(number)
        return name

    def added_token_id(self, text: str) -> int | None:
        return self._added.get(text)

    def _add_tokens(self, entries: dict[str, dict[str, Any]]) -> None:
        """Where the vocabulary and the config disagree on a token, transformers follows the config."""
        known = {token.content: token for token in self._backend.get_added_tokens_decoder().values()}
        for _, entry in sorted(entries.items(), key=lambda item: int(item[0])):
            options = {name: entry[name] for name in _ADDED_OPTIONS if name in entry}
            token = known.get(entry["content"])
            if token is None or any(getattr(token, name) != value for name, value in options.items()):
                self._backend.add_tokens([tokenizers.AddedToken(entry["content"], **options)])

    def _older_entries(self, folder: Path) -> dict[str, dict[str, Any]]:
        """From before configs had `added_tokens_decoder`."""
        extra = self.config.get("additional_special_tokens") or self.config.get("extra_special_tokens") or []
        special = {*self.special_tokens.values(), *filter(None, map(_content, extra))}
        numbers = {text: self.token_id(text) for text in special} | read_json(folder / "added_tokens.json")
        return {
            str(number): {"content": text, "special": text in special, "normalized": False}
            for text, number in numbers.items()
            if number is not None
        }

    def _find_end_ids(self, folder: Path) -> set[int]:
        """Models often name different end tokens in different files, and each of them ends an answer."""
        ids = {self.token_id(self.special_tokens.get("eos_token", ""))}
        for name in ("generation_config.json", "config.json"):
            content = read_json(folder / name)
            for listed in (content.get("eos_token_id"), (content.get("text_config") or {}).get("eos_token_id")):
                ids.update(listed if isinstance(listed, list) else [listed])
        return {number for number in ids if isinstance(number, int) and number >= 0}


def _content(token: Any) -> str | None:
    text = token.get("content") if isinstance(token, dict) else token
    return text if isinstance(text, str) else None
