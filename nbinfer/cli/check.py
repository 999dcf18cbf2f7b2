"""nbinfer check."""

from __future__ import annotations

from argparse import Namespace

from nbinfer.cli.commands import Commands
from nbinfer.cli.output import say_result
from nbinfer.config.engine import EngineConfig
from nbinfer.config.flags import read_flags


def declare(commands: Commands) -> None:
    commands.add_on_model("check", _check)


def _check(options: Namespace) -> int:
    """Say whether a model would run, and how, without loading it.

    The exit status is 0 only if it would.
    """
    from nbinfer.tools.check import check  # the tokenizer's libraries would slow every other command

    result = check(options.model, **read_flags(options, EngineConfig))
    say_result(options, result, str(result))
    return 0 if result.ok else 1
