"""Names each kernel in the engine's last words while it runs."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from nbinfer.crash.last_words import LastWords, kernel_label
from nbinfer.crash.quarantine import WHOLE_LIBRARY
from nbinfer_engine.failures import BrokenKernel, fatal_kind
from nbinfer_engine.injector import Injector
from nbinfer_engine.kernel_choice import KernelChoice, linear_name
from nbinfer_kernels.interface import KernelSet, KernelsUnavailable, Linear
from nbinfer_kernels.paging import CacheLayout
from nbinfer_kernels.weights import QuantWeight, Weight


class KernelMonitor:
    def __init__(self, words: LastWords, injector: Injector, device: torch.device) -> None:
        self.synchronize = True  # wait for the GPU after each kernel
        self._words, self._injector = words, injector
        self._asynchronous = device.type == "cuda"

    @property
    def synchronous(self) -> bool:
        return self.synchronize or not self._asynchronous

    @contextmanager
    def loading_library(self) -> Iterator[None]:
        self._words.mark(kernel_label(WHOLE_LIBRARY, own=True, call="loading the library"))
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

        def watched(name: str, function: Callable[..., Any], call: str) -> Callable[..., Any]:
            return self._watch(function, name, name in choice.own, call)

        def linear(weight: Weight) -> Linear:
            name, described = linear_name(weight), _describe_weight(weight)
            with self._running(kernel_label(name, name in choice.own, f"packing {described}")):
                apply = kernels.linear(weight)
            return watched(name, apply, f"linear with {described}")

        return KernelSet(
            kernels.name,
            kernels.dtype,
            linear,
            watched("add_norm", kernels.add_norm, "add_norm"),
            watched("rope", kernels.rope, "rope"),
            watched("silu_mul", kernels.silu_mul, "silu_mul"),
            watched("attention", kernels.cache_write, "cache_write"),
            watched("attention", kernels.attention, "attention"),
            kernels.grouped,
        )

    @contextmanager
    def _running(self, label: bytes) -> Iterator[None]:
        self._words.mark(label)
        yield
        self._words.mark()

    def _watch(self, function: Callable[..., Any], name: str, own: bool, call: str) -> Callable[..., Any]:
        mark, injector = self._words.mark, self._injector
        label = b""

        def run(x: Tensor, *rest: Any) -> Any:
            nonlocal label
            # Within one model, only the number of rows changes between calls.
            label = label or kernel_label(name, own, f"{call}({_describe_arguments(x, rest)})")
            mark(label, x.shape[0])
            try:
                spoil = own and injector.faults and injector.reach(name)
                result = function(x, *rest)
            except Exception as error:
                if own and not fatal_kind(error):
                    raise BrokenKernel(f"{type(error).__name__}: {error}") from error
                raise
            if spoil:
                (x if result is None else result).fill_(torch.nan)
            if self._asynchronous and self.synchronize:
                torch.cuda.synchronize()
            mark()
            return result

        return run


def _describe_weight(weight: Weight) -> str:
    if isinstance(weight, QuantWeight):
        return f"int{weight.bits} weight {list(weight.shape)} in groups of {weight.group_size}"
    return f"{_type_name(weight.values.dtype)} weight {list(weight.shape)}"


def _describe_arguments(x: Tensor, rest: tuple[Any, ...]) -> str:
    text = f"{_type_name(x.dtype)} [ROWS, {x.shape[1]}]"
    for layout in rest:
        if isinstance(layout, CacheLayout):
            cache = f"int{layout.bits}" if layout.bits else _type_name(layout.dtype)
            text += f", {layout.heads} query and {layout.kv_heads} KV heads of {layout.head_size}, {cache} cache"
    return text


def _type_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
