"""Makes torch give a row the same bits wherever it stands in a step, and whatever else the step holds.

Operations that only move values, or that round exactly once, do so already. The others are of three kinds:

- A function of each element, such as `tanh`. A CPU computes whole vectors one way and the rest another, so the input is
  padded until there is no rest. This holds on one thread, since each thread's share would have a rest of its own.
- A reduction within each row. A GPU divides it by the number of rows, so there it gets blocks of one shape.
- A product with a matrix, as in a router. BLAS chooses its method by the shape, so a GPU gets such blocks. A CPU's
  also rounds by a row's place and alignment when the matrix is narrow, so it gets a copy of one row at a time.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

_VECTORS = 64  # elements; a multiple of what any CPU's loop takes at once
_BLOCK_ROWS = 256


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


_ELEMENTWISE = _names(
    "cos elu erf exp expm1 gelu log log1p log_sigmoid mish pow rpow rsqrt sigmoid silu sin softplus sqrt tanh"
)
_REDUCTIONS = _names("linalg_vector_norm log_softmax logsumexp mean norm normalize softmax std sum topk var")
_NORMS = _names("layer_norm rms_norm")
_PRODUCTS = _names("linear matmul mm")
_EXACT = _names(
    "abs add amax amin cat ceil clamp clamp_max clamp_min clip clone concat contiguous copy div dropout embedding "
    "empty empty_like flatten flip float floor full full_like gather getitem iadd imul index_select isub itruediv "
    "masked_fill max maximum min minimum mul neg new_empty new_full new_ones new_zeros ones ones_like outer pad radd "
    "rdiv reciprocal relu repeat repeat_interleave reshape rmul round rsub scatter sign sort square stack sub tensor "
    "to truediv type type_as where zeros zeros_like"
)
_SHAPE_QUERIES = _names("get dim is_complex is_contiguous is_floating_point len numel size stride")
_WAIT_FOR_THE_DEVICE = _names("argwhere as_tensor masked_select nonzero tensor unique")


class RowInvariant(TorchFunctionMode):
    """The first axis of a tensor must be the one that counts the step's rows."""

    active: ClassVar[RowInvariant | None] = None

    def __enter__(self) -> RowInvariant:
        RowInvariant.active = self
        return super().__enter__()  # type: ignore[no-untyped-call]

    def __exit__(self, *error: Any) -> None:
        RowInvariant.active = None
        super().__exit__(*error)  # type: ignore[no-untyped-call]

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        rule = _rule(func.__name__.strip("_"), args, kwargs or {})
        if rule is None:
            return func(*args, **kwargs or {})
        result = rule(lambda x: func(x, *args[1:], **kwargs or {}), args[0])
        return args[0].copy_(result) if _is_in_place(func, kwargs or {}) else result


class Audit(RowInvariant):
    """Also notes what a model does that no rule covers."""

    def __init__(self) -> None:
        super().__init__()
        self.uncovered: set[str] = set()
        self.counts_positions = False  # by itself, as if each step began a sequence
        self.recordable = True  # nothing waits for the device

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result, name = super().__torch_function__(func, types, args, kwargs), func.__name__.strip("_")
        first = result[0] if isinstance(result, tuple | list) and result else result
        if name in _WAIT_FOR_THE_DEVICE or not (first is None or isinstance(first, Tensor) or name in _SHAPE_QUERIES):
            self.recordable = False
        self.counts_positions |= name == "arange" and len(result) == 1
        if isinstance(first, Tensor) and (first.is_floating_point() or first.is_complex()):
            is_exact = name in _EXACT and not first.is_complex() and "alpha" not in (kwargs or {})
            is_outer_product = name in _PRODUCTS and args[0].shape[-1] == 1
            is_view = bool(args) and _share_memory(first, args[0]) and not _is_in_place(func, kwargs or {})
            if not (is_exact or is_outer_product or is_view or name == "arange" or _rule(name, args, kwargs or {})):
                self.uncovered.add(name)
        return result


@contextmanager
def paused() -> Iterator[None]:
    """For nbinfer's kernels, which need no help."""
    if not (mode := RowInvariant.active):
        yield
        return
    mode.__exit__(None, None, None)
    try:
        yield
    finally:
        mode.__enter__()


_Operation = Callable[[Tensor], Any]


def _rule(name: str, args: Sequence[Any], options: dict[str, Any]) -> Callable[[_Operation, Tensor], Any] | None:
    if name not in _RULED or not args or not isinstance(x := args[0], Tensor) or not x.is_floating_point():
        return None
    if name in _ELEMENTWISE:
        return None if any(isinstance(each, Tensor) for each in (*args[1:], *options.values())) else _in_whole_vectors
    if x.dim() < 2:
        return None
    if name in _PRODUCTS:
        return _in_blocks if len(args) > 1 and args[1].dim() == 2 else None
    if name in _REDUCTIONS:
        axes = options.get("dim", options.get("axis", -1 if name == "topk" else args[1] if len(args) == 2 else None))
        if axes is None or any(axis % x.dim() == 0 for axis in ([axes] if isinstance(axes, int) else axes)):
            return None
    return _contiguously if x.is_cpu else _in_blocks


_RULED = _ELEMENTWISE | _REDUCTIONS | _NORMS | _PRODUCTS


def _in_whole_vectors(operation: _Operation, x: Tensor) -> Tensor:
    count = x.numel()
    if not x.is_cpu or not count % _VECTORS:
        return operation(x.contiguous())
    return operation(torch.constant_pad_nd(x.flatten(), (0, -count % _VECTORS)))[:count].view(x.shape)


def _contiguously(operation: _Operation, x: Tensor) -> Any:
    return operation(x.contiguous())


def _in_blocks(operation: _Operation, x: Tensor) -> Any:
    rows, size = len(x), 1 if x.is_cpu else _BLOCK_ROWS
    if not rows:
        return operation(x)
    padded = torch.cat([x, x.new_zeros(-rows % size, *x.shape[1:])]) if rows % size else x
    results = [operation(block.clone(memory_format=torch.contiguous_format)) for block in padded.split(size)]
    if isinstance(results[0], Tensor):
        return torch.cat(results)[:rows]
    return type(results[0])([torch.cat(parts)[:rows] for parts in zip(*results, strict=True)])


def _is_in_place(function: Callable[..., Any], options: dict[str, Any]) -> bool:
    return bool(options.get("inplace")) or (function.__name__.endswith("_") and not function.__name__.endswith("__"))


def _share_memory(first: Tensor, second: object) -> bool:
    return isinstance(second, Tensor) and first.untyped_storage().data_ptr() == second.untyped_storage().data_ptr()
