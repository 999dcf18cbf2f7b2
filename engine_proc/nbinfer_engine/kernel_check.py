"""The start-up check: each of our kernels in use against the reference, on the model's own shapes."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from nbinfer.crash.last_words import LastWords, kernel_label
from nbinfer.model.spec import ModelSpec
from nbinfer_engine.failures import BrokenKernel
from nbinfer_engine.kernel_choice import KernelChoice, linear_name
from nbinfer_kernels import cuda, reference
from nbinfer_kernels.interface import KernelSet, Linear
from nbinfer_kernels.paging import CacheLayout
from nbinfer_kernels.trials import Trials, relative_error
from nbinfer_kernels.weights import QuantWeight, Weight

# Rounding stays several times below these limits, and a wrong index or a lost term goes far above them.
EXACT_LIMIT = 1e-3
ROUNDED_LIMIT = 6e-2
# Two sequences: prefill across a page's end, a mixed step, then decoding that fills and seals a page.
ATTENTION_STEPS = ((62, 3), (1, 30), (1, 1), (1, 1))
_ROW_COUNTS = {"cpu": (1, 5), "cuda": cuda.WARM_UP_ROWS}  # enough to reach each way of multiplying


class KernelCheck:
    def __init__(self, kernels: KernelSet, choice: KernelChoice, words: LastWords, device: torch.device) -> None:
        self._kernels, self._own, self._words, self._device = kernels, choice.own, words, device
        self._reference = reference.kernel_set(kernels.dtype)
        self._limit = EXACT_LIMIT if choice.exact else ROUNDED_LIMIT
        self._checked_weights: set[tuple[object, ...]] = set()

    def run(self, spec: ModelSpec, layout: CacheLayout) -> KernelSet:
        """Check all but the linear kernels. The returned set checks those, on the first real weight of each shape."""
        self._compare("add_norm", lambda trials: trials.add_norm(3, spec.hidden_size))
        self._compare("rope", lambda trials: trials.rope(3, layout, spec.head_norms))
        self._compare("silu_mul", lambda trials: trials.silu_mul(3, spec.intermediate_size))
        for window in {min(window, 40) for window in spec.windows}:
            self._compare("attention", lambda trials, window=window: trials.attention(layout, ATTENTION_STEPS, window))  # type: ignore[misc]
        return replace(self._kernels, linear=self._checked_linear)

    def _checked_linear(self, weight: Weight) -> Linear:
        linear = self._kernels.linear(weight)
        form = (weight.bits, weight.group_size) if isinstance(weight, QuantWeight) else weight.values.dtype
        if (weight.shape, form) not in self._checked_weights:
            self._checked_weights.add((weight.shape, form))
            counts = _ROW_COUNTS[self._device.type]

            def multiply(trials: Trials) -> Tensor:
                x = trials.activations(sum(counts), weight.shape[1])
                if trials.kernels is self._reference:
                    return reference.linear(weight)(x)
                return torch.cat([linear(part.clone()) for part in x.split(counts)])

            self._compare(linear_name(weight), multiply)
        return linear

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
