"""A repository on Hugging Face or ModelScope, whose files come through that hub's own client and cache."""

from __future__ import annotations

import inspect
import io
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from fnmatch import fnmatchcase
from pathlib import Path
from typing import IO, Any

import huggingface_hub as hf  # it imports each of its parts on first use

from nbinfer.errors import ConfigError, ModelError
from nbinfer.model.source.files import Header, TensorInfo, nearest_folder, tensor_headers
from nbinfer.model.source.gguf.choice import listing
from nbinfer.model.source.modelscope_client import ModelScopeClient
from nbinfer.model.source.pickled import read_pickled_header
from nbinfer.system.scrub import without_secrets

OnProgress = Callable[[int, int], None]  # bytes downloaded, and in all (0 if that is not known)

_CONFIGS = ("config.json", "adapter_config.json")  # a model or an adapter has one of them
# Other runtimes' copies of the model, and what training left behind.
_UNWANTED = ("consolidated*", "openvino*", "ggml*", "optimizer*", "training_args*")
_TRUE, _FALSE = ("true", "1", "yes", "on"), ("false", "0", "no", "off", "")
_DOWNLOADERS = 8
_TIMEOUT = 10  # seconds, as in the hub's client
_unanswered: ContextVar[list[Exception]] = ContextVar("unanswered")


@contextmanager
def waiting_once() -> Iterator[None]:
    """Once Hugging Face has not answered about one repository, it is not asked about others that are cached."""
    token = _unanswered.set(_unanswered.get([]))
    try:
        yield
    finally:
        _unanswered.reset(token)


class Repository:
    """`model` is "owner/name", perhaps with a subfolder after it, to which all file names are then relative."""

    hub: str
    folder: Path  # known after the first `get`
    names: list[str] | None = None  # of its files, if the hub has listed them

    def __init__(
        self,
        model: str,
        revision: str | None,
        cache: str | None,
        on_progress: OnProgress,
        notify: Callable[[str], None],
        file: str = "",
    ) -> None:
        """`file` may name one that it has, for a repository without a config."""
        self._anchors = (file,) if file.endswith(".gguf") else _CONFIGS
        parts = model.split("/")
        self.model, self._id, self._prefix = model, "/".join(parts[:2]), "".join(f"{part}/" for part in parts[2:])
        self._revision, self._cache, self._on_progress, self._notify = revision, cache, on_progress, notify
        self._offline = any(
            os.environ.get(f"{name}_OFFLINE", "").lower() in _TRUE for name in ("HF_HUB", "TRANSFORMERS")
        )
        self._timeout = float(os.environ.get("HF_HUB_ETAG_TIMEOUT") or _TIMEOUT)
        self._outage: Exception | None = None

    def get(self, patterns: Sequence[str], also: Sequence[str] = ()) -> None:
        """Brings the matching files into `folder`. Those that match `also` come along if any of them was missing."""
        raise NotImplementedError

    def finish(self) -> None:
        """All that the model needs is there, so this revision may become the one to use offline."""

    def headers(self, folder: Path) -> dict[str, TensorInfo]:
        """Reads the headers of weights that are not downloaded. It needs `names`."""
        raise NotImplementedError

    def open(self, file: Path) -> IO[bytes]:
        """A file of `folder` that is not downloaded. It needs `names`."""
        raise NotImplementedError

    def known_names(self) -> list[str]:
        """Without a listing, those that the cache has."""
        return self.names or (listing(self.folder) if hasattr(self, "folder") else [])

    def require(self, found: bool, what: str) -> None:
        """Offline, blames a missing file on the cache. Online, the loader will say what the model lacks."""
        if not found and self._offline:
            raise self._failure(f"Its cached copy lacks {what}.")

    def _go_offline(self, error: Exception) -> None:
        self._offline, self._outage = True, error
        self._notify(
            f"{self.hub} could not be asked about {self.model} ({type(error).__name__}), so the cached copy is used, "
            "which may be out of date. With HF_HUB_OFFLINE=1, nbinfer does not ask."
        )

    @contextmanager
    def _as_model_error(self) -> Iterator[None]:
        try:
            yield
        except ModelError:
            raise
        except Exception as error:  # each hub and HTTP library has errors of its own
            self._outage = self._outage or error
            raise self._failure() from None

    def _failure(self, detail: str = "") -> ModelError:
        advice = "HF_HUB_OFFLINE or TRANSFORMERS_OFFLINE is set. Unset it for the download."
        if error := self._outage:
            reason = without_secrets(f"{type(error).__name__}: {str(error).strip()}")
            advice = f"Check the name and the network; a gated model needs a login.\n{reason}"
        return ModelError(
            f"{self.model!r} is not a folder here, and could not be downloaded from {self.hub}."
            f"{nearest_folder(Path(self.model).absolute())} {f'{detail} {advice}'.strip()}"
        )


