"""From a conversation to the text that the model reads."""

from __future__ import annotations

import json
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import jinja2
import jinja2.ext
import jinja2.meta
from jinja2.sandbox import ImmutableSandboxedEnvironment

from nbinfer.config.chat_template import MARKERS, ChatTemplateConfig
from nbinfer.errors import ConfigError, ModelError, PromptError
from nbinfer.model.files import read_json
from nbinfer.text.tokenizer import Tokenizer
from nbinfer.vl.constants import IMAGE_TOKEN

Messages = list[dict[str, Any]]

_CUT_HERE = "NBINFER-CONTINUE-HERE"
_TURN_MARKERS = {
    "system": ("system", "eosys"),
    "user": ("user", "eoh"),
    "assistant": ("assistant", "eoa"),
    "tool": ("tool", "eotool"),
}


class Rendered(NamedTuple):
    text: str
    opens_turn: bool  # the answer starts afresh, rather than going on from the text


class ChatTemplate:
    def __init__(self, folder: Path, tokenizer: Tokenizer, config: ChatTemplateConfig, image_marker: str = "") -> None:
        """`image_marker` is the model's text for an image, for use where its template writes none."""
        self._config, self._image_marker = config, image_marker
        self._takes_images = self._needs_parts = False
        self._special_tokens = tokenizer.special_tokens
        self._markers = {name: getattr(config, name) or "" for name in MARKERS}
        self._templates: dict[str, jinja2.Template] = {}
        self.variables: set[str] = set()
        self.stop_words = list(config.stop_words or [])
        self.notices: list[str] = []
        self.end_of_turn = tokenizer.token_id(tokenizer.special_tokens.get("eos_token", ""))
        if config.model_path:
            self.notices.append("ChatTemplateConfig.model_path has no effect: the template comes with the model.")
        if config.capability == "completion" or (config.model_name == "base" and not any(self._markers.values())):
            self._markers = dict.fromkeys(MARKERS, "")
        elif any(self._markers.values()):
            self._adopt_markers(tokenizer)
        else:
            self._compile(_sources(folder, tokenizer), folder)
            self._probe_parts()
            self._stop_at_end_of_turn(tokenizer)
            if self._templates and config.model_name != "hf":
                self.notices.append(
                    f"model_name={config.model_name!r} has no effect: the model's own template is used."
                )

    def render(self, messages: Messages, variables: dict[str, Any], has_images: bool = False) -> Rendered:
        """With `has_images`, each IMAGE_TOKEN in a message stands for one."""
        if self._config.meta_instruction and messages[0]["role"] != "system":
            messages = [{"role": "system", "content": self._config.meta_instruction}, *messages]
        continues = messages[-1]["role"] == "assistant" and isinstance(messages[-1].get("content"), str)
        if continues:
            messages = [*messages[:-1], messages[-1] | {"content": messages[-1]["content"] + _CUT_HERE}]
        if has_images and self._takes_images:
            messages = [_in_parts(each, IMAGE_TOKEN) if IMAGE_TOKEN in _text(each) else each for each in messages]
        text = self._render_jinja(messages, variables, continues) if self._templates else self._render_plain(messages)
        if has_images:
            text = self.mark_images(text)
        if continues:
            text, found, _ = text.rpartition(_CUT_HERE)
            if not found:
                raise PromptError("The chat template drops the last assistant message, so it cannot be continued.")
        has_turns = bool(self._templates or self._markers["assistant"])
        return Rendered(text, opens_turn=has_turns and not continues)

    def mark_images(self, text: str) -> str:
        if IMAGE_TOKEN in text and not self._image_marker:
            raise PromptError("Neither the chat template nor config.json says how this model marks an image.")
        return text.replace(IMAGE_TOKEN, self._image_marker)

    def _probe_parts(self) -> None:
        """A template may take a message's content as a string, as a list of parts, or as either."""

        def rendered(content: Any) -> str:
            with suppress(PromptError):
                text = self._render_jinja([{"role": "user", "content": content}], {}, continues=False)
                return text if _CUT_HERE in text and "'type'" not in text else ""
            return ""

        part = {"type": "text", "text": _CUT_HERE}
        if self._templates and (in_parts := rendered([part])):
            self._takes_images = rendered([{"type": "image"}, part]) not in ("", in_parts)
            self._needs_parts = not rendered(_CUT_HERE)

    def _adopt_markers(self, tokenizer: Tokenizer) -> None:
        if self._config.user is None or self._config.assistant is None:
            raise ConfigError(
                "Markers in ChatTemplateConfig replace the model's template, so `user` and `assistant` must both be "
                "given. To change only the system prompt, set `meta_instruction`."
            )
        if self._config.stop_words is None and self._markers["eoa"].strip():
            self.stop_words.append(self._markers["eoa"].strip())
        if closing := tokenizer.encode_continuation(self._markers["eoa"]):
            self.end_of_turn = closing[0]

    def _stop_at_end_of_turn(self, tokenizer: Tokenizer) -> None:
        """Some models, such as the first Llama 3 files, do not list the token that ends their turn as an end token."""
        talk: Messages = [{"role": "user", "content": "?"}, {"role": "assistant", "content": _CUT_HERE}]
        with suppress(PromptError):
            after = self._render_jinja(talk, {}, continues=True).partition(_CUT_HERE)[2] if self._templates else ""
            word = tokenizer.decode(tokenizer.encode(after.strip())[:1], skip_special_tokens=False)
            if (token := tokenizer.added_token_id(word)) is not None:
                self.end_of_turn = token
                self.stop_words += [] if token in tokenizer.end_ids else [word]

    def _compile(self, sources: dict[str, str], folder: Path) -> None:
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[jinja2.ext.loopcontrols, _GenerationTag]
        )
        environment.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False} | options)
        # One moment for the pipeline's life, so that a prompt does not change when it is resumed after midnight.
        environment.globals.update(raise_exception=_refuse, strftime_now=datetime.now().strftime)
        try:
            for name, source in sources.items():
                self.variables |= jinja2.meta.find_undeclared_variables(environment.parse(source))
                self._templates[name] = environment.from_string(source)
        except jinja2.TemplateError as error:
            raise ModelError(
                f"The chat template in {folder} is not valid: {error}. Give your own with ChatTemplateConfig."
            ) from None
        if not sources:
            self.notices.append("This model has no chat template, so prompts are sent as plain text.")

    def _render_jinja(self, messages: Messages, variables: dict[str, Any], continues: bool) -> str:
        wanted = "tool_use" if variables.get("tools") and "tool_use" in self._templates else "default"
        template = self._templates.get(wanted) or next(iter(self._templates.values()))
        defaults = {"tools": None, "documents": None, "add_generation_prompt": not continues, **self._special_tokens}
        if self._needs_parts:
            messages = [_in_parts(each) if _text(each) else each for each in messages]
        try:
            return template.render(defaults | variables | {"messages": messages})
        except Exception as error:  # a template is a program, and can raise anything
            raise PromptError(f"The model's chat template refused these messages: {error}") from None

    def _render_plain(self, messages: Messages) -> str:
        turns = []
        for message in messages:
            if message["role"] not in _TURN_MARKERS:
                raise PromptError(f"The role {message['role']!r} is not one of {', '.join(_TURN_MARKERS)}.")
            start, end = (self._markers[name] for name in _TURN_MARKERS[message["role"]])
            separator = self._markers["separator"] if message["role"] == "assistant" else ""
            turns.append(start + (message.get("content") or "") + end + separator)
        return "".join(turns) + self._markers["assistant"]


