"""From what the user calls a model to a folder on disk."""

from __future__ import annotations

import difflib
import io
import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from nbinfer.errors import ConfigError, ModelError

if TYPE_CHECKING:
    from nbinfer.model.files import TensorInfo

OnProgress = Callable[[int, int], None]  # bytes downloaded, and in all (0 if that is not known)

_HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")
_VOCABULARIES = ["tokenizer.json", "tokenizer.model", "spiece.model", "vocab.json", "vocab.txt", "*.tiktoken"]
_SMALL = ["*.json", "*.jinja", "merges.txt", *_VOCABULARIES]
_UNREAD_BESIDE_JSON = {"merges.txt", *_VOCABULARIES} - {"tokenizer.json"}
# Other runtimes' copies of the model, and what training left behind.
_UNWANTED = [f"*/*.{suffix}" for suffix in ("json", "safetensors", "bin", "py")]
_UNWANTED += ["consolidated*", "openvino*", "ggml*", "optimizer*", "training_args*"]


def locate(model: object) -> str:
    """An absolute path or a hub id. It runs in the client, whose working folder a relative path means."""
    if not isinstance(model, str | os.PathLike) or not os.fspath(model):
        raise ModelError(f"The model must be a folder or a hub id such as 'Qwen/Qwen2.5-0.5B-Instruct', not {model!r}.")
    path = Path(os.path.abspath(os.path.expanduser(model)))
    if os.path.isdir(path):
        return str(path)
    if os.path.exists(path):
        from nbinfer.model.files import refuse_gguf

        refuse_gguf(path)
        raise ModelError(f"{path} is a file. Give the folder that holds config.json and the weights.")
    if isinstance(model, str) and _HUB_ID.fullmatch(model):
        return model
    raise ModelError(f"There is no folder {path}.{_nearest_folder(path)} Give a model's folder, or a hub id.")


def fetch(
    model: str,
    revision: str | None,
    download_dir: str | None,
    on_progress: OnProgress = lambda done, total: None,
    *,
    remote_code: bool = False,
) -> Path:
    """The folder of a located model, which is downloaded unless a whole copy is at hand."""
    if os.path.isabs(model):
        return Path(model)
    source = _Source(model, revision, download_dir, on_progress)
    wanted = [*_SMALL, "*.safetensors", *["*.py"] * remote_code]
    if (folder := source.cached(wanted)) and _is_whole(folder, remote_code):
        return folder
    folder = source.download(wanted)
    return folder if any(folder.glob("*.safetensors")) else source.download([*wanted, "*.bin"])


def fetch_files(model: str, names: list[str], download_dir: str | None) -> Path:
    """A folder with these files of a located repository, as far as it has them."""
    if os.path.isabs(model):
        return Path(model)
    source = _Source(model, None, download_dir)
    folder = source.cached(names)
    return folder if folder and all((folder / name).exists() for name in names) else source.download(names)


def fetch_headers(
    model: str, revision: str | None, download_dir: str | None
) -> tuple[Path, dict[str, TensorInfo] | None]:
    """A folder with a located model's small files and, if its weights are not there, their headers from the hub."""
    if os.path.isabs(model):
        return Path(model), None
    source = _Source(model, revision, download_dir)
    if (folder := source.cached(_SMALL)) and _is_whole(folder, remote_code=False):
        return folder, None
    if source.is_modelscope:  # it serves no part of a file
        return fetch(model, revision, download_dir), None
    folder = source.download(_SMALL)
    return folder, source.headers(folder)