class HuggingFace(Repository):
    """Asks once which commit the revision is, and takes every file from that commit.

    It goes file by file, as transformers does. `snapshot_download` needs a listing, which a mirror may not serve.
    """

    hub = "Hugging Face"

    def __init__(self, *arguments: Any) -> None:
        from huggingface_hub import constants

        super().__init__(*arguments)
        # The hub's client reads these only on import. A notebook may set them later, as its supervisors see.
        variables, home = os.environ, os.environ.get("HF_HOME")
        cache = variables.get("HF_HUB_CACHE") or variables.get("HUGGINGFACE_HUB_CACHE") or (home and f"{home}/hub")
        self._cache = os.path.realpath(
            os.path.expanduser(os.path.expandvars(self._cache or cache or constants.HF_HUB_CACHE))
        )
        self._api = hf.HfApi(variables.get("HF_ENDPOINT", "").rstrip("/") or None)
        self._bars: dict[str, Any] = {}
        self._root = Path(self._cache, f"models--{self._id.replace('/', '--')}")
        with self._as_model_error():
            self._commit = self._resolve_commit()
        if self._commit:
            self.folder = self._root / "snapshots" / self._commit / self._prefix

    def get(self, patterns: Sequence[str], also: Sequence[str] = ()) -> None:
        if self._offline or not (missing := self._missing(patterns)):
            return
        self._on_progress(0, 0)
        with self._as_model_error(), ThreadPoolExecutor(_DOWNLOADERS) as pool:
            revision = self._commit if self._serves_commit() else self._revision
            list(pool.map(lambda name: self._download(name, revision), sorted({*missing, *self._missing(also)})))

    def finish(self) -> None:
        if not self._offline and self._cached() != self.folder:
            with suppress(Exception):  # it only matters offline
                config = next(name for name in listing(self.folder) if name.endswith((*_CONFIGS, ".gguf")))
                self._download(config, self._revision)  # a download by a branch's name records its commit

    def headers(self, folder: Path) -> dict[str, TensorInfo]:
        def read(file: Path) -> Header:
            if (name := str(file.relative_to(folder))) not in (self.names or ()):
                raise ModelError(f"{self.model} lacks the shard {name}. Use another release of the model.")
            if file.suffix == ".safetensors":
                found = self._api.parse_safetensors_file_metadata(
                    self._id, self._prefix + name, revision=self._revision
                )
                return {name: (info.dtype, tuple(info.shape)) for name, info in found.tensors.items()}
            with self.open(file) as stream:
                return read_pickled_header(stream, file)

        with self._as_model_error():
            return tensor_headers(folder, self.names, read)

    def open(self, file: Path) -> IO[bytes]:
        with self._as_model_error():
            path = f"{self._id}/{self._prefix}{file.relative_to(self.folder)}"
            return hf.HfFileSystem(endpoint=self._api.endpoint).open(path, revision=self._revision)

    def _resolve_commit(self) -> str | None:
        """The revision's commit, or None where the cache must do."""
        from huggingface_hub.errors import RevisionNotFoundError

        unanswered = _unanswered.get([])
        if unanswered and self._cached():
            self._go_offline(unanswered[0])
        if not self._offline:
            try:
                return self._list() or self._commit_of(self._revision)
            except RevisionNotFoundError:
                raise
            except Exception as error:
                self._go_offline(error)
                if not _statuses(error):
                    unanswered.append(error)
        if not (folder := self._cached()):
            raise self._failure()
        self.folder = folder
        return None

    def _list(self) -> str | None:
        from huggingface_hub.errors import HfHubHTTPError

        with suppress(HfHubHTTPError, LookupError, ValueError):  # it did answer, so it may still serve files
            info = self._api.model_info(self._id, revision=self._revision, timeout=self._timeout)
            if info.siblings:
                paths = (file.rfilename for file in info.siblings if file.rfilename.startswith(self._prefix))
                names = (path.removeprefix(self._prefix) for path in paths)
                self.names = [name for name in names if _is_wanted(name)]
            return info.sha
        return None

    def _commit_of(self, revision: str | None) -> str:
        missing: Exception = LookupError("the answer names no commit")
        for config in self._anchors:
            url = hf.hf_hub_url(self._id, self._prefix + config, revision=revision, endpoint=self._api.endpoint)
            try:
                if commit := hf.get_hf_file_metadata(url, timeout=self._timeout).commit_hash:
                    return commit
            except Exception as error:
                if 404 not in _statuses(error):
                    raise
                missing = error
        raise missing

    def _serves_commit(self) -> bool:
        """Asking also detects a hub that has stopped answering, for which a download would wait for minutes."""
        try:
            return bool(self._commit_of(self._commit))
        except Exception as error:
            if 404 not in _statuses(error):
                raise
            return False

    def _in_cache(self, name: str, revision: str | None) -> object:
        """Its path, a marker if the revision is known to lack it, or None."""
        return hf.try_to_load_from_cache(self._id, self._prefix + name, self._cache, revision)

    def _cached(self) -> Path | None:
        """The revision's folder, if the cache has a config or a GGUF file in it."""
        commit = self._revision or "main"
        with suppress(OSError):
            commit = (self._root / "refs" / commit).read_text().strip()
        folder = self._root / "snapshots" / commit / self._prefix
        return folder if any(name in _CONFIGS or name.endswith(".gguf") for name in listing(folder)) else None

    def _missing(self, patterns: Sequence[str]) -> list[str]:
        """Without a listing, only whole names can be tried. The cache knows which of them this commit lacks."""
        if (names := self.names) is None:
            names = [name for name in patterns if "*" not in name and self._in_cache(name, self._commit) is None]
        matching = (name for name in names if any(_matches(name, pattern) for pattern in patterns))
        return [name for name in matching if not (self.folder / name).exists()]

    def _download(self, name: str, revision: str | None) -> None:
        options: dict[str, Any] = {"revision": revision, "cache_dir": self._cache, "endpoint": self._api.endpoint}
        if "tqdm_class" in inspect.signature(hf.hf_hub_download).parameters:  # transformers 4 keeps the client older
            options["tqdm_class"] = self._bar_class(name)
        try:
            path = hf.hf_hub_download(self._id, self._prefix + name, **options)
        except Exception as error:
            if self.names is None and 404 in _statuses(error):
                return
            raise
        if Path(path) != self.folder / name:
            raise ModelError(f"{self.model} got a new revision during its download. Load it again.")

    def _bar_class(self, name: str) -> type:
        from tqdm import tqdm

        bars, on_progress = self._bars, self._on_progress

        class Bar(tqdm):  # type: ignore[type-arg]
            def __init__(self, *args: Any, **options: Any) -> None:
                options.pop("name", None)
                options.update(disable=False, file=io.StringIO())
                super().__init__(*args, **options)
                bars.setdefault(name, self)  # a second bar counts the same file's bytes on the network

            def display(self, *args: Any, **options: Any) -> None:
                shown = list(bars.values())
                on_progress(sum(int(bar.n) for bar in shown), sum(int(bar.total or 0) for bar in shown))

        return Bar


