"""Pickles logits processors together with the user's modules, as this process holds them.

A plain pickle only names a module. The engine would import its file, which may be older or newer than what the notebook
runs, and would keep it through every reload.
"""

from __future__ import annotations

import dis
import importlib.util
import io
import os
import pickle
import re
import sys
import sysconfig
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import lru_cache
from importlib import metadata
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import cloudpickle

Contents = dict[ModuleType, dict[str, Any]]

# With these, code may reach any member of its own module, or of any other.
_INTROSPECTION = {"globals", "eval"}
_REFLECTION = {"getattr", "vars", "__dict__", "dir", *_INTROSPECTION}
_PACKAGE_FOLDERS = {"site-packages", "dist-packages"}
_CLASS_ID = re.compile("[0-9a-f]{32}")
_CACHED_FUNCTION = type(lru_cache(int))
_LOCKS = {type(make()): make for make in (threading.Lock, threading.RLock)}
_registry_lock = threading.Lock()  # cloudpickle's list of modules is the whole process's


class Unpickled(list[Callable[[Any, Any], Any]]):
    """Processors, and the modules that must be `in_place` while they run."""

    modules: Mapping[str, ModuleType]


def dumps(processors: list[Callable[[Any, Any], Any]]) -> bytes:
    """`pickle.loads` gives a fresh copy of the processors each time, but loads the same modules only once."""
    with _registry_lock:
        by_name = _Pickler.dumps(processors)
        contents = _Explorer(processors).contents()
        if not (modules := {each.__name__: each for each in contents if sys.modules.get(each.__name__) is each}):
            return by_name
        return pickle.dumps(_Call(_load, list(modules), _Copier.dumps(modules, contents), by_name))


def reached(processors: list[Callable[[Any, Any], Any]]) -> list[Any]:
    """What the processors may read from the modules that they import or hold, and the files that will run for them."""
    with _registry_lock:
        explorer = _Explorer(processors)
    held = {module.__name__: members for module, members in explorer.contents().items() if module in explorer.held}
    return [*sorted(held.items()), *sorted(explorer.sources.items())]


@contextmanager
def in_place(modules: Mapping[str, ModuleType]) -> Iterator[None]:
    """Requests that run side by side may each have their own version of a module."""
    before = {name: sys.modules[name] for name in modules if name in sys.modules}
    sys.modules.update(modules)
    try:
        yield
    finally:
        for name in modules:
            sys.modules.pop(name, None)
        sys.modules.update(before)


def is_installed(module: str) -> bool:
    if module == "__main__" or module not in sys.modules:
        return False
    members = getattr(sys.modules[module], "__dict__", {})
    return _is_library(members.get("__file__") or next(iter(members.get("__path__", ())), None))


def _is_library(file: str | None) -> bool:
    if not file or file.endswith((".so", ".pyd")):  # compiled code cannot be reloaded
        return True
    homes = sysconfig.get_path("stdlib"), os.path.dirname(__file__)
    path = Path(file)
    if file.startswith(tuple(home + os.sep for home in homes)) or _PACKAGE_FOLDERS & set(path.parts):
        return True
    return any(each.name in _installed_in(each.parent) for each in (path, *path.parents))


@lru_cache(maxsize=256)
def _installed_in(folder: Path) -> set[str]:
    """What `pip install --target` has put there, perhaps beside the user's own modules."""
    records = (each.read_text("RECORD") or "" for each in metadata.distributions(path=[str(folder)]))
    return {re.split("[/,]", line)[0] for record in records for line in record.splitlines()}


def _users_module(name: object) -> ModuleType | None:
    """The notebook's own code is left out: cloudpickle copies that anyway."""
    return sys.modules.get(name) if isinstance(name, str) and name != "__main__" and not is_installed(name) else None


class _Call:
    def __init__(self, function: Callable[..., Any], *arguments: Any) -> None:
        self._reduced = function, arguments

    def __reduce__(self) -> tuple[Any, ...]:
        return self._reduced


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.cleanup = ExitStack()

    @classmethod
    def dumps(cls, value: Any, *arguments: Any) -> bytes:
        pickler = cls(file := io.BytesIO(), *arguments)
        with pickler.cleanup:
            pickler.dump(value)
        return file.getvalue()

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, _CACHED_FUNCTION) and not is_installed(value.__module__) and not self.names(value):
            return _cached, (value.__wrapped__, value.cache_parameters())
        reduced = super().reducer_override(value)
        if isinstance(value, type) and reduced is not NotImplemented:
            # Given a class's id, the engine would patch its earlier copy, under the requests that still use it.
            arguments = (None if isinstance(each, str) and _CLASS_ID.fullmatch(each) else each for each in reduced[1])
            return reduced[0], tuple(arguments), *reduced[2:]
        return reduced

    def names(self, function: Any) -> bool:
        return getattr(_users_module(function.__module__), function.__qualname__, None) is function


class _Copier(_Pickler):
    """Writes the user's code itself, rather than its name, and of each module the members in `contents`."""

    def __init__(self, file: io.BytesIO, contents: Contents) -> None:
        super().__init__(file)
        self._contents = contents
        self.sources: dict[str, bytes] = {}  # of the modules that the engine must run
        self._places: dict[int, tuple[ModuleType, str]] = {}  # of the modules' members

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, ModuleType) and not is_installed(value.__name__):
            self.meet(value)
            return ModuleType, (value.__name__,), _kept(value) | self._contents.get(value, {})
        if type(value) in _LOCKS:
            return _LOCKS[type(value)], ()
        if home := _home(value):
            self.meet(home)
        elif (place := self._places.get(id(value))) and is_installed(type(value).__module__) and not _pickles(value):
            module, member = place
            source = self.sources.setdefault(module.__name__, Path(str(module.__file__)).read_bytes())
            return _made_anew, (module.__name__, _kept(module), source, member)
        return super().reducer_override(value)

    def names(self, function: Any) -> bool:
        return False

    def meet(self, module: ModuleType) -> None:
        name = module.__name__
        if _users_module(name) is module and name not in cloudpickle.list_registry_pickle_by_value():
            cloudpickle.register_pickle_by_value(module)
            self.cleanup.callback(cloudpickle.unregister_pickle_by_value, module)
            self._places |= {id(member): (module, key) for key, member in vars(module).items()}


