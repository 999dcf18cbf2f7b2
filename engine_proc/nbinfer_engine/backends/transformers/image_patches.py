"""Images for a model on the paged cache: the model's own code makes the prompt's embeddings, and stops there."""

from __future__ import annotations

import hashlib
import inspect
import re
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from nbinfer.protocol.messages import Task
from nbinfer.system.limits import cpu_threads
from nbinfer_engine.backends.transformers.attention import Unfit
from nbinfer_engine.backends.transformers.images import ImageProcessor
from nbinfer_engine.diagnostics.failures import RowFailed, fatal_kind
from nbinfer_engine.models.interface import Embedded
from nbinfer_engine.scheduling.sequence import Sequence
from nbinfer_engine.vision.admission import lengthened

_KEPT_BYTES = 256 << 20  # of recent prompts' embeddings, in main memory
_OF_IMAGES = re.compile(r"pixel|image|vision|visual")
# Inputs through which images change more of the language model than its embeddings.
_BEYOND_EMBEDDINGS = {"token_type_ids", "mm_token_type_ids", "rope_deltas", "cross_attention_mask", "qformer_input_ids"}
_POSITIONS = ("position_ids", "cache_position")
_NOT_PLAIN = "its images change more than the embeddings of their tokens"


@dataclass(frozen=True)
class EmbeddedPrompt:
    key: bytes
    embed: Callable[[], Tensor]
    shift: int = 0

    @property
    def bidirectional(self) -> list[range]:
        return []

    def apply(self, start: int, embedded: Embedded, rows: slice) -> None:
        own = self.embed()[start : start + rows.stop - rows.start]  # an answer that is scored goes on after them
        embedded.x[rows][: len(own)] = own


class _Reached(Exception):
    """Carries the language model's arguments."""


class ImagePatches:
    """The tower runs only for prompts that are not cached, but for the first, which shows that this way is right."""

    def __init__(self, model: Any, processor: ImageProcessor, session_len: int) -> None:
        self._model, self._processor, self._session_len = model, processor, session_len
        self._recent: OrderedDict[tuple[bytes, str | None], Tensor] = OrderedDict()

    def admit(self, task: Task) -> Sequence:
        prompt, _ = self._processor.process(task, self._session_len)
        answer = task.prompt[task.scored_from :] if task.kind == "score" else []
        whole = lengthened(task, prompt + answer, self._session_len)
        digests = [hashlib.sha256(content).digest() for content in task.images]
        key = hashlib.sha256(repr((digests, task.image_sizes)).encode()).digest()
        if not self._recent:
            try:
                self._embeddings(key, task)
            except Exception as error:  # a model's own code can raise anything
                if fatal_kind(error) or isinstance(error, RowFailed):
                    raise
                raise RowFailed("invalid_model", f"The model's code failed on the images: {error!r}") from None
        return Sequence(whole, EmbeddedPrompt(key, partial(self._embeddings, key, task)))

    def _embeddings(self, key: bytes, task: Task) -> Tensor:
        if (key, task.text) not in self._recent:
            while sum(each.nbytes for each in self._recent.values()) > _KEPT_BYTES:
                self._recent.popitem(last=False)
            self._recent[key, task.text] = self._compute(task).cpu()
        self._recent.move_to_end((key, task.text))
        return self._recent[key, task.text]

    def _compute(self, task: Task) -> Tensor:
        prompt, inputs = self._processor.process(task)
        tokens = torch.tensor([prompt], device=self._model.device)
        try:
            return _prompt_embeddings(self._model, tokens, inputs)[0]
        except Unfit as unfit:
            raise RowFailed(
                "invalid_model",
                f"The paged cache cannot follow this model, since {unfit}. Load it with "
                "hf_overrides={'attn_implementation': 'eager'}.",
            ) from None


def require_plain_images(model: Any, prompt: list[int]) -> None:
    """Raises Unfit for a model whose images can be seen, without any, to need more than `ImagePatches` does."""
    inputs = inspect.signature(model.forward).parameters
    if not any(map(_OF_IMAGES.search, inputs)):
        return
    decoder_inputs = inspect.signature(model.get_decoder().forward).parameters
    if _BEYOND_EMBEDDINGS.intersection(inputs) or any(map(_OF_IMAGES.search, decoder_inputs)):
        raise Unfit(_NOT_PLAIN)
    tokens = torch.tensor([prompt], device=model.device)
    if not _prompt_embeddings(model, tokens, {}).equal(model.get_input_embeddings()(tokens)):
        raise Unfit(_NOT_PLAIN)


def _prompt_embeddings(model: Any, tokens: Tensor, inputs: dict[str, Any]) -> Tensor:
    """Raises Unfit unless they are all that the language model gets."""
    given = _decoder_arguments(model, input_ids=tokens, use_cache=False, **inputs)
    x = given.pop("inputs_embeds", None)

    def is_idle(name: str, value: Any) -> bool:
        if name in _POSITIONS and isinstance(value, Tensor):
            return value.flatten().tolist() == list(range(tokens.shape[1]))
        return isinstance(value, bool | int | str | None)

    others = [name for name, value in given.items() if not is_idle(name, value)]
    if others or x is None or x.shape[:2] != tokens.shape:
        raise Unfit(f"{_NOT_PLAIN} ({', '.join(others) or 'their number'})")
    return x


def _decoder_arguments(model: Any, **inputs: Any) -> dict[str, Any]:
    def stop(module: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> None:
        raise _Reached(options | {f"argument {place}": value for place, value in enumerate(arguments)})

    threads = torch.get_num_threads()
    torch.set_num_threads(cpu_threads())
    try:
        with model.get_decoder().register_forward_pre_hook(stop, with_kwargs=True):
            model(**inputs)
    except _Reached as reached:
        return reached.args[0]
    finally:
        torch.set_num_threads(threads)
    return {}
