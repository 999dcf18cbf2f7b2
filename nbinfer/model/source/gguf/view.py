"""A folder with a GGUF model's config, tokenizer and chat template in transformers' files, and links to its weights."""

from __future__ import annotations

import hashlib
import json
import shutil
import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from nbinfer.errors import ModelError
from nbinfer.model.source.files import GGUF_FILES, TensorInfo, gguf_infos, read_json
from nbinfer.model.source.gguf.config import model_config
from nbinfer.model.source.gguf.header import GgufHeader, read_header
from nbinfer.model.source.gguf.ollama import as_llama_cpp
from nbinfer.model.source.gguf.tokenizer import tokenizer_files
from nbinfer.system.folders import home, write_atomically

Opener = Callable[[Path], IO[bytes]]

_SOURCE = "source.json"
_VERSION = 2  # raise it whenever the files would come out differently, so that they are written again


def view_of(files: list[Path]) -> Path:
    """Its name depends only on where the files are, so that a view changes with its files, as a folder would."""
    folder = _place(files)
    if read_json(folder / _SOURCE) != _source(files):
        remote_view(files, lambda file: file.open("rb"))
    return folder


def remote_view(files: list[Path], opener: Opener) -> tuple[Path, dict[str, TensorInfo]]:
    """For files that need not have been downloaded yet. Also gives their tensors."""
    folder, source = _place(files), _source(files)
    headers = {file: _header(file, opener) for file in files}
    metadata = headers[files[0]].metadata
    if (parts := metadata.get("split.count") or 1) != len(files):
        raise ModelError(f"{files[0]} is one of {parts} parts. Name them all as in model-00001-of-{parts:05}.gguf.")
    infos = {name: info for file, header in headers.items() for name, info in gguf_infos(file, header).items()}

    def floats(name: str) -> list[float]:
        tensor = headers[infos[name].file].tensors[name]
        with _reading(infos[name].file, opener) as stream:
            stream.seek(tensor.offset)
            return list(struct.unpack(f"<{tensor.shape[0]}f", stream.read(tensor.size)))

    links = {file.name.removesuffix(".gguf") + ".gguf": file for file in files}
    try:
        metadata = as_llama_cpp(metadata, infos)
        config = model_config(files[0], metadata, infos, floats) | {GGUF_FILES: list(links)}
        contents = {"config.json": config, **tokenizer_files(files[0], metadata), _SOURCE: source}
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError, struct.error) as error:
        raise ModelError(f"{files[0]} lacks a setting, or has an invalid one: {error!r}. Download it again.") from None
    _write(folder, links, contents)
    return folder, infos


def refresh(folder: Path) -> None:
    """Bring a view up to date with its files. Any other folder is left alone."""
    if folder.parent == _views() and (names := read_json(folder / _SOURCE).get("files")):
        view_of([Path(name) for name in names])


def _views() -> Path:
    return home() / "gguf"


def _place(files: list[Path]) -> Path:
    return _views() / hashlib.sha256(ascii(files).encode()).hexdigest()[:24]


def _source(files: list[Path]) -> dict[str, Any]:
    stats = [file.stat() for file in files if file.exists()]
    times = [[each.st_size, each.st_mtime_ns, each.st_ctime_ns] for each in stats]
    return {"format_version": _VERSION, "files": list(map(str, files)), "stats": times}


@contextmanager
def _reading(file: Path, opener: Opener) -> Iterator[IO[bytes]]:
    try:
        with opener(file) as stream:
            yield stream
    except OSError as error:
        raise ModelError(f"{file} cannot be read: {error.strerror or error}. Download the model again.") from None


def _header(file: Path, opener: Opener) -> GgufHeader:
    with _reading(file, opener) as stream:
        return read_header(stream, file)


def _write(folder: Path, links: dict[str, Path], contents: dict[str, Any]) -> None:
    for other in _views().glob("*"):
        source = read_json(other / _SOURCE)
        if source.get("stats") and not Path(source["files"][0]).exists() and other != folder:
            shutil.rmtree(other, ignore_errors=True)
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        for name, target in links.items():
            with suppress(FileExistsError):
                (folder / name).symlink_to(target)
        for name, content in contents.items():
            path, encoded = folder / name, json.dumps(content).encode()
            if not path.exists() or path.read_bytes() != encoded:  # new times would stop an engine that is starting
                write_atomically(path, encoded)
    except OSError as error:
        raise ModelError(
            f"A GGUF model's tokenizer is kept in {folder}, which cannot be written ({error.strerror}). Set "
            "NBINFER_HOME to another folder."
        ) from None
