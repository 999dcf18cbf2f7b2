"""From a model's name to its folder and tokenizer, and from a client's request to the engine's task."""

from __future__ import annotations

import os
import threading
from concurrent.futures import Future
from dataclasses import dataclass
from functools import lru_cache, partial
from importlib.resources import files
from pathlib import Path
from typing import Any, NamedTuple

from nbinfer.config.chat_template import ChatTemplateConfig
from nbinfer.config.engine import EngineConfig
from nbinfer.config.generation import GenerationConfig, is_constrained
from nbinfer.errors import ModelError, NbinferError, PromptError
from nbinfer.model.files import read_json
from nbinfer.model.hub import OnProgress, fetch
from nbinfer.model.identity import stamp
from nbinfer.model.support import examine
from nbinfer.protocol import Loading, Open, Opened, Request, Submit, Task
from nbinfer.text import truncation
from nbinfer.text.stream import TextStream
from nbinfer.text.template import ChatTemplate
from nbinfer.text.tokenizer import Tokenizer

_CALIBRATION_TOKENS = 192
_CONTEXT_TOKENS = 4
_IMAGE_MARKER_IDS = ("vision_start_token_id", "image_token_id", "image_token_index", "vision_end_token_id")
_LONGEST_TOKEN = 256  # characters; more than in any known vocabulary


class PromptTooLong(PromptError):
    def __init__(self, size: str, session_len: int, tokens: int = 0) -> None:
        super().__init__(
            f"The prompt is too long: it has {size}, but session_len allows {session_len} tokens for the prompt and "
            "the answer together. Shorten the prompt, or raise session_len."
        )
        self.tokens = tokens


class _Prompt(NamedTuple):
    tokens: list[int]
    text: str
    opens_turn: bool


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
        self._template = ChatTemplate(self.folder, self._tokenizer, markers, self._image_marker())
        self.session_len = config.session_len or self._model.trained_length
        self._banned = lru_cache(maxsize=8)(self._find_banned)  # a batch's rows share them
        self.notices = [*self._model.notices, *self._template.notices]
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
            sorted(self._template.variables),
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
        if request.images and not self._model.sees_images:
            raise PromptError("The prompt has an image, but this model reads only text. Use a vision-language model.")
        (prompt, text, opens_turn), truncated = self._fit(request, submit.template_variables)
        scored_from = 1
        if request.answer is not None:
            scored_from, prompt = len(prompt), prompt + self._answer(request.answer, prompt, opens_turn)
        if len(prompt) + bool(settings) > self.session_len:
            raise PromptTooLong(f"{len(prompt)} tokens", self.session_len, len(prompt))
        new_tokens = (config.max_new_tokens or self.session_len) if settings else 0
        stop_ids, stop_strings = self._stops(config)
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
            text=text if request.images else None,
        )
        decode = partial(self._tokenizer.decode, skip_special_tokens=config.skip_special_tokens)
        # Without a context some decoders drop a first space, which a grammar may have asked for.
        context = [] if opens_turn and not is_constrained(config) else prompt[-_CONTEXT_TOKENS:]
        stream = TextStream(decode, context, stop_strings, config.include_stop_str_in_output)
        stream.skip(request.output)
        return Prepared(task, config, stream, truncated)

    def _image_marker(self) -> str:
        config = read_json(self.folder / "config.json")
        ids = [config.get(name) for name in _IMAGE_MARKER_IDS]
        known = [number for number in dict.fromkeys(ids) if isinstance(number, int) and number >= 0]
        return "".join(self._tokenizer.token_name(number) or "" for number in known)

    def _fit(self, request: Request, variables: dict[str, Any]) -> tuple[_Prompt, bool]:
        """The prompt, and whether it had to be cut."""
        if not request.truncate_for:
            return self._tokens(request, variables), False
        # The answer gets at most half of what the template and the system prompt leave.
        fixed = 0 if request.tokens else len(self._tokens(truncation.clip(request, 1), variables).tokens)
        limit = self.session_len - max(1, min(request.truncate_for, (self.session_len - fixed) // 2))
        cut = truncation.clip(request, self.session_len * _LONGEST_TOKEN // 4)
        prompt = self._tokens(cut, variables)
        while (excess := len(prompt.tokens) - limit) > 0 and (less := truncation.shorten(cut, excess, self._tokenizer)):
            cut, prompt = less, self._tokens(less, variables)
        return prompt, cut != request

    def _tokens(self, request: Request, variables: dict[str, Any]) -> _Prompt:
        tokens, text, opens_turn = request.tokens, request.text or "", False
        if tokens is None:
            if request.messages:
                text, opens_turn = self._template.render(request.messages, variables, bool(request.images))
            elif request.images:
                text = self._template.mark_images(text)
            if len(text) > self.session_len * _LONGEST_TOKEN:  # tokenizing it could take minutes
                raise PromptTooLong(f"{len(text):,} characters", self.session_len)
            tokens = self._tokenizer.encode_prompt(text)
        if not tokens:
            raise PromptError("The prompt is empty: it comes to no tokens. Give some text.")
        size = self._model.vocab_size
        # A few models number their image token past the vocabulary, and their processor deals with it.
        if (min(tokens) < 0 or max(tokens) >= size) and not (request.images and self._model.backend == "transformers"):
            place, token = next((place, token) for place, token in enumerate(tokens) if not 0 <= token < size)
            raise PromptError(
                f"Token id {token}, at position {place}, is outside the model's vocabulary (0 to {size - 1}). "
                "Use this model's own tokenizer."
            )
        return _Prompt(tokens, text, opens_turn)

    def _answer(self, text: str, prompt: list[int], opens_turn: bool) -> list[int]:
        """The tokens in which the model would give this as its whole reply."""
        starts_afresh = opens_turn and not self._tokenizer.decode(prompt[-2:], skip_special_tokens=False)[-1:].isspace()
        encode = self._tokenizer.encode if starts_afresh else self._tokenizer.encode_continuation
        end = self._template.end_of_turn if opens_turn else None
        # Without an end, an answer that begins another would always score higher.
        tokens = encode(text + "\n") if end is None else [*encode(text), end]
        if not tokens or max(tokens) >= self._model.vocab_size:
            raise PromptError(f"The answer {text!r} cannot be spelled in this model's tokens.")
        return tokens

    def _stops(self, config: GenerationConfig) -> tuple[list[int], list[str]]:
        ids = set(config.stop_token_ids or ())
        words = list(config.stop_words or ())
        if not config.ignore_eos or is_constrained(config):  # a number can only end with an end token
            ids |= self._tokenizer.end_ids
            words += self._template.stop_words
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
