"""From the parts of projections, in whichever format, to the functions that a decoder calls."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import fields, replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from nbinfer.model.parts import Part
from nbinfer.model.projection import Projection
from nbinfer_kernels.interface import Grouped, KernelSet, Linear
from nbinfer_kernels.weights import CodebookWeight

Wrap = Callable[[Linear, Sequence[Projection]], Linear]
_Sum = list[Part]


class LinearLoader:
    def __init__(self, kernels: KernelSet, read: Callable[[Projection], _Sum], wrap: Wrap) -> None:
        self._kernels, self._read, self._wrap = kernels, read, wrap

    def linear(self, *projections: Projection) -> Linear:
        return self._wrap(self.plain(*projections), projections)

    def plain(self, *projections: Projection) -> Linear:
        return self._side_by_side(self._fused(projections))

    def embedding(self, projection: Projection) -> Linear:
        (part,) = self._read(projection)
        return partial(_tensors(part)["values"].index_select, 0)

    def grouped(self, experts: Sequence[Sequence[Projection]]) -> Grouped:
        """One kernel call serves all experts of one form, and there is usually only one."""
        stored = [self._fused(projections) for projections in experts]
        by_form: dict[object, list[int]] = {}
        for expert, sums in enumerate(stored):
            by_form.setdefault(_expert_form(sums) or expert, []).append(expert)
        functions = [self._alike_experts([stored[expert] for expert in members]) for members in by_form.values()]
        if len(functions) == 1:
            return functions[0]
        device = next(iter(_tensors(stored[0][0][0]).values())).device
        places = torch.full((len(functions), len(experts)), -1, dtype=torch.int32, device=device)
        for row, members in zip(places, by_form.values(), strict=True):
            row[members] = torch.arange(len(members), dtype=torch.int32, device=device)

        def apply(x: Tensor, choice: Tensor) -> Tensor:
            y = x.new_zeros(())
            for function, own in zip(functions, places[:, choice], strict=True):
                y = torch.where(own.view(-1, 1) >= 0, function(x, own.clamp_min(0)), y)
            return y

        return apply

    def _fused(self, projections: Sequence[Projection]) -> list[_Sum]:
        """Neighbours of one form become one weight."""
        runs: list[list[_Sum]] = []
        for parts in map(self._read, projections):
            if runs and _is_simple(parts) and _is_simple(runs[-1][0]) and _alike(parts[0], runs[-1][0][0]):
                runs[-1].append(parts)
            else:
                runs.append([parts])
        return [run[0] if len(run) == 1 else [_fuse([parts[0] for parts in run])] for run in runs]

    def _alike_experts(self, experts: list[list[_Sum]]) -> Grouped:
        if not _expert_form(experts[0]):  # the grouped kernels do not take it, so it runs on every row
            linear = self._side_by_side(experts[0])
            return lambda x, choice: linear(x).repeat_interleave(choice.numel() // len(x), dim=0)
        functions = [self._grouped([parts[0] for parts in column]) for column in zip(*experts, strict=True)]
        if len(functions) == 1:
            return functions[0]
        return lambda x, choice: torch.cat([function(x, choice) for function in functions], dim=1)

    def _grouped(self, parts: list[Part]) -> Grouped:
        weights, tables = [part.weight for part in parts], [part.columns for part in parts if part.columns is not None]
        return self._kernels.grouped(weights, torch.stack(tables).int() if tables else None)

    def _side_by_side(self, sums: list[_Sum]) -> Linear:
        linears = [self._summed(parts) for parts in sums]
        return linears[0] if len(linears) == 1 else lambda x: torch.cat([linear(x) for linear in linears], dim=1)

    def _summed(self, parts: _Sum) -> Linear:
        first, *others = (self._part(part) for part in parts)
        return (lambda x: sum((linear(x) for linear in others), first(x))) if others else first

    def _part(self, part: Part) -> Linear:
        linear, columns, rows = self._kernels.linear(part.weight), part.columns, part.rows
        if columns is None and rows is None:
            return linear
        pads = columns is not None and bool((columns < 0).any())
        if columns is not None and pads:
            columns = columns + 1  # a column of zeros goes first

        def apply(x: Tensor) -> Tensor:
            y = linear(x if columns is None else (F.pad(x, (1, 0)) if pads else x).index_select(1, columns))
            return y if rows is None else y.index_select(1, rows)

        return apply


def _is_simple(parts: _Sum) -> bool:
    return len(parts) == 1 and not isinstance(parts[0].weight, CodebookWeight)


def _expert_form(sums: list[_Sum]) -> tuple[object, ...]:
    """What experts must share to run in one call. Empty if the grouped kernels cannot run this one."""
    if not all(map(_is_simple, sums)):
        return ()
    return tuple((weight.form, weight.shape, weight.bias is None, columns is None) for [(weight, columns, _)] in sums)


def _alike(first: Part, other: Part) -> bool:
    if first.columns is None or other.columns is None:
        return first.columns is other.columns and first.weight.form == other.weight.form
    return first.columns.equal(other.columns) and first.weight.form == other.weight.form


def _tensors(part: Part) -> dict[str, Tensor]:
    values = {field.name: getattr(part.weight, field.name) for field in fields(part.weight) if field.name != "bias"}
    return {name: value for name, value in values.items() if isinstance(value, Tensor)}


def _fuse(parts: list[Part]) -> Part:
    weights, tensors = [part.weight for part in parts], [_tensors(part) for part in parts]
    fused: dict[str, Any] = {name: torch.cat([each[name] for each in tensors]) for name in tensors[0]}
    if some := [weight.bias for weight in weights if weight.bias is not None]:
        fused["bias"] = torch.cat([some[0].new_zeros(w.shape[0]) if w.bias is None else w.bias for w in weights])
    return Part(replace(weights[0], **fused), parts[0].columns)
