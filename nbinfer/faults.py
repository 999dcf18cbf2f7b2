"""Cause real faults in an engine, to see or test what nbinfer does about them.

faults.inject(pipe, Fault("segfault", at="decode", after=20))
"""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import msgspec

from nbinfer.protocol.faults import VARIABLE, Fault

if TYPE_CHECKING:
    from nbinfer.client.pipeline import Pipeline

__all__ = ["Fault", "armed", "inject"]


def inject(pipe: Pipeline, *faults: Fault) -> None:
    """Arm `faults` in an open pipeline, in place of any earlier ones. With none, disarm it."""
    pipe.client.arm(list(faults))


@contextmanager
def armed(*faults: Fault) -> Iterator[None]:
    """Arm `faults`, from their very start, in the pipelines that are opened within the block."""
    before = os.environ.get(VARIABLE)
    os.environ[VARIABLE] = msgspec.json.encode(faults).decode()
    try:
        yield
    finally:
        if before is None:
            del os.environ[VARIABLE]
        else:
            os.environ[VARIABLE] = before