class _GenerationTag(jinja2.ext.Extension):
    """`{% generation %}` marks text for training masks; here its body is simply kept."""

    tags = {"generation"}  # noqa: RUF012 (Jinja declares it an instance variable)

    def parse(self, parser: jinja2.parser.Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _text(message: dict[str, Any]) -> str:
    content = message.get("content")
    return content if isinstance(content, str) else ""


def _in_parts(message: dict[str, Any], image_mark: str | None = None) -> dict[str, Any]:
    parts: list[dict[str, str]] = []
    for place, text in enumerate(message["content"].split(image_mark) if image_mark else [message["content"]]):
        parts += [{"type": "image"}] * (place > 0) + [{"type": "text", "text": text}] * bool(text)
    return message | {"content": parts}


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _sources(folder: Path, tokenizer: Tokenizer) -> dict[str, str]:
    if (file := folder / "chat_template.jinja").exists():
        named = {"default": file} | {path.stem: path for path in folder.glob("additional_chat_templates/*.jinja")}
        return {name: path.read_text(encoding="utf-8-sig") for name, path in named.items()}
    # The first is the processor's, and knows about images.
    given = read_json(folder / "chat_template.json").get("chat_template") or tokenizer.config.get("chat_template")
    if isinstance(given, list):
        return {entry["name"]: entry["template"] for entry in given}
    return {"default": given} if given else {}
