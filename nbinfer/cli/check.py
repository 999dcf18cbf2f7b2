"""nbinfer check."""

from __future__ import annotations

from argparse import Namespace

from nbinfer.cli.commands import Commands
from nbinfer.cli.output import say, say_json
from nbinfer.config.engine import EngineConfig
from nbinfer.config.flags import add_flags, read_flags


def declare(commands: Commands) -> None:
    parser = commands.add("check", _check)
    parser.add_argument("model", metavar="MODEL", help="a folder or a hub id")
    add_flags(parser, EngineConfig)


def _check(options: Namespace) -> int:
    """Say whether a model would run, and how, without loading it.

    The exit status is 0 only if it would.
    """
    from nbinfer.tools.check import check  # the tokenizer's libraries would slow every other command

    result = check(options.model, **read_flags(options, EngineConfig))
    if options.json:
        say_json(result)
    else:
        say(str(result))
    return 0 if result.ok else 1
