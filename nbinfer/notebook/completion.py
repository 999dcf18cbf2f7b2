"""Tab completion on a magic's line."""

from __future__ import annotations

import glob
import os
from collections.abc import Mapping
from typing import Any

from nbinfer.client.pipeline import Pipeline
from nbinfer.notebook.arguments import Parser


def candidates(parser: Parser, line: str, variables: Mapping[str, Any]) -> list[str]:
    """Whole words that could replace the last one of `line`, which ends at the cursor."""
    typed = "" if line[-1:].isspace() else line.split()[-1]
    before = line.removesuffix(typed).split()[1:]
    command = parser.commands.get(before[0], parser) if before else parser
    if typed.startswith("-"):
        words = command.flags()
    elif command.commands:
        words = list(command.commands)
    elif before == ["load"]:
        words = [*_cached_models(), *glob.glob(glob.escape(typed) + "*/")]
    elif before[-1:] == ["--pipe"] or (command is not parser and len(before) == 1):
        words = [name for name, value in variables.items() if isinstance(value, Pipeline) and name[0] != "_"]
    else:
        words = command.flags()
    return [word for word in words if word.startswith(typed)]


def _cached_models() -> list[str]:
    from huggingface_hub.constants import HF_HUB_CACHE

    folders = glob.glob(os.path.join(glob.escape(HF_HUB_CACHE), "models--*"))
    return [os.path.basename(folder).removeprefix("models--").replace("--", "/") for folder in folders]
