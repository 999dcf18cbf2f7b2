"""The `nbinfer` command."""

from nbinfer.cli.dispatch import main

__all__ = ["main"]
