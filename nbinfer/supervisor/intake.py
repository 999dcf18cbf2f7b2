"""From a model's name to its folder and tokenizer, and from a client's request to the engine's task."""

from __future__ import annotations

import os
import threading
from concurrent.futures import Future
from dataclasses import dataclass
from functools import lru_cache, partial
from importlib.resources import files
from pathlib import Path
from typing import Any

from nbinfer.config.chat_template import ChatTemplateConfig
from nbinfer.config.engine import EngineConfig
from nbinfer.config.generation import GenerationConfig, is_constrained
from nbinfer.errors import ModelError, NbinferError, PromptError
from nbinfer.model.hub import OnProgress, fetch
from nbinfer.model.identity import stamp
from nbinfer.model.support import examine
from nbinfer.protocol import Loading, Open, Opened, Request, Submit, Task
from nbinfer.supervisor.prompts import Prompt, PromptEncoder, PromptTooLong
from nbinfer.text.stream import TextStream
from nbinfer.text.tokenizer import Tokenizer

_CALIBRATION_TOKENS = 192
_CONTEXT_TOKENS = 4


@dataclass
class Prepared:
    task: Task
    config: GenerationConfig
    stream: TextStream
    truncated: bool = False


class Intake:
    """Making one finds all that is wrong with a model's files, short of loading its weights."""

    def __init__(self, opening: Open, on_progress: OnProgress) -> None:
        config = EngineConfig(**opening.config)
        self.folder = Path(
            opening.folder
            or fetch(
                opening.model, config.revision, config.download_dir, on_progress, remote_code=config.trust_remote_code
            )
        )
        self._stamp = stamp(self.folder)
        self._model = examine(self.folder, config)
        self._tokenizer = Tokenizer(self.folder, config.trust_remote_code)
        markers = ChatTemplateConfig(**opening.chat_template or {})
        self._prompts = PromptEncoder(self.folder, self._model, self._tokenizer, markers)
        self.session_len = config.session_len or self._model.trained_length
        self._banned = lru_cache(maxsize=8)(self._find_banned)  # a batch's rows share them
        self.notices = [*self._model.notices, *self._prompts.template.notices]
        if self.session_len > self._model.trained_length:
            self.notices.append(
                f"session_len={self.session_len} is beyond the {self._model.trained_length} tokens that this model was "
                "trained on. Answers may degrade past that length."
            )
        if os.path.isabs(opening.model) and (config.revision or config.download_dir):
            self.notices.append("revision and download_dir have no effect on a model in a local folder.")

    def describe(self, config: dict[str, Any], log: Path | None) -> Opened:
        return Opened(
            str(self.folder),
            config,
            self._model.vocab_size,
            sorted(self._prompts.template.variables),
            str(log) if log else None,
            sees_images=self._model.sees_images,
            stamp=self._stamp,
        )

    def calibration(self) -> list[int]:
        text = files("nbinfer.text").joinpath("calibration.txt").read_text(encoding="utf-8")
        tokens = self._tokenizer.encode_prompt(text)[:_CALIBRATION_TOKENS]
        return [token for token in tokens if token < self._model.vocab_size][: self._model.trained_length]

    def prepare(self, request: Request, submit: Submit) -> Prepared:
        settings = None if request.settings is None else submit.settings[request.settings]
        config = GenerationConfig(**settings.fields) if settings else GenerationConfig()
        given = self._prompts.encode(request, submit.template_variables, self.session_len)
        prompt, scored_from = given.tokens, 1
        if request.answer is not None:
            scored_from, prompt = len(prompt), prompt + self._answer(request.answer, given)
        if len(prompt) + bool(settings) > self.session_len:
            raise PromptTooLong(f"{len(prompt)} tokens", self.session_len, len(prompt))
        new_tokens = (config.max_new_tokens or self.session_len) if settings else 0
        stop_ids, stop_strings = self._stops(config, given)
        task = Task(
            request.id,
            prompt,
            list(request.output),
            settings,
            request.seed,
            request.sample,
            max_length=min(len(prompt) + new_tokens, self.session_len),
            stop_ids=stop_ids,
            banned=self._banned(tuple(config.bad_token_ids or ()), tuple(config.bad_words or ())),
            images=request.images,
            adapter=request.adapter,
            shares_prefix=request.shares_prefix,
            scored_from=scored_from,
            text=given.text if request.images else None,
        )
        decode = partial(self._tokenizer.decode, skip_special_tokens=config.skip_special_tokens)
        # Without a context some decoders drop a first space, which a grammar may have asked for.
        context = [] if given.opens_turn and not is_constrained(config) else prompt[-_CONTEXT_TOKENS:]
        stream = TextStream(decode, context, stop_strings, config.include_stop_str_in_output)
        stream.skip(request.output)
        return Prepared(task, config, stream, given.truncated)

    def _answer(self, text: str, prompt: Prompt) -> list[int]:
        """The tokens in which the model would give this as its whole reply."""
        last = self._tokenizer.decode(prompt.tokens[-2:], skip_special_tokens=False)[-1:]
        starts_afresh = prompt.opens_turn and not last.isspace()
        encode = self._tokenizer.encode if starts_afresh else self._tokenizer.encode_continuation
        end = prompt.template.end_of_turn if prompt.opens_turn else None
        # Without an end, an answer that begins another would always score higher.
        tokens = encode(text + "\n") if end is None else [*encode(text), end]
        if not tokens or max(tokens) >= self._model.vocab_size:
            raise PromptError(f"The answer {text!r} cannot be spelled in this model's tokens.")
        return tokens

    def _stops(self, config: GenerationConfig, prompt: Prompt) -> tuple[list[int], list[str]]:
        ids = set(config.stop_token_ids or ())
        words = list(config.stop_words or ())
        if not config.ignore_eos or is_constrained(config):  # a number can only end with an end token
            ids |= self._tokenizer.end_ids
            words += prompt.template.stop_words
        # Special tokens leave no text to match.
        ids |= {token for word in words if (token := self._tokenizer.added_token_id(word)) is not None}
        return sorted(token for token in ids if token < self._model.vocab_size), words

    def _find_banned(self, ids: tuple[int, ...], words: tuple[str, ...]) -> list[list[int]]:
        banned: set[tuple[int, ...]] = {(token,) for token in ids}
        for word in words:
            spellings = [word] if self._tokenizer.added_token_id(word) is not None else [word, f" {word}"]
            banned |= {tuple(self._tokenizer.encode(text)) for text in spellings}
        return sorted(list(tokens) for tokens in banned if tokens and max(tokens) < self._model.vocab_size)


class PendingIntake:
    """Made in a thread: a download can take an hour, and the client must be watched meanwhile."""

    def __init__(self, opening: Open) -> None:
        self.future: Future[Intake] = Future()
        self.progress = Loading("importing")
        threading.Thread(target=self._make, args=(opening,), name="intake", daemon=True).start()

    def _make(self, opening: Open) -> None:
        try:
            self.future.set_result(Intake(opening, self._note))
        except NbinferError as error:
            self.future.set_exception(error)
        except Exception as error:
            message = (
                f"A config or tokenizer file of {opening.model} is not as expected ({error!r}). Download it again."
            )
            self.future.set_exception(ModelError(message))

    def _note(self, done: int, total: int) -> None:
        self.progress = Loading("downloading", done, total)