class _Explorer(_Copier):
    """Finds the modules and members that some code needs. A module may also hold a table, or the pipeline itself."""

    def __init__(self, value: Any) -> None:
        super().__init__(io.BytesIO(), {})
        self.held: dict[ModuleType, None] = {}  # as objects, so that any of `_words` may be read from them
        self._words: set[str] = set()
        self._named: dict[ModuleType, set[str]] = {}  # the functions and classes that a plain pickle would name
        with self.cleanup:
            self.dump(value)
            known = None
            while known != (known := sum(map(len, (contents := self.contents()).values()))):
                self.dump(list(contents.values()))

    def contents(self) -> Contents:
        def is_needed(module: ModuleType, name: str) -> bool:
            if name in self._named.get(module, ()):
                return True
            if module not in self.held or name.startswith("__"):
                return False
            return name in self._words or (not self._words.isdisjoint(_REFLECTION) and _pickles(vars(module)[name]))

        return {
            module: {name: member for name, member in sorted(vars(module).items()) if is_needed(module, name)}
            for met in (*self.held, *self._named)
            for module in (*_packages_of(met.__name__), met)
        }

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, ModuleType) and not is_installed(value.__name__):
            self.held[value] = None
        elif (home := _home(value)) and "<locals>" not in value.__qualname__:
            self._named.setdefault(home, set()).add(value.__qualname__.partition(".")[0])
        if isinstance(value, FunctionType) and not is_installed(value.__globals__.get("__name__", "")):
            for code in _with_inner(value.__code__):
                self._words.update(code.co_names)
                own = _home(value) if _INTROSPECTION & set(code.co_names) else None
                for module in filter(None, (own, *_imported_by(code, value.__globals__.get("__package__")))):
                    self.meet(module)
                    self.held[module] = None
        return super().reducer_override(value)


def _kept(module: ModuleType) -> dict[str, Any]:
    """Where it is, for the imports in its code."""
    kept = {name: vars(module)[name] for name in ("__file__", "__package__") if name in vars(module)}
    return kept | ({"__path__": list(module.__path__)} if "__path__" in vars(module) else {})


def _home(value: Any) -> ModuleType | None:
    return _users_module(value.__module__) if isinstance(value, FunctionType | type | _CACHED_FUNCTION) else None


def _packages_of(module: str) -> Iterator[ModuleType]:
    return filter(None, (_users_module(module[: dot.start()]) for dot in re.finditer(r"\.", module)))


def _with_inner(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_inner(constant)


def _imported_by(code: CodeType, package: str | None) -> Iterator[ModuleType]:
    """The user's modules that it imports as it runs. They are imported here, as if it ran here."""
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    statements = [
        ("." * level.argval + step.argval, members.argval)
        for level, members, step in zip(steps, steps[1:], steps[2:], strict=False)
        if step.opname == "IMPORT_NAME"
    ]
    if {"import_module", "__import__"} & set(code.co_names):
        statements += [(text, None) for text in code.co_consts if isinstance(text, str)]
    for spelled, members in statements:
        with suppress(ImportError, ValueError):  # the code may expect that, and else the engine tells of it
            if _is_users((name := importlib.util.resolve_name(spelled, package)).partition(".")[0]):
                __import__(name, fromlist=members)
                yield from filter(None, (*_packages_of(name), _users_module(name)))


def _is_users(package: str) -> bool:
    if package in sys.modules:
        return _users_module(package) is not None
    if (spec := importlib.util.find_spec(package)) is None:
        return False
    return not _is_library(
        spec.origin if spec.has_location else next(iter(spec.submodule_search_locations or ()), None)
    )


def _pickles(value: Any) -> bool:
    try:
        cloudpickle.dumps(value)
    except Exception:  # pickling runs the object's own code
        return False
    return True


# Stored replays call the functions below by their names.


def _load(names: list[str], copies: bytes, by_name: bytes) -> Unpickled:
    """`names` are for those who read the pickle without running it."""
    with in_place(modules := _modules(copies)):
        processors = Unpickled(pickle.loads(by_name))
    processors.modules = modules
    return processors


@lru_cache(maxsize=4)
def _modules(copies: bytes) -> dict[str, ModuleType]:
    modules: dict[str, ModuleType] = pickle.loads(copies)
    for name, module in modules.items():
        for member in vars(module).values():
            if isinstance(member, FunctionType) and member.__globals__.get("__name__") == name:
                member.__globals__.update(vars(module) | member.__globals__)  # a copy has only those that it names
    return modules


def _cached(function: Callable[..., Any], options: dict[str, Any]) -> Any:
    return lru_cache(**options)(function)


def _made_anew(name: str, kept: dict[str, Any], source: bytes, member: str) -> Any:
    """What cannot be copied, such as a connection to a database, comes from running its module's file."""
    vars(module := ModuleType(name)).update(kept)
    with in_place({name: module}):
        exec(compile(source, kept["__file__"], "exec", dont_inherit=True), vars(module))
    return getattr(module, member)
