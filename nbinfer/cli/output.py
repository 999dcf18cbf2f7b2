"""All that the command prints. Results go to stdout, and everything else to stderr."""

from __future__ import annotations

import json
import sys
from collections.abc import Sequence

import msgspec

from nbinfer.wording import printable


def say(text: str, end: str = "\n") -> None:
    print(printable(text), end=end, flush=True)


def remark(text: str, end: str = "\n") -> None:
    print(printable(text), end=end, file=sys.stderr, flush=True)


def warn(text: object) -> None:
    remark(f"nbinfer: warning: {text}")


def say_json(value: object) -> None:
    print(json.dumps(msgspec.to_builtins(value), indent=2), flush=True)


def say_table(heading: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    cells = [[printable(" ".join(str("-" if c is None else c).split())) for c in row] for row in (heading, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        say("  ".join(map(str.ljust, row, widths)).rstrip())
