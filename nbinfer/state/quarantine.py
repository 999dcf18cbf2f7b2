"""Kernels that are known to fail here. Each record is a file of its own, so that processes need no lock."""

from __future__ import annotations

import hashlib
from pathlib import Path

import msgspec

from nbinfer.protocol.quarantine import FALLBACKS, FORMAT_VERSION, Quarantine
from nbinfer.system.folders import home, newest_first, write_atomically


def save(record: Quarantine) -> None:
    digest = hashlib.sha256(record.platform.encode()).hexdigest()[:12]
    write_atomically(_folder() / f"{record.kernel}-{digest}.json", msgspec.json.format(msgspec.json.encode(record)))


def load_all() -> tuple[list[Quarantine], list[str]]:
    """The records, and a message for each file that cannot be read."""
    records, problems = [], []
    for path in newest_first(_folder(), "*.json"):
        try:
            record = msgspec.json.decode(path.read_bytes(), type=Quarantine)
            if record.format_version > FORMAT_VERSION or record.fallback not in FALLBACKS:
                raise ValueError("a newer nbinfer wrote it")
            records.append(record)
        except (OSError, ValueError, msgspec.DecodeError) as error:
            problems.append(f"{path} cannot be read ({error}) and is skipped. Delete that file.")
    return records, problems


def clear(kernel: str | None = None) -> int:
    """Forget the quarantines of one kernel, or of all; returns how many."""
    paths = newest_first(_folder(), f"{kernel}-*.json" if kernel else "*.json")
    for path in paths:
        path.unlink(missing_ok=True)
    return len(paths)


def _folder() -> Path:
    return home() / "quarantine"
