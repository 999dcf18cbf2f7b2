"""Tab completion on a magic's line."""

from __future__ import annotations

import glob
import os
from collections.abc import Mapping
from typing import Any

from IPython.core import completer

from nbinfer.client.pipeline import Pipeline
from nbinfer.notebook.arguments import MagicParser


def register(shell: Any, parser: MagicParser) -> None:
    def replacements(text_until_cursor: str, token: str) -> list[str]:
        """IPython replaces only `token`, which may be just the end of a word."""
        line = text_until_cursor.rpartition("\n")[2].lstrip()
        if not line.startswith(f"{parser.prog} "):
            return []
        before, _, typed = line.rpartition(" ")
        return [word[len(typed) - len(token) :] for word in _words(parser, before.split()[1:], typed, shell.user_ns)]

    def matcher(context: Any) -> dict[str, Any]:
        found = replacements(context.text_until_cursor, context.token)
        # Without `suppress`, Jedi adds Python names, and offers --quant-print beside --quant-policy.
        return {"completions": [completer.SimpleCompletion(text) for text in found], "suppress": bool(found)}

    def hook(_shell: Any, event: Any) -> list[str]:
        return replacements(event.text_until_cursor, event.symbol)

    if hasattr(completer, "context_matcher"):
        vars(matcher).update(matcher_api_version=2, matcher_priority=1, matcher_identifier=parser.prog)
        matchers = shell.Completer.custom_matchers
        matchers[:] = [*(old for old in matchers if getattr(old, "matcher_identifier", "") != parser.prog), matcher]
    else:  # before IPython 8.6, as on Colab
        shell.set_hook("complete_command", hook, str_key=parser.prog)


def _words(parser: MagicParser, before: list[str], typed: str, variables: Mapping[str, Any]) -> list[str]:
    command = parser.commands.get(before[0], parser) if before else parser
    if typed.startswith("-"):
        words = command.flags
    elif command.commands:
        words = list(command.commands)
    elif before in (["load"], ["compare"]):
        words = [*_cached_models(), *glob.glob(glob.escape(typed) + "*/")]
    elif before[-1:] == ["--pipe"] or (command is not parser and len(before) == 1):
        words = [name for name, value in variables.items() if isinstance(value, Pipeline) and name[0] != "_"]
    else:
        words = command.flags
    return [word for word in words if word.startswith(typed)]


def _cached_models() -> list[str]:
    from huggingface_hub.constants import HF_HUB_CACHE

    folders = glob.glob(os.path.join(glob.escape(HF_HUB_CACHE), "models--*"))
    return [os.path.basename(folder).removeprefix("models--").replace("--", "/") for folder in folders]
