"""Pickles logits processors together with the user's modules, as this process holds them.

A plain pickle only names a module. The engine would import its file, which may be older or newer than what the notebook
runs, and would keep it through every reload. So each module's code is sent along. The engine runs that, as an import
would, and then sets those values that differ in the notebook. Copying a whole module by value would break many classes.
"""

from __future__ import annotations

import dis
import importlib.util
import io
import marshal
import os
import pickle
import re
import sys
import sysconfig
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache, lru_cache
from importlib import metadata
from importlib.machinery import ModuleSpec, SourceFileLoader
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any
from weakref import WeakKeyDictionary

import cloudpickle

_ENGINES_OWN = {"nbinfer", "nbinfer_engine", "nbinfer_kernels", "torch", "transformers"}  # also if they are editable
_REFLECTION = {"getattr", "attrgetter", "vars", "__dict__", "dir", "globals", "eval", "modules"}
_PACKAGE_FOLDERS = {"site-packages", "dist-packages"}
_CLASS_ID = re.compile("[0-9a-f]{32}")
_MARSHAL_VERSION = 2  # later ones depend on reference counts, so the same code would not give the same bytes
_LOCKS = {type(make()): make for make in (threading.Lock, threading.RLock)}
_compiled: WeakKeyDictionary[ModuleType, tuple[object, CodeType]] = WeakKeyDictionary()


def dumps(processors: list[Callable[[Any, Any], Any]]) -> bytes:
    """For `loads`, or for `pickle.loads` in a script that replays a crash."""
    found = _Dependencies(processors)
    if not (files := found.files()):
        return found.pickled
    modules = pickle.dumps((files, found.values()))
    return pickle.dumps(PickledCall(_load, list(files), modules, found.pickled))


def reached(processors: list[Callable[[Any, Any], Any]]) -> list[Any]:
    """What the processors may read beyond their own globals: members of modules, and the code that makes the rest."""
    found = _Dependencies(processors)
    members = {(owner.__name__, name): vars(owner)[name] for owner, name in found.members if owner in found.held}
    unknown = {*found.made_by_code, *(found.modules if found.names & {"globals", "eval", "modules"} else ())}
    unknown |= found.held if found.names & _REFLECTION else set()
    return [*sorted(members.items()), *sorted((module.__name__, _code_of(module)) for module in unknown)]


def is_installed(module: str) -> bool:
    if module == "__main__" or module not in sys.modules:
        return False
    members = getattr(sys.modules[module], "__dict__", {})
    file = members.get("__file__") or next(iter(members.get("__path__", ())), None)
    return module.partition(".")[0] in _ENGINES_OWN or _is_library(file)


def _is_library(file: str | None) -> bool:
    if not file or file.endswith((".so", ".pyd", ".pyc")):  # compiled code is not edited
        return True
    path = Path(file)
    if file.startswith(sysconfig.get_path("stdlib") + os.sep) or _PACKAGE_FOLDERS & set(path.parts):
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


class PickledCall:
    """Unpickles as the result of the call."""

    def __init__(self, function: Callable[..., Any], *arguments: Any) -> None:
        self._reduced = function, arguments

    def __reduce__(self) -> tuple[Any, ...]:
        return self._reduced


def _pickled(value: Any, visit: Callable[[Any], object] = id, is_member: bool = True) -> bytes:
    """`visit` sees each object that is pickled. A module's member gets new locks, as an import would give it."""

    class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
        def reducer_override(self, value: Any) -> Any:
            visit(value)
            if is_member and type(value) in _LOCKS:
                return _LOCKS[type(value)], ()
            if is_member and type(value).__name__ == "memmap":
                raise TypeError("a file that is mapped to memory may be too large to copy")
            reduced = super().reducer_override(value)
            if not isinstance(value, type) or reduced is NotImplemented:
                return reduced
            # Given a cell's class by its id, the engine would patch its copy, under the requests that still use it.
            arguments = (None if isinstance(each, str) and _CLASS_ID.fullmatch(each) else each for each in reduced[1])
            return reduced[0], tuple(arguments), *reduced[2:]

    Pickler(file := io.BytesIO()).dump(value)
    return file.getvalue()


