"""%%isolate"""

from __future__ import annotations
import __future__

import ast
import hashlib
import io
import sys
import warnings
from types import ModuleType
from typing import Any

from nbinfer.errors import NbinferError, NbinferWarning
from nbinfer.isolation.cell import CellTask
from nbinfer.isolation.exchange import exchange
from nbinfer.isolation.messages import RESULT, Namespace, TaskReply
from nbinfer.isolation.names import NameUsage
from nbinfer.isolation.pickling import remember_source

_SHELLS_OWN = ("exit", "get_ipython", "open", "quit")


def register(shell: Any) -> None:
    def isolate(line: str, cell: str) -> Any:
        """Run the cell in a throwaway process, so that a crash in it cannot kill the kernel.

        The variables that the cell uses are copied in by cloudpickle, and those that it assigns, changes or deletes
        come back. A value that needs a library which the kernel has not imported comes back sealed, for use in other
        isolated cells. A crash raises EngineCrashed and changes no variable. The cell is never retried.
        """
        __tracebackhide__ = True
        if line.partition("#")[0].strip():
            raise NbinferError(f"%%isolate takes no arguments, but got {line!r}. Start the code on the next line.")
        return _run(shell, cell)

    shell.register_magic_function(isolate, magic_kind="cell")


class _RemoteRepr:
    """Displays as a value did in the isolated process."""

    def __init__(self, representations: dict[str, str]) -> None:
        self._representations = representations

    def __repr__(self) -> str:
        return self._representations["text/plain"]

    def _repr_html_(self) -> str | None:
        return self._representations.get("text/html")


def _run(shell: Any, text: str) -> Any:
    __tracebackhide__ = True
    namespace = shell.user_ns
    cell, inputs = _prepare(shell, text)
    finished = exchange(cell, inputs, namespace, cell.filename)
    reply = finished.reply
    for name in reply.deleted:
        namespace.pop(name, None)
    try:
        finished.deliver(namespace)
    finally:
        result = namespace.pop(RESULT, None)
    if notice := _notice(reply):
        warnings.warn_explicit(notice, NbinferWarning, "%%isolate", 1)  # no registry: it is news on each run
    if (error := finished.error()) is not None:
        # IPython shows this in place of the traceback here, which has none of the user's lines.
        vars(error)["_render_traceback_"] = reply.traceback.splitlines
        raise error
    return _RemoteRepr(reply.shown) if RESULT in reply.lost or RESULT in reply.sealed else result


def _prepare(shell: Any, text: str) -> tuple[CellTask, dict[str, Any]]:
    __tracebackhide__ = True
    lines = ["# %%isolate\n", *io.StringIO(text, newline=None)]  # so that lines have the numbers that the user sees
    filename = f"<isolated cell {hashlib.sha256(text.encode()).hexdigest()[:8]}>"
    remember_source(filename, lines)
    try:
        names = NameUsage(ast.parse("".join(lines), filename))
    except SyntaxError as error:
        if shell.transform_cell(text).count("get_ipython()") > text.count("get_ipython()"):
            raise NbinferError(
                f"%%isolate runs plain Python, but line {error.lineno} is not: {(error.text or '').strip()}\n"
                "Move magics, ! commands and ? to another cell, or use subprocess.run."
            ) from None
        raise
    variables = _variables(names, shell)
    submodules = _submodules(variables, names.attributes)
    future_flags = shell.compile.flags & __future__.annotations.compiler_flag
    deletable = names.deleted & shell.user_ns.keys()
    cell = CellTask(filename, lines, future_flags, list(variables), names.assigned, deletable, submodules)
    return cell, {f"the variable {name}": value for name, value in variables.items()}


def _variables(names: NameUsage, shell: Any) -> Namespace:
    namespace, hidden = shell.user_ns, shell.user_ns_hidden
    theirs = {name for name in _SHELLS_OWN if name in hidden and namespace.get(name) is hidden[name]}
    return {name: namespace[name] for name in names.read if name in namespace and name not in theirs}


def _submodules(variables: Namespace, attributes: set[str]) -> list[str]:
    prefixes = [f"{value.__name__}." for value in variables.values() if issubclass(type(value), ModuleType)]
    return [
        name
        for prefix in prefixes
        for name in list(sys.modules)
        if name.startswith(prefix) and attributes.issuperset(name.removeprefix(prefix).split("."))
    ]


def _notice(reply: TaskReply) -> str:
    lines = [
        f"{name} did not come back, because it cannot be pickled ({reason})."
        for name, reason in reply.lost.items()
        if name != RESULT
    ]
    if lines:
        lines.append("Keep plain data instead, or `del` such variables at the cell's end.")
    # Imports and definitions are sealed quietly: most cells have some, and each explains itself when it is used.
    sealed = {name: needs for name, (_, needs) in reply.sealed.items() if name not in {RESULT, *reply.definitions}}
    if sealed:
        listed = ", ".join(f"{name} (needs {needs})" for name, needs in sealed.items())
        lines.append(
            f"Sealed, to keep libraries out of the kernel: {listed}. Other isolated cells can use them; "
            "here, .unseal() loads the library and returns the value."
        )
    return "\n".join(lines)
