"""Which model a folder holds: cheaply, by its files' sizes and times, and for certain, by their content."""

from __future__ import annotations

import hashlib
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from nbinfer.errors import ModelError
from nbinfer.model.files import weight_files

# Stored keys depend on this list: a new pattern may only match files that no model could load with before.
_WEIGHTS = ("*.safetensors", "*model*.bin", "*.gguf", "*.index.json")
_TOKENIZER = ("tokenizer*", "*.model", "*.tiktoken", "vocab.*", "merges.txt", "*_tokens*.json", "chat_template.*")
_PATTERNS = (*_WEIGHTS, *_TOKENIZER, "*config.json", "*.py")
_READERS = 8


def stamp(model: Path) -> str:
    """Changes whenever one of the model's files is written, added or removed."""
    return hashlib.sha256(repr(_files(model, "additional_chat_templates/*")).encode()).hexdigest()


def require_unchanged(model: Path, earlier: str) -> None:
    """`earlier` is its stamp when the pipeline first read it, if there is one."""
    if earlier and stamp(model) != earlier:
        raise ModelError(
            f"The files in {model} have changed since this pipeline read them, so a new engine would mix two models. "
            "Run pipeline(...) again, or pipe.restart(), to load them as they are now."
        )


def digest(model: Path) -> str:
    """The same for every copy of a model. Each file is read once in a process's life."""
    files = _files(model)
    try:
        with ThreadPoolExecutor(_READERS) as pool:
            contents = list(pool.map(_content, files, files.values()))
    except OSError as error:
        raise ModelError(f"{error.filename} cannot be read: {error.strerror}.") from None
    names = [path.name for path in files] if model.is_dir() else []
    return hashlib.sha256(" ".join(names + contents).encode(errors="surrogateescape")).hexdigest()


def _files(model: Path, *more: str) -> dict[Path, tuple[int, ...]]:
    paths = {path for pattern in (*_PATTERNS, *more) for path in model.glob(pattern)} if model.is_dir() else {model}
    with suppress(ModelError):  # loading will say what is wrong
        paths.update(weight_files(model))
    if (model / "config.json").exists() and b'"auto_map"' not in (model / "config.json").read_bytes():
        paths = {path for path in paths if path.suffix != ".py"}  # the user's own scripts
    found: dict[Path, tuple[int, ...]] = {}
    for path in sorted(paths):
        with suppress(OSError):
            if path.is_file():
                facts = path.stat()
                found[path] = facts.st_size, facts.st_mtime_ns, facts.st_ctime_ns  # a tool can set mtime back
    return found


@lru_cache(maxsize=4096)
def _content(path: Path, unchanged_while: tuple[int, ...]) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
