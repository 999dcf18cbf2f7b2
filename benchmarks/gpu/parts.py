"""The benchmark's parts, and the worker process that runs them. A failure may poison CUDA, so it ends that worker."""

from __future__ import annotations

import importlib
import importlib.util
import multiprocessing
import traceback
from collections.abc import Iterator
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NamedTuple

import psutil

from benchmarks.gpu.results import Row

_LONGEST_SILENCE = 900  # seconds
_ENGINES = ("vllm", "lmdeploy")


class Options(NamedTuple):
    tiny: bool
    rounds: int
    folder: Path


class Part(NamedTuple):
    name: str
    function: str  # "module:name"; it takes a `Stage` and the arguments, and yields rows
    arguments: tuple[str, ...] = ()
    ends_worker: bool = False  # another engine's memory is freed only with its process


_GPU = Part("gpu", "benchmarks.gpu.stage:describe")


def plan(tiny: bool, sweep: bool) -> list[Part]:
    shapes = ["tiny"] if tiny else ["llama-3-8b", "qwen2.5-0.5b"]

    def each(name: str, function: str, *rest: str, ends_worker: bool = False) -> list[Part]:
        return [Part(f"{name} {shape}", f"benchmarks.gpu.{function}", (shape, *rest), ends_worker) for shape in shapes]

    if sweep:
        return each("matmul", "sweep:matmul") + each("attention", "sweep:attention")
    parts = each("matmul", "matmul:rows") + each("attention", "attention:rows") + each("layer", "layers:dense")
    parts.append(Part("layer mixtral", "benchmarks.gpu.layers:mixtral"))
    parts += each("streams", "streams:busy") + each("transformers", "streams:beside", "transformers")
    parts += each("determinism", "streams:beside", "deterministic=False")
    for engine in filter(importlib.util.find_spec, _ENGINES):
        parts += each(engine, "streams:beside", engine, ends_worker=True)
    return parts


def run(parts: list[Part], options: Options) -> Iterator[Row]:
    waiting, context = [_GPU, *parts], multiprocessing.get_context("spawn")
    while waiting:
        ours, theirs = context.Pipe(duplex=False)
        worker = context.Process(target=_work, args=(waiting, options, theirs))
        worker.start()
        theirs.close()
        try:
            while waiting:
                part = waiting.pop(0)
                while isinstance(message := _receive(ours, worker), Row):
                    yield message
                if message:
                    yield Row(part.name, failure=message)
                    waiting = [] if part is _GPU else waiting
                if message or part.ends_worker:
                    break
        finally:
            with suppress(psutil.Error):
                for child in psutil.Process(worker.pid).children(recursive=True):
                    child.kill()
            worker.kill()
            worker.join()


def _receive(connection: Connection, worker: multiprocessing.process.BaseProcess) -> Row | str | None:
    """A row, why the part failed, or None at its end."""
    try:
        return connection.recv() if connection.poll(_LONGEST_SILENCE) else f"No result in {_LONGEST_SILENCE} s."
    except EOFError:
        worker.join(5)
        return f"The worker process ended with status {worker.exitcode}."


def _work(parts: list[Part], options: Options, connection: Connection) -> None:
    try:
        from benchmarks.gpu.stage import Stage

        stage = Stage(options)
        for part in parts:
            module, name = part.function.split(":")
            for row in getattr(importlib.import_module(module), name)(stage, *part.arguments):
                connection.send(row)
            stage.clear()
            connection.send(None)
            if part.ends_worker:
                break
    except SystemExit as refusal:
        connection.send(str(refusal))
    except Exception:
        connection.send(traceback.format_exc())
