"""Which of the GGUF files in a folder or a repository is meant."""

from __future__ import annotations

import re
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from nbinfer.errors import ModelError
from nbinfer.model.source.files import all_shards
from nbinfer.model.source.gguf.header import MAGIC

# What lies beside the models. With a quantization in its name, "imatrix" only says how a model was rounded.
_NO_MODEL = re.compile(r"mmproj|^(?!.*[-._/]i?q\d).*imatrix|(^|/)(mtp-|\.)", re.IGNORECASE)
_SHARD = re.compile(r"-\d+-of-\d+(?=\.gguf$)")


def is_gguf(path: Path) -> bool:
    """Ollama keeps its files under their hashes, with no suffix."""
    if path.suffix != ".gguf" and path.is_file():
        with suppress(OSError), path.open("rb") as stream:
            return stream.read(len(MAGIC)) == MAGIC
    return path.suffix == ".gguf" and not path.is_dir()


def listing(folder: Path) -> list[str]:
    """A repository may have a folder for each quantization."""
    patterns = ("*", "*/*.gguf", "*/config.json")
    return sorted(str(path.relative_to(folder)) for pattern in patterns for path in folder.glob(pattern))


def holds_only_gguf(names: Collection[str]) -> bool:
    """A release in GGUF may bring the original's config.json along."""
    has_weights = any(name.endswith((".safetensors", ".bin", ".pt", ".pth")) and "/" not in name for name in names)
    has_others = "adapter_config.json" in names or ("config.json" in names and has_weights)
    holds_models = any(name.endswith("/config.json") for name in names)  # then a subfolder's file is one among them
    return not has_others and any(name.endswith(".gguf") and not (holds_models and "/" in name) for name in names)


def choose(place: str, names: Collection[str], tag: str = "") -> list[str]:
    """The parts of one file among `names`. `tag` is a quantization, such as Q4_K_M, or a whole name."""
    files = [name for name in sorted(names) if name.endswith(".gguf") and (name == tag or not _NO_MODEL.search(name))]
    models = list(dict.fromkeys(all_shards(name)[0] for name in files))
    tagged = re.compile(rf"(^|[-./_]){re.escape(tag)}($|[-./])", re.IGNORECASE)
    meant = [name for name in models if not tag or tagged.search(_SHARD.sub("", name)) or tag in all_shards(name)]
    if len(meant) == 1:
        return all_shards(meant[0])
    if not models:
        raise ModelError(f"{place} has no GGUF file of a language model. Check the name.")
    found = f"{len(meant)} GGUF files" if meant else "no GGUF file"
    raise ModelError(
        f"{place} has {found}{f' for {tag}' * bool(tag)}. Name one of these, as in '{place}/{(meant or models)[0]}' or "
        f"'{place}:Q4_K_M': {', '.join(meant or models)}."
    )
