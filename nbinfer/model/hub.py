"""From what the user calls a model to a folder on disk."""

from __future__ import annotations

import difflib
import io
import os
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from nbinfer.errors import ConfigError, ModelError

OnProgress = Callable[[int, int], None]  # bytes downloaded, and in all (0 if that is not known)

_HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")
_WANTED = ["*.json", "*.safetensors", "*.jinja"]
_UNWANTED = ["*/*", "consolidated*"]  # other runtimes' copies of the weights


def locate(model: object) -> str:
    """An absolute path or a hub id. It runs in the client, whose working folder a relative path means."""
    if not isinstance(model, str | os.PathLike) or not os.fspath(model):
        raise ModelError(f"The model must be a folder or a hub id such as 'Qwen/Qwen2.5-0.5B-Instruct', not {model!r}.")
    path = Path(os.path.abspath(os.path.expanduser(model)))
    if os.path.isdir(path):
        return str(path)
    if os.path.exists(path):
        raise ModelError(f"{path} is a file. Give the folder that holds config.json and the .safetensors files.")
    if isinstance(model, str) and _HUB_ID.fullmatch(model):
        return model
    raise ModelError(f"There is no folder {path}.{_nearest_folder(path)} Give a model's folder, or a hub id.")


def fetch(
    model: str, revision: str | None, download_dir: str | None, on_progress: OnProgress = lambda done, total: None
) -> Path:
    """The folder of a located model, which is downloaded unless a whole copy is at hand."""
    if os.path.isabs(model):
        return Path(model)
    if _switched_on("LMDEPLOY_USE_OPENMIND_HUB"):
        raise ConfigError("LMDEPLOY_USE_OPENMIND_HUB is set, but nbinfer cannot use that hub. Give a local folder.")
    modelscope = _switched_on("LMDEPLOY_USE_MODELSCOPE")
    try:
        return (_from_modelscope if modelscope else _from_hugging_face)(model, revision, download_dir, on_progress)
    except ModelError:
        raise
    except Exception as error:  # each hub and HTTP library has errors of its own
        raise ModelError(
            f"{model!r} is not a folder here, and could not be downloaded from "
            f"{'ModelScope' if modelscope else 'Hugging Face'}.{_nearest_folder(Path(model).absolute())} Check the "
            f"name and the network; a gated model needs a login.\n{type(error).__name__}: {str(error).strip()}"
        ) from None


def _from_hugging_face(model: str, revision: str | None, download_dir: str | None, on_progress: OnProgress) -> Path:
    from huggingface_hub import snapshot_download
    from tqdm.asyncio import tqdm_asyncio

    from nbinfer.model.files import weight_files

    class Bar(tqdm_asyncio):  # type: ignore[type-arg]
        def __init__(self, *args: Any, **options: Any) -> None:
            options.pop("name", None)
            options.update(disable=False, file=io.StringIO())
            super().__init__(*args, **options)

        def display(self, *args: Any, **options: Any) -> None:
            if self.unit == "B":  # another bar counts files
                on_progress(int(self.n), int(self.total or 0))

    def snapshot(local_files_only: bool) -> Path:
        folder = snapshot_download(
            model,
            revision=revision,
            cache_dir=download_dir,
            allow_patterns=_WANTED,
            ignore_patterns=_UNWANTED,
            local_files_only=local_files_only,
            tqdm_class=Bar,
        )
        return Path(folder)

    with suppress(OSError):  # not cached
        cached = snapshot(local_files_only=True)
        weights = weight_files(cached)
        needed = [cached / name for name in ("config.json", "tokenizer.json", "tokenizer_config.json")]
        # A shard without its index is what an interrupted download leaves.
        indexed = any(cached.glob("*.index.json")) or not any("-of-" in file.name for file in weights)
        if weights and indexed and all(file.exists() for file in needed + weights):
            return cached
    on_progress(0, 0)
    return snapshot(local_files_only=False)


def _from_modelscope(model: str, revision: str | None, download_dir: str | None, on_progress: OnProgress) -> Path:
    on_progress(0, 0)
    try:
        from modelscope import snapshot_download
    except ImportError:
        raise ModelError(
            "LMDEPLOY_USE_MODELSCOPE is set, but modelscope is missing. Run `pip install modelscope`, or unset it."
        ) from None
    return Path(
        snapshot_download(
            model, revision=revision, cache_dir=download_dir, allow_patterns=_WANTED, ignore_patterns=_UNWANTED
        )
    )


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