class _Dependencies:
    """Finds the modules and members that the processors may use.

    Only members whose names occur in the code count: a module may also hold a large table, or the pipeline itself.
    """

    def __init__(self, processors: list[Any]) -> None:
        self.names: set[str] = set()  # the names in the code
        self.modules: dict[ModuleType, None] = {}  # which the engine will import
        self.held: set[ModuleType] = set()  # those that the code has as objects
        self.made_by_code: set[ModuleType] = set()  # those with a member that cannot be pickled, which their code makes
        self.members: dict[tuple[Any, str], bytes | None] = {}  # of modules, and of their classes and functions
        self._named: dict[Any, ModuleType] = {}  # the classes and functions that a pickle only names
        self._functions: dict[FunctionType, None] = {}
        self._inner: list[Any] = []  # what those hide from a pickle
        self.pickled = _pickled(processors, self._visit, is_member=False)
        while (used := [each for each in self._used_members() if each not in self.members]) or self._inner:
            for owner, name in used:
                self.members[owner, name] = self._try_pickle(_member(owner, name))
                if self.members[owner, name] is None:
                    self.made_by_code.add(self._named.get(owner, owner))
            while self._inner:
                self._try_pickle(self._inner.pop())

    def files(self) -> dict[str, tuple[bytes, dict[str, Any]]]:
        """The code and the place of each module that the engine may come to import."""
        files: dict[str, tuple[bytes, dict[str, Any]]] = {}
        names, wanted = set(), list(self.modules)
        while wanted:
            for module in wanted:
                place = {"__file__": file} if (file := vars(module).get("__file__")) else {}
                place |= {"__path__": list(module.__path__)} if "__path__" in vars(module) else {}
                files[module.__name__] = marshal.dumps(self._as_loaded(module), _MARSHAL_VERSION), place
                names |= {*module.__name__.split("."), *_names_in(_code_of(module))}
            named = (name for name in list(sys.modules) if name not in files and names.issuperset(name.split(".")))
            wanted = [each for name in named if (each := _users_module(name)) and each.__name__ == name]
        return files

    def values(self) -> list[tuple[bytes, str, bytes]]:
        """Owners, names and values. First come the functions that an edit has taken out of their module's file."""
        added = [
            (
                _pickled(module),
                each.__name__,
                _pickled(PickledCall(FunctionType, each.__code__, PickledCall(vars, module))),
            )
            for each, module in self._named.items()
            if isinstance(each, FunctionType)
            and each.__globals__ is vars(module)
            and not (each.__closure__ or each.__qualname__.partition(".")[0] in _code_of(module).co_names)
        ]
        return added + [(_pickled(owner), name, value) for (owner, name), value in self.members.items() if value]

    def _try_pickle(self, value: Any) -> bytes | None:
        with suppress(Exception):  # pickling runs the object's own code
            return _pickled(value, self._visit)
        return None

    def _used_members(self) -> Iterator[tuple[Any, str]]:
        by_any_name = (bool, int, float, str) if self.names & _REFLECTION else ()
        for owner in (*self.modules, *self._named):
            if isinstance(owner, FunctionType):
                yield from ((owner, name) for name in ("__defaults__", "__kwdefaults__"))
            for name, member in list(vars(owner).items()):
                if name.startswith("__") and name.endswith("__"):
                    if isinstance(member, FunctionType):
                        yield owner, name
                elif name in self.names or type(member) in by_any_name:
                    yield owner, name

    def _visit(self, value: Any) -> None:
        if isinstance(value, ModuleType):
            if _users_module(value.__name__) is value:
                self.modules[value] = None
                self.held.add(value)
        elif callable(value) and (home := _defining_module(value)) and value not in self._named:
            self._named[value], self.modules[home] = home, None
            _code_of(home, value.__qualname__)
            if isinstance(value, type):
                self._inner += value.__bases__
            else:
                self._inner += vars(value).values()
                with suppress(ValueError):  # an empty cell
                    self._inner += (cell.cell_contents for cell in getattr(value, "__closure__", None) or ())
        if isinstance(value, FunctionType) and not is_installed(value.__globals__.get("__name__", "")):
            self._functions[value] = None
            self.names |= _names_in(value.__code__)
            for code in nested_code(value.__code__):
                for module in _imported_by(code, value.__globals__.get("__package__")):
                    self._visit(module)

    def _as_loaded(self, module: ModuleType) -> CodeType:
        """The module's code, with its functions as they run here: an edit or autoreload can make them differ."""
        live: dict[str, list[CodeType]] = {}
        for each in self._functions:
            if each.__globals__.get("__name__") == module.__name__:
                name = each.__code__.co_qualname if hasattr(each, "__wrapped__") else each.__qualname__
                live.setdefault(name, []).append(each.__code__)
        times = Counter(code.co_qualname for code in nested_code(_code_of(module)))

        def patched(code: CodeType) -> CodeType:
            name = code.co_qualname
            if times[name] == len(set(live.get(name, ()))) == 1 and live[name][0].co_freevars == code.co_freevars:
                return live[name][0].replace(co_name=code.co_name, co_qualname=name)
            return code.replace(co_consts=tuple(patched(c) if isinstance(c, CodeType) else c for c in code.co_consts))

        return patched(_code_of(module))


def _defining_module(value: Any) -> ModuleType | None:
    """The user's module in which a pickle would look it up by its name."""
    with suppress(Exception):  # an object may make up its attributes
        found = module = _users_module(value.__module__)
        for name in value.__qualname__.split("."):
            found = getattr(found, name)
        return module if found is value else None
    return None


