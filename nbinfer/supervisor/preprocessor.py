"""From a model's name to its folder and tokenizer, and from a client's request to the engine's task."""

from __future__ import annotations

import os
import threading
from concurrent.futures import Future
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path
from typing import Any

from nbinfer.config.chat_template import ChatTemplateConfig
from nbinfer.config.engine import EngineConfig
from nbinfer.config.generation import GenerationConfig
from nbinfer.errors import ModelError, NbinferError, PromptError
from nbinfer.model.source.hub import OnProgress, fetch
from nbinfer.model.source.identity import require_unchanged, stamp
from nbinfer.model.support import examine
from nbinfer.protocol.messages import Loading, Open, Opened, Request, Submit, Task
from nbinfer.supervisor.prompts import PromptEncoder, PromptTooLong
from nbinfer.supervisor.replies import Replies
from nbinfer.text.stream import TextStream
from nbinfer.text.tokenizer import Tokenizer

_CALIBRATION_TOKENS = 192


@dataclass
class Prepared:
    task: Task
    config: GenerationConfig
    stream: TextStream
    truncated: bool
    forced: slice  # of a label's scores, those that do not count


class Preprocessor:
    """Making one finds all that is wrong with a model's files, short of loading its weights."""

    def __init__(self, opening: Open, on_progress: OnProgress, adapter_copies: Path | None = None) -> None:
        config = EngineConfig(**opening.config)
        self.notices: list[str] = []
        if opening.folder:
            self.folder = Path(opening.folder)
            require_unchanged(self.folder, opening.stamp)
        else:
            source = opening.model, config.revision, config.download_dir
            self.folder = fetch(*source, on_progress, remote_code=config.trust_remote_code, notify=self.notices.append)
        self.stamp = stamp(self.folder)
        self._model = examine(self.folder, config)
        self._tokenizer = Tokenizer(self.folder, config.trust_remote_code)
        self._tokenizer.end_ids |= self._model.end_ids
        markers = ChatTemplateConfig(**opening.chat_template or {})
        self._prompts = PromptEncoder(self.folder, self._model, self._tokenizer, markers, adapter_copies)
        self.session_len = config.session_len or self._model.trained_length
        self._replies = Replies(self._tokenizer, markers.meta_instruction)
        self._thinks = self._replies.thinks(self._prompts.template)
        self.notices += [*self._model.notices, *self._prompts.template.notices]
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
            revised_prompts=self._prompts.revised,
            stamp=self.stamp,
            thinks=self._thinks,
        )

    def calibration(self) -> list[int]:
        text = files("nbinfer.text").joinpath("calibration.txt").read_text(encoding="utf-8")
        tokens = self._tokenizer.encode_prompt(text)[:_CALIBRATION_TOKENS]
        return [token for token in tokens if token < self._model.vocab_size][: self._model.trained_length]

    def prepare(self, request: Request, submit: Submit) -> Prepared | None:
        """None for a spelling that the request's label does not have."""
        settings = None if request.settings is None else submit.settings[request.settings]
        config = GenerationConfig(**settings.fields) if settings else GenerationConfig()
        given = self._prompts.encode(request, submit.template_variables, self.session_len)
        prompt, scored_from, forced = given.tokens, 1, slice(0, 0)
        if request.answer is not None:
            if not (spelling := self._replies.spelling(request, submit.template_variables, given)):
                return None
            if max(spelling.tokens, default=self._model.vocab_size) >= self._model.vocab_size:
                raise PromptError(f"The answer {request.answer!r} cannot be spelled in this model's tokens.")
            scored_from, prompt, forced = len(prompt), prompt + spelling.tokens, spelling.forced
        if len(prompt) + bool(settings) > self.session_len:
            raise PromptTooLong(f"{len(prompt)} tokens", self.session_len, len(prompt))
        new_tokens = (config.max_new_tokens or self.session_len) if settings else 0
        reply = self._replies.plan(request, submit.template_variables, given, config)
        task = Task(
            request.id,
            prompt,
            list(request.output),
            settings,
            request.seed,
            request.sample,
            max_length=min(len(prompt) + new_tokens, self.session_len),
            stop_ids=[token for token in reply.stop_ids if token < self._model.vocab_size],
            banned=[token for token in config.bad_token_ids or () if token < self._model.vocab_size],
            images=request.images,
            image_sizes=request.image_sizes,
            adapter=request.adapter or self._model.adapter,
            shares_prefix=request.shares_prefix,
            cache_salt=request.cache_salt,
            scored_from=scored_from,
            text=given.text if request.images else None,
            reply_format=reply.form,
        )
        return Prepared(task, config, reply.stream, given.truncated, forced)


class PendingPreprocessor:
    """Made in a thread: a download can take an hour, and the client must be watched meanwhile."""

    def __init__(self, opening: Open, adapter_copies: Path | None = None) -> None:
        self.future: Future[Preprocessor] = Future()
        self.progress = Loading("importing")
        threading.Thread(target=self._make, args=(opening, adapter_copies), name="preprocessor", daemon=True).start()

    def _make(self, opening: Open, adapter_copies: Path | None) -> None:
        try:
            self.future.set_result(Preprocessor(opening, self._note, adapter_copies))
        except NbinferError as error:
            self.future.set_exception(error)
        except Exception as error:
            message = (
                f"A config or tokenizer file of {opening.model} is not as expected ({error!r}). Download it again."
            )
            self.future.set_exception(ModelError(message))

    def _note(self, done: int, total: int) -> None:
        self.progress = Loading("downloading", done, total)
