"""The start-up check: each kernel in use against the reference, on the model's own shapes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import NoReturn

import torch
from torch import Tensor

from nbinfer.crash.flight_recorder import FlightRecorder
from nbinfer.model.spec import ModelSpec
from nbinfer_engine.diagnostics.failures import BrokenKernel
from nbinfer_engine.diagnostics.kernel_choice import KernelChoice
from nbinfer_engine.diagnostics.kernel_monitor import label_of
from nbinfer_kernels import reference
from nbinfer_kernels.interface import Best, Grouped, KernelSet, Linear
from nbinfer_kernels.paging import CacheLayout
from nbinfer_kernels.trials import KernelHarness, relative_error
from nbinfer_kernels.weights import FloatWeight, Weight, part_multiple

# Two to four times what rounding to the type gives.
_LIMITS = {torch.float32: 2e-4, torch.float16: 2.5e-3, torch.bfloat16: 2e-2}
_INTEGER_ATTENTION_LIMIT = 4e-2  # the C kernels round the queries and weights of a 4-bit cache to int8
# Two sequences: a prefill, a mixed step, then decoding that seals a page. The first has pages for two segments.
ATTENTION_STEPS = ((190, 3), (1, 30), (1, 1), (1, 1))
_MORE_ON_A_GPU = 384  # tokens, for five: merging takes four at a time
_UNSEEN = 42  # of those tokens, so that a window hides some
_END_OUTPUTS = 256  # compared at each end of a weight; a CPU's reference would take seconds over whole ones

Batched = Callable[[KernelHarness], list[Tensor]]
"""Gives the results of some rows in batches of several sizes, the largest first. All batches end with the same row."""


def error_limit(kernels: KernelSet, layout: CacheLayout | None = None) -> float:
    """`layout` is given for attention."""
    in_integers = layout and layout.bits == 4 and kernels.rounds_to_int8
    return _INTEGER_ATTENTION_LIMIT if in_integers else _LIMITS[kernels.dtype]


class KernelCheck:
    """A kernel must be right, give the same bits each time and, in a deterministic set, in any batch."""

    def __init__(
        self,
        kernels: KernelSet,
        choice: KernelChoice,
        words: FlightRecorder,
        device: torch.device,
        notify: Callable[[str], None],
    ) -> None:
        self._kernels, self._choice, self._words, self._device, self._notify = kernels, choice, words, device, notify
        self._reference = reference.kernel_set(kernels.dtype)
        self._on_gpu = device.type == "cuda"
        # Triton's interpreter runs one program at a time, very slowly, and multiplies with NumPy.
        self._interpreted = choice.family == "triton" and not self._on_gpu
        self._checked_weights: set[tuple[object, ...]] = set()

    def run(self, spec: ModelSpec, layout: CacheLayout) -> KernelSet:
        """Check all but the linear kernels. The returned set checks those, on the first real weight of each shape."""
        self._check_rowwise(spec, layout)
        for window in set(spec.windows):
            self._check_attention(layout, window)
        best = self._checked_best if self._kernels.best else None
        return replace(self._kernels, linear=self._checked_linear, grouped=self._checked_grouped, best=best)

    def _check_rowwise(self, spec: ModelSpec, layout: CacheLayout) -> None:
        def add_norm(trials: KernelHarness) -> list[Tensor]:
            gain, batches = trials.normal(spec.hidden_size), self._batches("add_norm", trials, spec.hidden_size)
            return [trials.add_norm_of(x, x.roll(1, dims=1).float() / 3, gain) for x in batches]

        def rope(trials: KernelHarness) -> list[Tensor]:
            norm = trials.head_norms(layout) if spec.head_norms else None
            batches = self._batches("rope", trials, layout.qkv_width)
            return [trials.rope_of(qkv, qkv[:, : layout.head_size // 2].float(), layout, norm) for qkv in batches]

        def silu_mul(trials: KernelHarness) -> list[Tensor]:
            return list(map(trials.kernels.silu_mul, self._batches("silu_mul", trials, 2 * spec.intermediate_size)))

        for trial in (add_norm, rope, silu_mul):
            self._compare(trial.__name__, trial)

    def _check_attention(self, layout: CacheLayout, window: int) -> None:
        (longer, shorter), *later = ATTENTION_STEPS
        in_steps = [(longer + _MORE_ON_A_GPU * self._on_gpu, shorter), *later]
        lengths = [sum(counts) for counts in zip(*in_steps, strict=True)]
        window = min(window, lengths[0] - _UNSEEN)
        crowd = 1024 if self._on_gpu else 4  # so many decodes fill any card, and are not split

        def attend(trials: KernelHarness) -> list[Tensor]:
            sequences = [trials.activations(length, layout.qkv_width) for length in lengths]
            ways: list[tuple[Sequence[Sequence[int]], int]] = [([lengths], 0), (in_steps, 0), (in_steps, crowd)]
            ways = ways[:1] if trials.kernels is self._reference or self._interpreted else ways
            return [torch.cat(trials.attend(layout, sequences, steps, window, padding)) for steps, padding in ways]

        self._compare("attention", attend, layout)

    def _checked_linear(self, weight: Weight) -> Linear:
        linear, ends = self._kernels.linear(weight), self._ends(weight)

        def multiply(trials: KernelHarness) -> list[Tensor]:
            batches = self._batches(weight.kernel, trials, weight.shape[1])
            if trials.kernels is self._reference:
                return [torch.cat([reference.linear(weight.part(*end))(batches[0]) for end in ends], dim=1)]
            return [_at_ends(linear(x), ends) for x in batches]

        if self._is_new(weight.shape, weight.form):
            self._compare(weight.kernel, multiply)
        return linear

    def _checked_grouped(self, weights: Sequence[Weight], columns: Tensor | None) -> Grouped:
        grouped, first, ends = self._kernels.grouped(weights, columns), weights[0], self._ends(weights[0])

        def multiply(choices: int, trials: KernelHarness) -> list[Tensor]:
            # Two experts are enough to show a wrong stride, and the reference packs only those.
            two = torch.tensor([0, len(weights) - 1], dtype=torch.int32, device=self._device)
            width = first.shape[1] if columns is None else int(columns.max()) + 1
            batches = self._batches("grouped_linear", trials, width)
            choice = trials.integers(2, len(batches[0]), choices)
            if trials.kernels is self._reference:
                picked = None if columns is None else columns[two]
                parts = ([weights[0].part(*end), weights[-1].part(*end)] for end in ends)
                return [torch.cat([reference.grouped(part, picked)(batches[0], choice) for part in parts], dim=1)]
            return [_at_ends(grouped(x, two[choice[-len(x) :]]), ends) for x in batches]

        if self._is_new(first.shape, first.form, len(weights), columns is None):
            # Few choices for each row are split among programs, and only many reach the large tiles.
            for choices in {2, len(weights) if self._on_gpu else 2}:
                self._compare("grouped_linear", partial(multiply, choices))
        return grouped

    def _checked_best(self, weight: FloatWeight) -> Best:
        assert self._kernels.best
        # On a part, so that the check neither waits for the whole head's screen nor reads all its weights.
        self._compare("best_outputs", lambda trials: [trials.best(weight.part(0, 8 * _END_OUTPUTS), 3, 4)])
        return self._kernels.best(weight)

    def _is_new(self, *traits: object) -> bool:
        new = traits not in self._checked_weights
        self._checked_weights.add(traits)
        return new

    def _batches(self, name: str, trials: KernelHarness, width: int) -> list[Tensor]:
        counts = self._choice.set_of(name).row_counts[::-1]
        x = trials.exact_activations(counts[0], width)
        return [x[-count:].clone() for count in counts]

    def _ends(self, weight: Weight) -> list[tuple[int, int]]:
        outputs, multiple = weight.shape[0], part_multiple(weight)
        size = 16 * _END_OUTPUTS if self._on_gpu else _END_OUTPUTS
        last = (outputs - size) // multiple * multiple
        return [(0, size), (last, outputs)] if last > size else [(0, outputs)]

    def _compare(self, name: str, trial: Batched, layout: CacheLayout | None = None) -> None:
        if not self._choice.fallback(name):
            return
        self._words.enter("check")
        kernels, expected = self._choice.set_of(name), trial(KernelHarness(self._reference, self._device))[0]
        # Weights that hold NaN are no fault of the kernel's; they fail each request with a message of their own.
        if expected.isfinite().all():
            results = trial(KernelHarness(self._kernels, self._device))
            typical = float(expected.float().norm(dim=1).mean())  # a row of few outputs may be near zero by chance
            error = max(relative_error(result, expected[-len(result) :], typical) for result in results)
            if error > (limit := error_limit(kernels, layout)):
                self._fail(name, f"is off by {error:.2g} of its result, where {limit} is allowed", expected)
            if not self._interpreted:
                self._require_same_bits(name, trial, results)
        self._words.enter("load")

    def _require_same_bits(self, name: str, trial: Batched, results: list[Tensor]) -> None:
        for _ in range(3 if self._on_gpu else 1):
            if not all(map(torch.equal, results, trial(KernelHarness(self._kernels, self._device)))):
                self._fail(name, "gives different results for the same input", results[0])
        if not self._choice.set_of(name).deterministic or all(y.equal(results[0][-len(y) :]) for y in results):
            return
        # Where torch multiplies, the rungs below are far slower.
        is_cublas = self._on_gpu and (name, self._choice.rung(name)) == ("float_linear", "own")
        if self._choice.is_own(name) and not is_cublas:
            self._fail(name, "gives a row different results in different batches", results[0])
        self._notify(
            f"On this device, torch rounds {name} differently in different batches. A request's tokens may therefore "
            "change with its batch, or after a restart."
        )

    def _fail(self, name: str, flaw: str, expected: Tensor) -> NoReturn:
        self._words.mark(label_of(self._choice, name, f"{name} giving {list(expected.shape)}"))
        raise BrokenKernel(f"{name} {flaw}")


def _at_ends(y: Tensor, ends: list[tuple[int, int]]) -> Tensor:
    return torch.cat([y[:, first:end] for first, end in ends], dim=1)
