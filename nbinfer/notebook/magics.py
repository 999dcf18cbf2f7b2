"""What `%load_ext nbinfer` adds to IPython."""

from __future__ import annotations

import re
from argparse import Namespace
from collections.abc import Callable
from typing import Any

from IPython.core import inputtransformer2
from IPython.core.error import UsageError
from IPython.core.magic import MAGIC_NO_VAR_EXPAND_ATTR

from nbinfer.client.pipeline import Pipeline
from nbinfer.client.session import ChatHistory
from nbinfer.config.flags import read_flags
from nbinfer.config.generation import GenerationConfig
from nbinfer.display import frontend, tracebacks
from nbinfer.display.answers import session_html
from nbinfer.isolation import magic as isolation
from nbinfer.notebook import commands, completion
from nbinfer.notebook.arguments import MagicParser, chat_parser, generate_parser, nbinfer_parser
from nbinfer.notebook.live_answer import follow
from nbinfer.notebook.variables import fill
from nbinfer.response import Response
from nbinfer.wording import transcript

_PROMPT_CELL = re.compile(r"%%(generate|chat)(\s|$)")


def register(shell: Any) -> None:
    magics = _Magics(shell)
    magics.add("nbinfer", "line", nbinfer_parser(), lambda arguments, cell: commands.run(arguments, shell.user_ns))
    magics.add("generate", "cell", generate_parser(), magics.generate)
    magics.add("chat", "cell", chat_parser(), magics.chat)
    if _keep_prompt_as_typed not in shell.input_transformers_cleanup:
        shell.input_transformers_cleanup.insert(0, _keep_prompt_as_typed)
    isolation.register(shell)


def _keep_prompt_as_typed(lines: list[str]) -> list[str]:
    """Turns the cell into its call before IPython can strip `>>>` and `In [1]:` from it, or refuse an empty one."""
    start = next((place for place, line in enumerate(lines) if line.strip()), 0)
    if not (lines and _PROMPT_CELL.match(lines[start])):
        return lines
    to_call: Callable[[list[str]], list[str]] = inputtransformer2.cell_magic
    return to_call([lines[start], *(lines[start + 1 :] or ["\n"])])


# Keeps it out of a terminal's test for whether the user has finished typing.
vars(_keep_prompt_as_typed)["has_side_effects"] = True


class _Magics:
    def __init__(self, shell: Any) -> None:
        self._shell = shell
        self._chat = ChatHistory()

    def add(self, name: str, kind: str, parser: MagicParser, action: Callable[[Namespace, str], None]) -> None:
        def magic(line: str, cell: str = "") -> None:
            try:
                if arguments := parser.read(line, self._variables()):
                    action(arguments, cell)
            except KeyboardInterrupt as interrupt:
                tracebacks.shorten(interrupt)
                raise

        magic.__doc__ = parser.format_help()
        setattr(magic, MAGIC_NO_VAR_EXPAND_ATTR, True)
        self._shell.register_magic_function(magic, kind, name)
        completion.register(self._shell, parser)

    def generate(self, arguments: Namespace, cell: str) -> None:
        if not cell.strip():
            raise UsageError("Write the prompt on the lines below %%generate.")
        pipe = commands.chosen_pipeline(arguments.pipe, self._shell.user_ns)
        self._answer(pipe, self._prompt(arguments, cell), arguments)

    def chat(self, arguments: Namespace, cell: str) -> None:
        if arguments.reset:
            self._chat = ChatHistory()
        if arguments.system is not None:
            self._chat.system = arguments.system
        if not cell.strip():
            text = transcript(self._chat.history) or "An empty conversation"
            return frontend.show(text, session_html(self._chat.system, self._chat.history))
        pipe = commands.chosen_pipeline(arguments.pipe, self._shell.user_ns)
        prompt = self._prompt(arguments, cell)
        self._chat.record(prompt, self._answer(pipe, self._chat.messages(prompt, pipe.client.model), arguments))

    def _answer(self, pipe: Pipeline, prompt: Any, arguments: Namespace) -> Response:
        stream = pipe.stream_infer(prompt, **self._fields(arguments))
        try:
            follow(pipe, stream)
        finally:
            if arguments.out:
                self._shell.user_ns[arguments.out] = stream.so_far()
        return stream.so_far()

    def _fields(self, arguments: Namespace) -> dict[str, Any]:
        fields = read_flags(arguments, GenerationConfig)
        if sum(each is not None for each in (arguments.schema, arguments.regex, fields.get("response_format"))) > 1:
            raise UsageError("--schema and --regex each set --response-format. Give only one of them.")
        if arguments.regex is not None:
            fields["response_format"] = {"type": "regex_schema", "regex_schema": arguments.regex}
        elif arguments.schema is not None:
            schema = commands.value_of(arguments.schema, self._shell.user_ns)
            as_format = {"type": "json_schema", "json_schema": {"schema": schema}}
            fields["response_format"] = schema if isinstance(schema, type) else as_format
        return fields

    def _prompt(self, arguments: Namespace, cell: str) -> str:
        text = cell.strip("\n")
        return text if arguments.verbatim else fill(text, self._variables())

    def _variables(self) -> dict[str, Any]:
        """The user's own, without those that IPython put there, such as `In`, `_` and `exit`."""
        hidden = self._shell.user_ns_hidden
        everything = self._shell.user_ns.items()
        return {name: value for name, value in everything if name not in hidden or hidden[name] is not value}