class _Source:
    def __init__(
        self,
        model: str,
        revision: str | None,
        download_dir: str | None,
        on_progress: OnProgress = lambda done, total: None,
    ) -> None:
        if _switched_on("LMDEPLOY_USE_OPENMIND_HUB"):
            raise ConfigError("LMDEPLOY_USE_OPENMIND_HUB is set, but nbinfer cannot use that hub. Give a local folder.")
        self.is_modelscope = _switched_on("LMDEPLOY_USE_MODELSCOPE")
        self._model, self._revision, self._on_progress = model, revision, on_progress
        self._options: dict[str, Any] = {"revision": revision, "cache_dir": download_dir, "ignore_patterns": _UNWANTED}

    def cached(self, patterns: list[str]) -> Path | None:
        """It may lack some of the files."""
        if not self.is_modelscope:
            with self._explained(), suppress(OSError):
                # The hub's client misses any listed file that matches, even one that would never be read.
                needed = [pattern for pattern in patterns if pattern not in _UNREAD_BESIDE_JSON]
                folder = self._from_hugging_face(needed, local_files_only=True)
                if (folder / "tokenizer.json").exists():
                    return folder
                return self._from_hugging_face(patterns, local_files_only=True)
        return None

    def download(self, patterns: list[str]) -> Path:
        self._on_progress(0, 0)
        with self._explained():
            if not self.is_modelscope:
                return self._from_hugging_face(patterns, local_files_only=False)
            try:
                from modelscope import snapshot_download
            except ImportError:
                raise ModelError(
                    "LMDEPLOY_USE_MODELSCOPE is set, but modelscope is missing. Run `pip install modelscope`, or unset "
                    "it."
                ) from None
            return Path(snapshot_download(self._model, allow_patterns=patterns, **self._options))

    def headers(self, folder: Path) -> dict[str, TensorInfo]:
        from huggingface_hub import HfApi, HfFileSystem

        from nbinfer.model.files import Header, tensor_headers
        from nbinfer.model.pickled import read_pickled_header

        def read(file: Path) -> Header:
            if file.name not in names:
                raise ModelError(f"{self._model} lacks the shard {file.name}. Use another release of the model.")
            if file.suffix == ".safetensors":
                found = api.parse_safetensors_file_metadata(self._model, file.name, revision=self._revision)
                return {name: (info.dtype, tuple(info.shape)) for name, info in found.tensors.items()}
            with HfFileSystem().open(f"{self._model}/{file.name}", revision=self._revision) as stream:
                return read_pickled_header(stream, file)

        with self._explained():
            api = HfApi()
            names = api.list_repo_files(self._model, revision=self._revision)
            return tensor_headers(folder, names, read)

    def _from_hugging_face(self, patterns: list[str], local_files_only: bool) -> Path:
        from huggingface_hub import snapshot_download
        from tqdm.asyncio import tqdm_asyncio

        on_progress = self._on_progress

        class Bar(tqdm_asyncio):  # type: ignore[type-arg]
            def __init__(self, *args: Any, **options: Any) -> None:
                options.pop("name", None)
                options.update(disable=False, file=io.StringIO())
                super().__init__(*args, **options)

            def display(self, *args: Any, **options: Any) -> None:
                if self.unit == "B":  # another bar counts files
                    on_progress(int(self.n), int(self.total or 0))

        folder = snapshot_download(
            self._model, allow_patterns=patterns, local_files_only=local_files_only, tqdm_class=Bar, **self._options
        )
        return Path(folder)

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except ModelError:
            raise
        except Exception as error:  # each hub and HTTP library has errors of its own
            hub, hint = (
                "ModelScope" if self.is_modelscope else "Hugging Face",
                _nearest_folder(Path(self._model).absolute()),
            )
            raise ModelError(
                f"{self._model!r} is not a folder here, and could not be downloaded from {hub}.{hint} Check the name "
                f"and the network; a gated model needs a login.\n{type(error).__name__}: {str(error).strip()}"
            ) from None


def _is_whole(folder: Path, remote_code: bool) -> bool:
    from nbinfer.model.files import read_json, weight_files

    weights, configs = weight_files(folder), [folder / "config.json", folder / "tokenizer_config.json"]
    has_vocabulary = any(any(folder.glob(pattern)) for pattern in _VOCABULARIES)
    lacks_code = remote_code and "auto_map" in read_json(configs[0]) and not any(folder.glob("*.py"))
    return bool(weights) and all(file.exists() for file in configs + weights) and has_vocabulary and not lacks_code


def _switched_on(variable: str) -> bool:
    value = os.environ.get(variable, "").strip().lower()
    if value not in ("true", "1", "yes", "on", "false", "0", "no", "off", ""):
        raise ConfigError(f"{variable}={value!r} is not allowed: it must be true or false.")
    return value in ("true", "1", "yes", "on")


def _nearest_folder(path: Path) -> str:
    with suppress(OSError):
        names = [entry.name for entry in path.parent.iterdir() if entry.is_dir()]
        for name in difflib.get_close_matches(path.name, names, n=1):
            return f" Did you mean {path.parent / name}?"
    return ""
