"""Names each kernel in the engine's last words while it runs."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from nbinfer.crash.flight_recorder import FlightRecorder, kernel_label
from nbinfer.protocol.quarantine import WHOLE_LIBRARY
from nbinfer_engine.diagnostics.failures import BrokenKernel, fatal_kind
from nbinfer_engine.diagnostics.injector import Injector
from nbinfer_engine.diagnostics.kernel_choice import FIELDS, KernelChoice
from nbinfer_kernels.cpu.recorded_step import RecordedStep
from nbinfer_kernels.interface import Best, Grouped, KernelSet, KernelsUnavailable, Linear
from nbinfer_kernels.paging import CacheLayout
from nbinfer_kernels.weights import FloatWeight, Weight


class KernelMonitor:
    def __init__(self, words: FlightRecorder, injector: Injector, device: torch.device) -> None:
        self.synchronize = True  # wait for the GPU after each kernel
        self._words, self._injector = words, injector
        self._asynchronous = device.type == "cuda"

    @property
    def synchronous(self) -> bool:
        return self.synchronize or not self._asynchronous

    @contextmanager
    def loading_library(self) -> Iterator[None]:
        self._words.mark(kernel_label(WHOLE_LIBRARY, own=True, call="loading the library", fallback="torch"))
        try:
            yield
        except KernelsUnavailable as error:
            if isinstance(error.__cause__, OSError):  # it is installed, but cannot be read or built
                raise BrokenKernel(str(error)) from error.__cause__
            self._words.mark()
            raise
        self._words.mark()

    def watch(self, choice: KernelChoice) -> KernelSet:
        kernels = choice.kernels

        def prepared(name: str, call: str, described: str, prepare: Callable[..., Any], *arguments: Any) -> Any:
            with self._running(label_of(choice, name, f"packing {described}")):
                apply = prepare(*arguments)
            return self._watch(apply, choice, name, f"{call} with {described}")

        def linear(weight: Weight) -> Linear:
            apply: Linear = prepared(weight.kernel, "linear", _describe_weight(weight), kernels.linear, weight)
            return apply

        def grouped(weights: Sequence[Weight], columns: Tensor | None) -> Grouped:
            described = f"{len(weights)} of {_describe_weight(weights[0])}"
            apply: Grouped = prepared("grouped_linear", "grouped", described, kernels.grouped, weights, columns)
            return apply

        def best(weight: FloatWeight) -> Best:
            assert kernels.best
            apply: Best = prepared("best_outputs", "best", _describe_weight(weight), kernels.best, weight)
            return apply

        fields: dict[str, Any] = {
            field: self._watch(getattr(kernels, field), choice, name, field)
            for name, names in FIELDS.items()
            for field in names
        }
        fields.update(linear=linear, grouped=grouped, best=kernels.best and best)  # these return the kernels
        return replace(kernels, **fields)

    @contextmanager
    def _running(self, label: bytes) -> Iterator[None]:
        self._words.mark(label)
        yield
        self._words.mark()

    def _watch(self, function: Callable[..., Any], choice: KernelChoice, name: str, call: str) -> Callable[..., Any]:
        mark, injector = self._words.mark, self._injector
        label, own, has_fallback = b"", choice.is_own(name), bool(choice.fallback(name))

        def run(x: Tensor, *rest: Any) -> Any:
            nonlocal label
            # Within one model, only the number of rows changes between calls.
            label = label or label_of(choice, name, f"{call}({_describe_arguments(x, rest)})")
            mark(label, x.shape[0])
            if tape := RecordedStep.recording:
                tape.note(mark, label, x.shape[0])
            try:
                spoil = own and injector.faults and injector.reach(name)
                result = function(x, *rest)
            except Exception as error:
                if has_fallback and not fatal_kind(error):
                    raise BrokenKernel(f"{type(error).__name__}: {error}") from error
                raise
            if spoil:
                (x if result is None else result[0] if isinstance(result, tuple) else result).fill_(torch.nan)
            if self._asynchronous and self.synchronize:
                torch.cuda.synchronize()
            mark()
            if tape:
                tape.note(mark)
            return result

        return run


def label_of(choice: KernelChoice, name: str, call: str) -> bytes:
    return kernel_label(name, choice.is_own(name), call, choice.fallback(name))


def _describe_weight(weight: Weight) -> str:
    kind, *details = weight.form.split()
    return " ".join([kind, "weight", str(list(weight.shape)), *details])


def _describe_arguments(x: Tensor, rest: tuple[Any, ...]) -> str:
    text = f"{_type_name(x.dtype)} [ROWS, {x.shape[1]}]"
    for layout in rest:
        if isinstance(layout, CacheLayout):
            cache = f"int{layout.bits}" if layout.bits else _type_name(layout.dtype)
            text += f", {layout.heads} query and {layout.kv_heads} KV heads of {layout.head_size}, {cache} cache"
    return text


def _type_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