def _code_of(module: ModuleType, defines: str = "<module>") -> CodeType:
    """The module's code as its file was at the last import or reload, each of which gives it a new spec.

    Autoreload adds functions without either, so the file is also taken if it alone `defines` a name.
    """
    spec, known = vars(module).get("__spec__"), _compiled.get(module)
    is_current = known is not None and known[0] is spec
    if not (known and is_current and _defines(known[1], defines)):
        try:
            file = vars(module)["__file__"]
            code = compile(vars(module)["__loader__"].get_data(file), file, "exec", dont_inherit=True)
        except (KeyError, AttributeError, OSError, SyntaxError):  # a folder, or a file in the middle of an edit
            code = compile("", module.__name__, "exec")
        if not is_current or _defines(code, defines):
            _compiled[module] = spec, code
    return _compiled[module][1]


def _defines(code: CodeType, name: str) -> bool:
    return any(each.co_qualname == name for each in nested_code(code))


def nested_code(code: CodeType) -> Iterator[CodeType]:
    """The code itself, and then that of each function and class within it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested_code(constant)


def _names_in(code: CodeType) -> set[str]:
    """The names in the code, and its strings, which may be used as names too."""
    texts = (text for each in nested_code(code) for text in (*each.co_names, *each.co_consts) if isinstance(text, str))
    return {word for text in texts if " " not in text for word in text.split(".")}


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
                packages = (name[: dot.start()] for dot in re.finditer(r"\.", name))
                yield from filter(None, map(_users_module, (*packages, name)))


def _is_users(package: str) -> bool:
    if package in sys.modules:
        return _users_module(package) is not None
    if (spec := importlib.util.find_spec(package)) is None:
        return False
    return not _is_library(
        spec.origin if spec.has_location else next(iter(spec.submodule_search_locations or ()), None)
    )


class ModuleSet:
    """One version of the user's modules, and their importer. Requests that run side by side may each have their own."""

    def __init__(self, files: dict[str, tuple[bytes, dict[str, Any]]]) -> None:
        self._files, self._names = files, set(files)
        self._imported: dict[str, ModuleType] = {}

    @contextmanager
    def in_place(self) -> Iterator[None]:
        before = self._swap(self._imported)
        sys.meta_path.insert(0, self)
        try:
            yield
        finally:
            sys.meta_path.remove(self)
            self._imported = self._swap(before)

    def _swap(self, modules: dict[str, ModuleType]) -> dict[str, ModuleType]:
        before = {name: sys.modules.pop(name) for name in self._names if name in sys.modules}
        sys.modules.update(modules)
        return before

    def find_spec(self, name: str, *_: Any) -> ModuleSpec | None:
        if name.partition(".")[0] in self._files:  # also a plug-in that its package finds by itself
            self._names.add(name)
        if name not in self._files:
            return None
        code, place = self._files[name]
        loader = _CodeLoader(name, place.get("__file__", name))
        loader.code = marshal.loads(code)
        spec = ModuleSpec(name, loader, origin=place.get("__file__"))
        spec.has_location, spec.submodule_search_locations = "__file__" in place, place.get("__path__")
        return spec


class _CodeLoader(SourceFileLoader):
    code: CodeType

    def get_code(self, fullname: str) -> CodeType:
        return self.code


class Unpickled(list[Callable[[Any, Any], Any]]):
    """Processors, and the modules that must be in place while they run."""

    def __init__(self, modules: ModuleSet, pickled: bytes) -> None:
        self.modules, self.pickled = modules, pickled
        with modules.in_place():
            super().__init__(pickle.loads(pickled))


def loads(pickled: bytes) -> Unpickled:
    """A fresh copy of the processors. The modules may hold large tables, which are read only once."""
    return Unpickled(*_opened(pickled))


@lru_cache(maxsize=4)
def _opened(pickled: bytes) -> tuple[ModuleSet, bytes]:
    first = pickle.loads(pickled)
    return (first.modules, first.pickled) if isinstance(first, Unpickled) else (ModuleSet({}), pickled)


def _load(names: list[str], modules: bytes, pickled: bytes) -> Unpickled:
    """Stored replays call this by its name. `names` are for those who read the pickle without running it."""
    return Unpickled(_modules(modules), pickled)


@lru_cache(maxsize=4)
def _modules(pickled: bytes) -> ModuleSet:
    files, values = pickle.loads(pickled)
    with (modules := ModuleSet(files)).in_place():
        for owner, _, _ in values:  # all imports come first, since one may add to another's values
            with suppress(AttributeError):  # a function that is yet to be added
                pickle.loads(owner)
        copy = cache(pickle.loads)  # a value with two names stays one
        for owner, name, value in values:
            with suppress(Exception):  # not all that can be pickled can be unpickled, and then the code's own stays
                if not _already_has(holder := pickle.loads(owner), name, value):
                    setattr(holder, name, copy(value))
    return modules


def _already_has(owner: Any, name: str, value: bytes) -> bool:
    """Whether the module's own code has already made this value."""
    with suppress(Exception):
        return _pickled(_member(owner, name)) == value
    return False


def _member(owner: Any, name: str) -> Any:
    """Reads an attribute without running a class's descriptors."""
    return getattr(owner, name) if isinstance(owner, FunctionType) else vars(owner)[name]
