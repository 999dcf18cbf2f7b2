"""nbinfer's paged attention, as one of the functions of transformers' attention interface.

A step's rows go through the model as a batch of sequences of one token each. Only attention can then carry anything
from one row to another, and the model's masks stay small.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor

from nbinfer.model.layers.attention import Attention
from nbinfer_engine.backends.transformers.invariance import paused
from nbinfer_engine.models.interface import ForwardContext
from nbinfer_kernels.interface import KernelSet
from nbinfer_kernels.paging import HEAD_SIZE_MULTIPLE, MAX_HEAD_SIZE, AttentionParams, CacheLayout

IMPLEMENTATION = "nbinfer"
# The mask says what `sliding_window` does, and is what the model's eager attention follows.
_WITHOUT_EFFECT = {"sliding_window", "position_ids", "cache_position", "use_cache", "return_dict", "layer_idx"}


class Unfit(Exception):
    """The model cannot run on the paged cache. The message is a clause that says why."""


class AttentionCall(NamedTuple):
    """Each has a cache of its own, even where a layer attends twice."""

    shape: Attention  # with its heads padded to a size that the kernels take
    params: AttentionParams
    sinks: Tensor | None


class Survey:
    """Stands in for attention during one pass, and notes what each call asks for."""

    def __init__(self, session_len: int) -> None:
        self.calls: list[AttentionCall] = []
        self._session_len = session_len
        self._masks: list[tuple[Tensor, int | None]] = []  # each with its window

    def mask(self, mask: Tensor, allows: Callable[..., Tensor]) -> None:
        self._masks.append((mask, _window(allows, self._session_len, mask.device)))

    def attend(self, query: Tensor, key: Tensor, value: Tensor, mask: Any, options: dict[str, Any]) -> Tensor:
        window = next((window for made, window in self._masks if made is mask), None)
        if window is None or options.pop("is_causal", None) is False:
            raise Unfit("its attention has a mask that is neither causal nor a sliding window")
        if any(part.dim() != 4 or part.shape[2] != 1 for part in (query, key, value)) or key.shape[1] != value.shape[1]:
            raise Unfit("its attention has other keys than one for each token")
        scale, softcap, sinks = (options.pop(name, None) for name in ("scaling", "softcap", "s_aux"))
        for name, given in options.items():
            if name not in _WITHOUT_EFFECT and (isinstance(given, Tensor) or given):
                raise Unfit(f"its attention takes the option {name}")
        size = -(-max(key.shape[3], value.shape[3]) // HEAD_SIZE_MULTIPLE) * HEAD_SIZE_MULTIPLE
        if size > MAX_HEAD_SIZE:
            raise Unfit(f"its heads are larger than {MAX_HEAD_SIZE}")
        params = AttentionParams(window, key.shape[3] ** -0.5 if scale is None else float(scale), float(softcap or 0))
        shape = Attention(query.shape[1], key.shape[1], size, None, window)
        self.calls.append(AttentionCall(shape, params, None if sinks is None else sinks.float().flatten()))
        return value.repeat_interleave(shape.heads // shape.kv_heads, dim=1).transpose(1, 2)


class PagedPass:
    """Attention during one step."""

    def __init__(
        self, kernels: KernelSet, calls: list[AttentionCall], layouts: list[CacheLayout], context: ForwardContext
    ) -> None:
        self._kernels, self._remaining = kernels, zip(calls, layouts, context.caches, context.batches, strict=True)

    def mask(self, mask: Tensor, allows: Callable[..., Tensor]) -> None:
        pass

    def attend(self, query: Tensor, key: Tensor, value: Tensor, mask: Any, options: dict[str, Any]) -> Tensor:
        call, layout, cache, batch = next(self._remaining)
        rows, size = len(query), layout.head_size
        parts = [F.pad(x, (0, size - x.shape[3])) if x.shape[3] < size else x for x in (query, key, value)]
        qkv = torch.cat(parts, dim=1).reshape(rows, -1).to(self._kernels.dtype).contiguous()
        self._kernels.cache_write(qkv, cache, layout, batch)
        result = self._kernels.attention(qkv, cache, layout, batch, call.params, call.sinks)
        return result.view(rows, 1, -1, size)[..., : value.shape[3]].to(value.dtype).contiguous()


_current: ContextVar[Survey | PagedPass] = ContextVar("attention")


@contextmanager
def attending(handler: Survey | PagedPass) -> Iterator[None]:
    """Not every model passes its keyword arguments on to its attention, so the step cannot travel among them."""
    token = _current.set(handler)
    try:
        yield
    finally:
        _current.reset(token)


def _attend(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any = None, **options: Any
) -> tuple[Tensor, None]:
    with paused():
        return _current.get().attend(query, key, value, attention_mask, options), None


def _make_mask(mask_function: Callable[..., Tensor], dtype: torch.dtype, device: Any = None, **others: Any) -> Tensor:
    """It only stands for the mask. One that the model has changed is another tensor, and so is not recognized."""
    with paused():
        mask = torch.zeros(1, 1, 1, 1, dtype=dtype, device=device)
        if handler := _current.get(None):
            handler.mask(mask, mask_function)
        return mask


def _window(allows: Callable[..., Tensor], length: int, device: torch.device) -> int | None:
    """0 for a causal mask, and None for one that is no window either."""
    keys, zero = torch.arange(length, device=device), torch.zeros((), dtype=torch.long, device=device)
    queries = keys[[-1, length // 2, length // 3, length // 7, 0], None]
    try:
        seen = allows(zero, zero, queries, keys)
    except (IndexError, RuntimeError):  # it looks things up by the tokens of this very step
        return None
    window = int(seen[0].sum())
    return window % length if seen.equal((keys <= queries) & (keys > queries - window)) else None


transformers.AttentionInterface.register(IMPLEMENTATION, _attend)
transformers.AttentionMaskInterface.register(IMPLEMENTATION, _make_mask)
