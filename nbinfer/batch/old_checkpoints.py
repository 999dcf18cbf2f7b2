"""Which answers that a checkpoint holds under the keys of version 1 are still right, and why the others are not.

Those stay in the file: newer answers have keys of their own.
"""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any

from nbinfer.config.generation import GenerationConfig, is_constrained
from nbinfer.model.source.chat_format import token_text
from nbinfer.model.source.files import read_json
from nbinfer.protocol.messages import Opened, Request
from nbinfer.state.checkpoint import SavedRow, SavedSample
from nbinfer.vl.pixels import has_deep_pixels

if TYPE_CHECKING:
    from nbinfer.batch.plan import BatchModel

_MARKER_STARTS = "<[◁"  # the characters with which a thought's markers begin


def added_tokens(folder: Path) -> dict[int, str]:
    """The added tokens, by their ids. tokenizer.json is large, so it is read only if the config lacks them."""
    listed = read_json(folder / "tokenizer_config.json").get("added_tokens_decoder") or {
        each["id"]: each for each in read_json(folder / "tokenizer.json").get("added_tokens") or ()
    }
    return {int(number): token_text(token) or "" for number, token in listed.items()}


class ReuseRules:
    """Decides, for one call, whether an answer of version 1 would still be given."""

    def __init__(self, config: GenerationConfig, variables: dict[str, Any], model: BatchModel) -> None:
        self._config, self._model = config, model
        self._is_seeded = (
            config.do_sample and config.temperature > 0 and config.top_k != 1 and config.random_seed is not None
        )
        self._is_told_not_to_think = variables.get("enable_thinking") is False and (
            "enable_thinking" in model.opened.template_variables
        )
        tokens = model.added_tokens.values() or ("<s>", "</s>")  # SentencePiece's own
        self._had_unmatched_stop = any(
            token.strip() and token in word and token != word for word in config.stop_words or () for token in tokens
        )

    def change(self, request: Request, saved: SavedRow, has_one_prompt: bool) -> str | None:
        """Why the row may get another answer now. `has_one_prompt` is about all that version 1 saved in the file."""
        config = self._config
        if self._model.is_revised:
            return "a part of this model or of its settings was skipped then"
        if any(each.truncated for each in saved.samples):
            return "truncate=True could cut the template's text then, and now cuts only values"
        if self._is_seeded and not has_one_prompt:
            return "with a random_seed, all rows shared their noise then, which biased their answers"
        if is_constrained(config):
            return "choices and response_format forbade some of the model's own spellings then, which changed answers"
        if self._had_unmatched_stop:
            return "a stop word that holds a special token never matched then"
        if any(self._may_hold_bad_word(request, each) for each in saved.samples):
            return "they may hold one of the bad_words, in a spelling that was missed then"
        if self._model.opened.thinks and any(map(self._may_hold_thought, saved.samples)):
            return "the model's thought was not kept apart from its answer then"
        return None

    def _may_hold_bad_word(self, request: Request, sample: SavedSample) -> bool:
        """More spellings are banned now, which changes nothing for an answer that has none of them."""
        words = [word.strip() for word in self._config.bad_words or ()]
        before = (request.messages[-1].get("content") if request.messages else request.text) or ""
        return any(
            word in before[max(len(before) - len(word) + 1, 0) :] + sample.text + stop
            for word in words
            for stop in self._config.stop_words or [""]
        )

    def _may_hold_thought(self, sample: SavedSample) -> bool:
        """A thought that the prompt opened shows only by its end, which a limit may have come before."""
        if self._is_told_not_to_think:
            return sample.text.lstrip().startswith(tuple(_MARKER_STARTS))
        has_ended = sample.finish_reason == "stop" and not (self._config.stop_words or self._config.stop_token_ids)
        has_marker = self._model.added_tokens.keys() & sample.token_ids[:-1] or {*_MARKER_STARTS} & {*sample.text}
        return bool(has_marker or not has_ended)


def is_revised(fields: dict[str, Any], model: Opened) -> bool:
    """`fields` are those of a request that hold its prompt."""
    if any(kind in fields for kind in model.revised_prompts) or any(map(has_deep_pixels, fields.get("images", ()))):
        return True
    if not (messages := fields.get("messages")):
        return False
    last = messages[-1]
    ends_otherwise = last["role"] == "assistant" and (last.get("tool_calls") or last.get("content", "")[-1:].isspace())
    return bool(ends_otherwise) or any(
        each.keys() & {"reasoning_content", "thinking", "reasoning"} for each in messages
    )
