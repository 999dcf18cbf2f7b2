"""transformers' linear layers and experts, with nbinfer's kernels in place of their weights."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from nbinfer_engine.backends.transformers.invariance import paused
from nbinfer_kernels.interface import Grouped, Linear

_METADATA = (
    Tensor.size,
    Tensor.dim,
    Tensor.untyped_storage,
    *(getattr(Tensor, name).__get__ for name in ("shape", "ndim", "dtype", "device", "is_cuda", "requires_grad")),
)


def placeholder(shape: Sequence[int], dtype: torch.dtype, device: torch.device | str = "cpu") -> Tensor:
    """It takes no memory, and whatever computes with it gives NaN."""
    return torch.full((), torch.nan, dtype=dtype, device=device).expand(*shape)


class LazyWeight(Tensor):
    """A module's `weight`, for code that reads it. Most ask only for its type; the others get it in float."""

    blank: Tensor
    dense: Callable[[], Tensor]
    table: Tensor | None  # an embedding's values, which may be narrower than the model's floats

    @staticmethod
    def install(module: Any, device: torch.device, read: Callable[[], Tensor], table: Tensor | None = None) -> None:
        blank = placeholder(module.weight.shape, module.weight.dtype, device)
        weight = blank.as_subclass(LazyWeight)
        weight.blank, weight.dense, weight.table = blank, cache(lambda: read().to(blank.dtype)), table
        del module.weight
        module.weight = weight

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func in _METADATA:
            return func(args[0].blank, *args[1:], **kwargs or {})
        if func is F.embedding and args[1].table is not None:
            return F.embedding(args[0], args[1].table).to(args[1].blank.dtype)
        return func(*_dense(args), **{name: _dense(value) for name, value in (kwargs or {}).items()})


def _dense(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(_dense, value))
    return value.dense() if isinstance(value, LazyWeight) else value


def only_multiplies(module: nn.Module) -> bool:
    """A subclass of Linear, such as a router, may do more."""
    return type(module).forward in (nn.Linear.forward, Conv1D.forward) or type(module).__name__ == "FalconLinear"


def linear_forward(linear: Linear, dtype: torch.dtype, bias: Tensor | None) -> Callable[[Tensor], Tensor]:
    """`dtype` is the kernels'. `bias` is one that `linear` does not add."""

    def forward(x: Tensor) -> Tensor:
        with paused():
            rows = x.reshape(-1, x.shape[-1]).to(dtype).contiguous()
            y = linear(rows) if len(rows) else linear(rows.new_zeros(1, x.shape[-1]))[:0]
            y = y.view(*x.shape[:-1], y.shape[1]).to(x.dtype)
            return y if bias is None else y + bias

    return forward


def experts_forward(module: Any, up: Grouped, down: Grouped, dtype: torch.dtype) -> Callable[..., Tensor]:
    """The methods that it calls are private by name, but they are how transformers' interface for experts works."""

    def multiply(grouped: Grouped, x: Tensor, choice: Tensor) -> Tensor:
        with paused():
            return grouped(x.to(dtype).contiguous(), choice)

    def forward(hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        choice = top_k_index.int().contiguous()
        inner = multiply(up, hidden_states, choice)
        results = multiply(down, module._apply_gate(inner) if module.has_gate else module.act_fn(inner), choice)  # noqa: SLF001
        if getattr(module, "has_post_expert_norm", False):
            results = module._apply_post_expert_norm(results, top_k_index.flatten())  # noqa: SLF001
        first, *others = (results.view(*choice.shape, -1) * top_k_weights[..., None].float()).unbind(1)
        return sum(others, first).to(hidden_states.dtype)

    return forward
