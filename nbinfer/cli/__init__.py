"""The `nbinfer` command."""

from __future__ import annotations

from collections.abc import Sequence


def main(arguments: Sequence[str] | None = None) -> int:
    # The notebook magics import `flags` from this package, and should not pay for the commands.
    from nbinfer.cli.dispatch import dispatch

    return dispatch(arguments)
