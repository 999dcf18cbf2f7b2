"""From what the user calls an adapter to what requests carry."""

from __future__ import annotations

import difflib
import os
from collections.abc import Callable, Mapping
from typing import Any

from nbinfer.client.prompts import split_batch
from nbinfer.config.engine import EngineConfig
from nbinfer.errors import ConfigError
from nbinfer.model import adapter
from nbinfer.model.adapter_tensors import read_adapter, require_switchable
from nbinfer.model.source import hub
from nbinfer.model.source.chat_format import adapter_format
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
