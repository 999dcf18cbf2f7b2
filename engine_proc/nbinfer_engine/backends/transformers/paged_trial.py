"""Finding out, on a few tokens, whether a model gives its own results on the paged cache, and the same in any batch."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from nbinfer_engine.backends.transformers import caches
from nbinfer_engine.backends.transformers.attention import IMPLEMENTATION, Unfit
from nbinfer_engine.backends.transformers.image_patches import require_plain_images
from nbinfer_engine.backends.transformers.invariance import Audit, RowInvariant
from nbinfer_engine.backends.transformers.paged_model import PagedModel
from nbinfer_engine.diagnostics.failures import fatal_kind
from nbinfer_engine.models.interface import ForwardContext
from nbinfer_kernels.interface import KernelSet
from nbinfer_kernels.operations import Trial
from nbinfer_kernels.paging import Batch, CacheLayout, Span

_PROMPT = [11, 5, 17, 8, 13, 6, 9, 7, 12, 10, 14]
_TOLERANCES = {torch.float32: 1e-3, torch.float16: 0.02, torch.bfloat16: 0.1}  # of a row's length, within one layer


class Verdict(NamedTuple):
    model: PagedModel
    variance: str  # a clause that says why a row's result may depend on its batch; empty if it does not
    recordable: bool  # as a CUDA graph


def try_paged(model: Any, checked_kernels: Callable[[list[Trial]], KernelSet], session_len: int) -> Verdict:
    """Raises Unfit, and then leaves the model as it was."""
    kernels, threads = checked_kernels([]), torch.get_num_threads()
    original = model.config.get_text_config()._attn_implementation  # noqa: SLF001 (it has no public getter)
    try:
        if model.device.type == "cpu":
            torch.set_num_threads(1)  # else rows round differently where one thread's share ends
        _set_attention(model, IMPLEMENTATION)
        require_plain_images(model, _PROMPT)
        paged = PagedModel(model, kernels, session_len)
        shapes = [call.shape for call in paged.calls]
        paged.layouts = [CacheLayout(each.heads, each.kv_heads, each.head_size, kernels.dtype) for each in shapes]
        checked_kernels(attention_trials(paged))  # lest the model get the blame for a broken one
        audit = _compare_with_eager(model, paged, _TOLERANCES[kernels.dtype])
        return Verdict(paged, _variance(paged, model.device, session_len, audit), audit.recordable)
    except Exception as error:  # a model's own code can raise anything
        if fatal_kind(error):
            raise
        _set_attention(model, original)
        torch.set_num_threads(threads)
        raise (
            error if isinstance(error, Unfit) else Unfit(f"on the paged cache its code raises {repr(error)[:200]}")
        ) from None


def attention_trials(paged: PagedModel) -> list[Trial]:
    calls = zip(paged.calls, paged.layouts, strict=True)
    return [Trial("attention", layout=at, params=call.params, sinks=call.sinks is not None) for call, at in calls]


def _set_attention(model: Any, implementation: str) -> None:
    """Of the language model alone."""
    text = model.config.get_text_config()
    key = next((key for key in model.config.sub_configs if getattr(model.config, key) is text), "")
    model.set_attn_implementation({key: implementation})


def _compare_with_eager(model: Any, paged: PagedModel, tolerance: float) -> Audit:
    """Each linear layer's input is compared and then replaced by the eager one, so that rounding cannot build up."""
    expected: list[Tensor] = []

    def require_close(found: Tensor, wanted: Tensor) -> None:
        found, wanted = (each.reshape(-1, each.shape[-1]).float().clamp(min=-1e4) for each in (found, wanted))
        limit = tolerance * wanted.norm(dim=1)
        if found.shape != wanted.shape or not ((found - wanted).norm(dim=1) <= limit).all():
            raise Unfit("its results on the paged cache differ from those of its own attention")

    def follow(x: Tensor) -> Tensor:
        require_close(x, wanted := expected.pop(0))
        return wanted.reshape(x.shape)

    _set_attention(model, "eager")
    with _before_linears(model.get_decoder(), lambda x: expected.append(x.clone())), paged.mode:
        output = model(input_ids=torch.tensor([_PROMPT], device=model.device), use_cache=True)
    _set_attention(model, IMPLEMENTATION)
    if not caches.has_only_keys_and_values(output):
        raise Unfit("it keeps more of a sequence than keys and values")
    with _before_linears(model.get_decoder(), follow):
        hidden = _step(paged, model.device, [_PROMPT])
    require_close(paged.logits(hidden), output.logits[0])
    usual, paged.mode = paged.mode, (audit := Audit())
    paged.logits(_step(paged, model.device, [_PROMPT[:2]]))
    paged.mode = usual
    if audit.counts_positions:
        raise Unfit("it counts positions by itself")
    return audit


def _variance(paged: PagedModel, device: torch.device, session_len: int, audit: Audit) -> str:
    """Raises Unfit if a batch mate changes more than the rounding."""
    own, mate = _PROMPT[:3], _PROMPT[3:]
    far = _step(paged, device, [mate, own], first_ends_at=max(session_len, len(mate)))[-len(own) :]
    near = _step(paged, device, [mate, own])[-len(own) :]
    if not far.equal(near):
        raise Unfit("its rotations depend on the longest sequence of a batch, which a lower session_len avoids")
    if not isinstance(paged.mode, RowInvariant):
        return ""
    if audit.uncovered:
        return f"its code uses torch's {', '.join(sorted(audit.uncovered))}, whose rounding may depend on the batch"
    is_same = paged.logits(_step(paged, device, [own[:1]])).equal(paged.logits(near)[:1])
    return "" if is_same and _step(paged, device, [own]).equal(near) else "torch rounds its rows differently in a batch"


def _step(paged: PagedModel, device: torch.device, prompts: list[list[int]], first_ends_at: int = 0) -> Tensor:
    """Each prompt has one page of a cache of its own. The first may be given later positions than its own."""
    tokens, positions, spans = list[int](), list[int](), list[Span]()
    for page, prompt in enumerate(prompts):
        spans.append(Span(len(tokens), len(prompt), 0, page, page, 0))
        end = first_ends_at if first_ends_at and not page else len(prompt)
        tokens += prompt
        positions += range(end - len(prompt), end)
    table, pages = torch.tensor(spans, dtype=torch.int32), torch.arange(len(spans), dtype=torch.int32, device=device)
    batch = Batch(table.to(device), pages, 0, table)
    pools = [pages.new_empty(len(spans), each.kv_heads, each.block_bytes, dtype=torch.uint8) for each in paged.layouts]
    x, rotations, extras = paged.embed(torch.tensor(tokens, device=device), torch.tensor(positions, device=device))
    return paged.forward(x, ForwardContext(rotations, extras, pools, [batch] * len(pools)))


@contextmanager
def _before_linears(decoder: nn.Module, hook: Callable[[Tensor], Tensor | None]) -> Iterator[None]:
    with ExitStack() as hooks:
        for module in decoder.modules():
            if isinstance(module, nn.Linear | Conv1D):
                hooks.enter_context(module.register_forward_pre_hook(lambda _, given: hook(given[0])))
        yield
