"""A PEFT adapter's files, and what tells one version of them from another."""

from __future__ import annotations

import hashlib
import json
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

from nbinfer.errors import ModelError
from nbinfer.model.source.chat_format import read_chat_format
from nbinfer.protocol.messages import Adapter

CONFIG, WEIGHTS, PICKLED_WEIGHTS = "adapter_config.json", "adapter_model.safetensors", "adapter_model.bin"
# What a trainer may save beside them.
TEMPLATE_FILES = (
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/*.jinja",
    "tokenizer_config.json",
    "special_tokens_map.json",
)
TOKENIZER_FILES = (*TEMPLATE_FILES, "added_tokens.json", "tokenizer.json", "*.model", "vocab.*", "merges.txt")

_ROOM_FOR_COPY = 20  # times its size


def weights_file(folder: Path) -> Path:
    is_pickled = not (folder / WEIGHTS).exists() and (folder / PICKLED_WEIGHTS).exists()
    return folder / (PICKLED_WEIGHTS if is_pickled else WEIGHTS)


def identify(folder: Path) -> Adapter:
    return Adapter(str(folder), digest(folder), template_digest(folder))


def unchanged_files(adapter: Adapter, copies: Path | None) -> Path:
    """A folder with the adapter as it was loaded. It is copied into `copies`, since training may overwrite it."""
    folder = Path(adapter.folder)
    if copies:
        copy = copies / (adapter.digest + adapter.template)
        with suppress(OSError):
            if not copy.exists():
                _copy(adapter, copy)
        if copy.exists():
            return copy
    _require_same(adapter, folder)
    return folder


def digest(folder: Path) -> str:
    """Stored keys and replays depend on it."""
    hashed = hashlib.sha256()
    for path in (folder / CONFIG, weights_file(folder)):
        try:
            with path.open("rb") as stream:
                hashlib.file_digest(stream, lambda: hashed)
        except OSError as error:
            raise ModelError(f"{path} cannot be read: {error.strerror}. Save the adapter again.") from None
    return hashed.hexdigest()


def template_digest(folder: Path) -> str:
    """Of the chat templates in an adapter's or a model's folder, and the tokens that they name; "" if it has none.

    It is the same in whichever file a template is kept, since trainers save the base model's own anew.
    """
    found = read_chat_format(folder)
    return hashlib.sha256(json.dumps(found, sort_keys=True).encode()).hexdigest() if found.templates else ""


def _copy(adapter: Adapter, copy: Path) -> None:
    folder = Path(adapter.folder)
    copy.parent.mkdir(exist_ok=True)
    if shutil.disk_usage(copy.parent).free < _ROOM_FOR_COPY * weights_file(folder).stat().st_size:
        return
    with tempfile.TemporaryDirectory(dir=copy.parent) as unfinished:
        for path in (
            path for pattern in (CONFIG, weights_file(folder).name, *TOKENIZER_FILES) for path in folder.glob(pattern)
        ):
            (target := unfinished / path.relative_to(folder)).parent.mkdir(exist_ok=True)
            shutil.copyfile(path, target)
        _require_same(adapter, Path(unfinished))
        Path(unfinished).rename(copy)


def _require_same(adapter: Adapter, folder: Path) -> None:
    if digest(folder) != adapter.digest or (adapter.template and template_digest(folder) != adapter.template):
        raise ModelError(f"The adapter in {adapter.folder} has changed since it was loaded. Load it again.")
