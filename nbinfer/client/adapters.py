"""From what the user calls an adapter to what requests carry."""

from __future__ import annotations

import difflib
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from nbinfer.client.prompts import split_batch
from nbinfer.config.engine import EngineConfig
from nbinfer.errors import ConfigError, ModelError
from nbinfer.model import adapter
from nbinfer.model.adapter_tensors import read_adapter, require_switchable
from nbinfer.model.source import hub
from nbinfer.model.source.chat_format import adapter_format, named_tokens, read_tokenizer_config
from nbinfer.model.source.files import read_json
from nbinfer.protocol.messages import Adapter


def find_adapter(
    place: str | os.PathLike[str], download_dir: str | None, notify: Callable[[str], None] = lambda text: None
) -> Adapter:
    """Raises ModelError for all that is wrong with it, short of belonging to another model."""
    folder = hub.fetch_adapter(hub.locate(place), download_dir, notify)
    require_switchable(folder, read_adapter(folder))
    found = adapter.identify(folder)
    if found.template:
        adapter_format(found)  # caches its chat template, in case the folder is rewritten
    return found


def find_adapters(config: EngineConfig, notify: Callable[[str], None] = lambda text: None) -> dict[str, Adapter]:
    places = config.adapters or {}
    with hub.waiting_once():
        return {name: find_adapter(place, config.download_dir, notify) for name, place in places.items()}


def check_added_tokens(folder: Path, model: Path, notify: Callable[[str], None]) -> None:
    """Its rows get the model's tokenizer. New tokens may fit in a padded embedding, so the weights do not tell."""
    from nbinfer.text.tokenizer import Tokenizer  # only here, to keep `import nbinfer` quick

    try:
        config = read_tokenizer_config(folder)
        added = {each["content"]: each["id"] for each in read_json(folder / "tokenizer.json").get("added_tokens", ())}
        added |= read_json(folder / "added_tokens.json")
        added.pop(named_tokens(config).get("pad_token"), None)  # no prompt has it
        if not added:
            return
        tokenizer = Tokenizer(model)
    except (ModelError, LookupError, TypeError):  # an adapter needs neither tokenizer to be readable here
        return
    if unknown := [text for text, number in added.items() if tokenizer.token_id(text) != number]:
        message = (
            f"The tokenizer in {folder} has tokens that the model's lacks or numbers otherwise, such as "
            f"{unknown[0]!r}. To use them, load the adapter as a model of its own, with pipeline({str(folder)!r})."
        )
        if read_adapter(folder).edits:  # it has trained their rows
            raise ModelError(message)
        notify(message)


def choose_adapters(names: Any, loaded: Mapping[str, Adapter], prompts: int) -> list[Adapter | None]:
    """An adapter for each prompt. `names` is one name or one for each prompt, and None is the base model."""
    given, is_list = split_batch(list(names) if isinstance(names, tuple) else names)
    if is_list and len(given) != prompts:
        raise ConfigError(f"There are {prompts} prompts but {len(given)} adapter names. Give one name, or one each.")
    for name in given:
        if name is not None and not (isinstance(name, str) and name in loaded):
            nearest = difflib.get_close_matches(str(name), list(loaded), n=1, cutoff=0)
            hint = f"Did you mean {nearest[0]!r}?" if nearest else "Call pipe.load_adapter(name, folder) first."
            raise ConfigError(f"adapter_name={name!r} is not loaded. {hint}")
    return [loaded.get(name) for name in given] * (1 if is_list else prompts)
