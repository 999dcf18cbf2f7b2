"""The start-up check: each of our kernels in use against the reference, on the model's own shapes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from nbinfer.crash.last_words import LastWords, kernel_label
from nbinfer.model.spec import ModelSpec
from nbinfer_engine.failures import BrokenKernel
from nbinfer_engine.kernel_choice import KernelChoice
from nbinfer_kernels import cuda, reference
from nbinfer_kernels.interface import Best, Grouped, KernelSet, Linear
from nbinfer_kernels.paging import CacheLayout
from nbinfer_kernels.trials import Trials, relative_error
from nbinfer_kernels.weights import FloatWeight, Weight, part_multiple

# Rounding stays several times below these limits, and a wrong index or a lost term goes far above them.
EXACT_LIMIT = 1e-3
ROUNDED_LIMIT = 6e-2
# Two sequences: prefill across a page's end, a mixed step, then decoding that fills and seals a page.
ATTENTION_STEPS = ((62, 3), (1, 30), (1, 1), (1, 1))
_ROW_COUNTS = {"cpu": (1, 5), "cuda": cuda.WARM_UP_ROWS}  # enough to reach each way of multiplying
_END_OUTPUTS = 256  # compared at each end of a weight; the reference would take seconds over whole ones


class KernelCheck:
    def __init__(self, kernels: KernelSet, choice: KernelChoice, words: LastWords, device: torch.device) -> None:
        self._kernels, self._own, self._words, self._device = kernels, choice.own, words, device
        self._reference = reference.kernel_set(kernels.dtype)
        self._limit = EXACT_LIMIT if choice.exact else ROUNDED_LIMIT
        self._counts = _ROW_COUNTS[device.type]
        self._checked_weights: set[tuple[object, ...]] = set()

    def run(self, spec: ModelSpec, layout: CacheLayout) -> KernelSet:
        """Check all but the linear kernels. The returned set checks those, on the first real weight of each shape."""
        self._compare("add_norm", lambda trials: trials.add_norm(3, spec.hidden_size))
        self._compare("rope", lambda trials: trials.rope(3, layout, spec.head_norms))
        self._compare("silu_mul", lambda trials: trials.silu_mul(3, spec.intermediate_size))
        for window in {min(window, 40) for window in spec.windows}:
            self._compare("attention", lambda trials, window=window: trials.attention(layout, ATTENTION_STEPS, window))  # type: ignore[misc]
        best = self._checked_best if self._kernels.best else None
        return replace(self._kernels, linear=self._checked_linear, grouped=self._checked_grouped, best=best)

    def _checked_linear(self, weight: Weight) -> Linear:
        linear, ends = self._kernels.linear(weight), _ends(weight)

        def multiply(trials: Trials) -> Tensor:
            x = trials.activations(sum(self._counts), weight.shape[1])
            if trials.kernels is self._reference:
                return torch.cat([reference.linear(weight.part(*end))(x) for end in ends], dim=1)
            return _at_ends(torch.cat([linear(part.clone()) for part in x.split(self._counts)]), ends)

        if self._is_new(weight.shape, weight.form):
            self._compare(weight.kernel, multiply)
        return linear

    def _checked_grouped(self, weights: Sequence[Weight], columns: Tensor | None) -> Grouped:
        grouped, first, ends = self._kernels.grouped(weights, columns), weights[0], _ends(weights[0])

        def multiply(trials: Trials) -> Tensor:
            # Two experts are enough to show a wrong stride, and the reference packs only those.
            two = torch.tensor([0, len(weights) - 1], dtype=torch.int32, device=self._device)
            x = trials.activations(sum(self._counts), first.shape[1] if columns is None else int(columns.max()) + 1)
            choice = trials.choice(len(x), 2, 2)
            if trials.kernels is self._reference:
                picked = None if columns is None else columns[two]
                parts = ([weights[0].part(*end), weights[-1].part(*end)] for end in ends)
                return torch.cat([reference.grouped(part, picked)(x, choice) for part in parts], dim=1)
            steps = zip(x.split(self._counts), two[choice].split(self._counts), strict=True)
            return _at_ends(torch.cat([grouped(rows.clone(), chosen.clone()) for rows, chosen in steps]), ends)

        if self._is_new(first.shape, first.form, len(weights), columns is None):
            self._compare("grouped_linear", multiply)
        return grouped

    def _checked_best(self, weight: FloatWeight) -> Best:
        assert self._kernels.best
        # On a part, so that the check neither waits for the whole head's screen nor reads all its weights.
        self._compare("best_outputs", lambda trials: trials.best(weight.part(0, 8 * _END_OUTPUTS), 3, 4))
        return self._kernels.best(weight)

    def _is_new(self, *traits: object) -> bool:
        new = traits not in self._checked_weights
        self._checked_weights.add(traits)
        return new

    def _compare(self, name: str, trial: Callable[[Trials], Tensor]) -> None:
        if name not in self._own:
            return
        self._words.enter("check")
        actual, expected = (trial(Trials(kernels, self._device)) for kernels in (self._kernels, self._reference))
        # Weights that hold NaN are no fault of the kernel's; they fail each request with a message of their own.
        if expected.isfinite().all() and (error := relative_error(actual, expected)) > self._limit:
            self._words.mark(kernel_label(name, own=True, call=f"{name} giving {list(actual.shape)}"))
            raise BrokenKernel(f"{name} is off by {error:.2g} of its result, where {self._limit} is allowed")
        self._words.enter("load")


def _ends(weight: Weight) -> list[tuple[int, int]]:
    outputs, multiple = weight.shape[0], part_multiple(weight)
    last = (outputs - _END_OUTPUTS) // multiple * multiple
    return [(0, _END_OUTPUTS), (last, outputs)] if last > _END_OUTPUTS else [(0, outputs)]


def _at_ends(y: Tensor, ends: list[tuple[int, int]]) -> Tensor:
    return torch.cat([y[:, first:end] for first, end in ends], dim=1)
