"""What the commands share: how one is declared, and how it opens a pipeline."""

from __future__ import annotations

from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from contextlib import AbstractContextManager

from nbinfer.client.pipeline import Pipeline, releasing
from nbinfer.config.engine import EngineConfig
from nbinfer.config.flags import add_flags, read_flags

Command = Callable[[Namespace], int | None]  # returns the exit status, where None is 0


class Commands:
    """The subcommands of `parser`."""

    def __init__(self, parser: ArgumentParser) -> None:
        self._choices = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)

    def add(self, name: str, run: Command, *aliases: str, json: bool = True) -> ArgumentParser:
        """`run`'s docstring is the command's help."""
        parser = self._parser(name, run.__doc__ or "", aliases)
        parser.set_defaults(run=run)
        if json:
            parser.add_argument("--json", action="store_true", help="print JSON")
        return parser

    def add_on_model(self, name: str, run: Command, json: bool = True) -> ArgumentParser:
        """A command whose first argument is a model, and which takes the engine's settings as flags."""
        parser = self.add(name, run, json=json)
        parser.add_argument("model", metavar="MODEL", help="a folder or a hub id")
        add_flags(parser, EngineConfig)
        return parser

    def group(self, name: str, description: str) -> Commands:
        return Commands(self._parser(name, description, ()))

    def _parser(self, name: str, description: str, aliases: tuple[str, ...]) -> ArgumentParser:
        summary = description.partition("\n")[0]
        return self._choices.add_parser(name, aliases=aliases, help=summary, description=description)


def open_pipeline(options: Namespace) -> AbstractContextManager[Pipeline]:
    return releasing(Pipeline(options.model, **read_flags(options, EngineConfig)))