class ModelScope(Repository):
    """Its client keeps one folder for a revision, and brings that up to date."""

    hub = "ModelScope"

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        client = ModelScopeClient(model_id=self._id, revision=self._revision, cache_dir=self._cache)
        self._snapshot = client.snapshot_download
        try:
            if not self._offline:  # left alone, its client would try for over a minute
                self._snapshot(timeout=self._timeout, allow_patterns=["no file has this name"])
        except Exception as error:
            with suppress(Exception):  # with no cached copy, it is worth a longer wait
                self._snapshot(local_files_only=True)
                self._go_offline(error)

    def get(self, patterns: Sequence[str], also: Sequence[str] = ()) -> None:
        unwanted = [*_UNWANTED, *(f"*/*.{suffix}" for suffix in ("json", "safetensors", "bin", "py"))]
        if all(pattern.endswith(".gguf") for pattern in patterns):  # the converter's own name is ggml-model-*.gguf
            unwanted = []
        options: dict[str, Any] = {
            "allow_patterns": [self._prefix + pattern for pattern in (*patterns, *also)],
            "ignore_patterns": [self._prefix + pattern for pattern in unwanted],
        }
        if not self._offline:
            self._on_progress(0, 0)
        with self._as_model_error():  # a download that fails may have updated some files, so the cache cannot stand in
            found = self._snapshot(local_files_only=True) if self._offline else self._snapshot(**options)
        self.folder = Path(found, self._prefix)


def chosen_hub() -> type[Repository]:
    if _switched_on("LMDEPLOY_USE_OPENMIND_HUB"):
        raise ConfigError("LMDEPLOY_USE_OPENMIND_HUB is set, but nbinfer cannot use that hub. Give a local folder.")
    return ModelScope if _switched_on("LMDEPLOY_USE_MODELSCOPE") else HuggingFace


def _is_wanted(name: str) -> bool:
    return name.endswith(".gguf") or not any(fnmatchcase(name, each) for each in _UNWANTED)


def _matches(name: str, pattern: str) -> bool:
    return name.count("/") == pattern.count("/") and fnmatchcase(name, pattern)


def _statuses(error: BaseException) -> list[int]:
    """A mirror's 404 lacks the header by which the hub's client knows it, and comes as the cause of another error."""
    responses = (getattr(each, "response", None) for each in (error, error.__cause__))
    return [response.status_code for response in responses if response is not None]


def _switched_on(variable: str) -> bool:
    value = os.environ.get(variable, "").strip().lower()
    if value not in (*_TRUE, *_FALSE):
        raise ConfigError(f"{variable}={value!r} is not allowed: it must be true or false.")
    return value in _TRUE
