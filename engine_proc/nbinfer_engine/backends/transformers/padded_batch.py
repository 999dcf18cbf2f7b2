"""Sequences that run as one left-padded batch, with the inputs that transformers' `generate` would give the model."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from transformers import GenerationMixin

from nbinfer_engine.backends.transformers import caches

_CACHE_NAMES = ("cache", "past_key_values", "cache_params", "state", "mems")
_OF_EVERY_ROW = {"attention_mask", "position_ids", "use_cache", "logits_to_keep", *_CACHE_NAMES}
# Once the prompt is in the cache, these have done their work. A model with other inputs may need them at every token.
_OF_THE_PROMPT = {
    "pixel_values",
    "pixel_attention_mask",
    "image_sizes",
    "image_grid_thw",
    "image_position_ids",
    "mm_encoder_outputs",
    "token_type_ids",
    "mm_token_type_ids",
}


class PaddedBatch:
    def __init__(self, model: Any, prompts: list[list[int]], image_inputs: dict[str, Any] | None = None) -> None:
        """Only a single prompt can have `image_inputs`."""
        self._model, self.lengths = model, [len(prompt) for prompt in prompts]
        width = max(self.lengths)
        self.ids = torch.tensor([[0] * (width - len(prompt)) + prompt for prompt in prompts], device=model.device)

        def take_inputs(model: Any, input_ids: Tensor, **given: Any) -> dict[str, Any]:
            for name in ("logits_processor", "stopping_criteria", "generation_config"):
                del given[name]
            return given

        inputs = {"attention_mask": self._mask(), **(image_inputs or {})}
        self._inputs: dict[str, Any] = GenerationMixin.generate(
            model, self.ids, max_new_tokens=1, custom_generate=take_inputs, **inputs
        )

    @property
    def width(self) -> int:
        return self.ids.shape[1]

    @property
    def cache(self) -> Any:
        return next((self._inputs[name] for name in _CACHE_NAMES if self._inputs.get(name) is not None), None)

    @property
    def is_joinable(self) -> bool:
        given = {name for name, value in self._inputs.items() if value is not None}
        return given <= _OF_EVERY_ROW | _OF_THE_PROMPT and caches.is_joinable(self.cache)

    def prefill(self, wanted: int = 1) -> Tensor:
        """The logits of the last `wanted` columns: `[rows, wanted, vocabulary]`."""
        return self._run(None, wanted, is_first=True)

    def advance(self, tokens: list[int]) -> Tensor:
        """The logits after one more token in each row."""
        self.ids = torch.cat([self.ids, self.ids.new_tensor(tokens)[:, None]], dim=1)
        self.lengths = [length + 1 for length in self.lengths]
        return self._run(None if self.cache is None else 1, 1, is_first=False)[:, 0]

    def keep(self, rows: list[int]) -> None:
        index = self.ids.new_tensor(rows)
        self.ids, self.lengths = self.ids[index], [self.lengths[row] for row in rows]
        for name in ("attention_mask", "position_ids"):
            if (value := self._inputs.get(name)) is not None and value.shape[-2] > 1:
                self._inputs[name] = value.index_select(-2, index)
        if self.cache is not None:
            self.cache.reorder_cache(index)

    def join(self, others: list[PaddedBatch]) -> None:
        """Take in their rows, after its own, and drop the columns that are only padding."""
        batches = [self, *others]
        lengths = [length for batch in batches for length in batch.lengths]
        width = max(lengths)
        caches.join([batch.cache for batch in batches], width)
        inputs = {name: value for name, value in self._inputs.items() if name in _OF_EVERY_ROW}
        # The mask and the positions already have a column for the next token.
        if inputs.get("position_ids") is not None:
            inputs["position_ids"] = torch.cat([batch.positions(width + 1) for batch in batches], dim=-2)
        self.ids, self.lengths = torch.cat([caches.resized(batch.ids, width) for batch in batches]), lengths
        self._inputs = inputs | {"attention_mask": torch.cat([self._mask(), torch.ones_like(self.ids[:, :1])], dim=1)}

    def positions(self, width: int) -> Tensor:
        positions = caches.resized(self._inputs["position_ids"], width)
        return positions.expand(*positions.shape[:-2], len(self.lengths), width)

    def _mask(self) -> Tensor:
        padding = self.width - self.ids.new_tensor(self.lengths)
        return (torch.arange(self.width, device=padding.device) >= padding[:, None]).long()

    def _run(self, new_tokens: int | None, wanted: int, is_first: bool) -> Tensor:
        model = self._model
        inputs = model.prepare_inputs_for_generation(
            self.ids, next_sequence_length=new_tokens, is_first_iteration=is_first, **self._inputs
        )
        if "logits_to_keep" in inputs:  # only now, since some models put their config's own number there
            inputs["logits_to_keep"] = wanted
        outputs = model(**inputs | {"return_dict": True})
        # Private by name, but it is the hook that models override, and it has no public counterpart.
        update = model._update_model_kwargs_for_generation  # noqa: SLF001
        self._inputs = update(outputs, self._inputs, is_encoder_decoder=False)  # some give it no default
        return outputs.logits[:, -wanted:]
