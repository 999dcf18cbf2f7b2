"""Kernels that are known to fail here. Each record is a file of its own, so that processes need no lock."""

from __future__ import annotations

import hashlib
from pathlib import Path

import msgspec

from nbinfer.system.folders import home, newest_first, write_atomically

FORMAT_VERSION = 1
# `attention` includes the cache write, with which it shares the cache's byte order.
KERNELS = (
    *("quant_linear", "float_linear", "fp8_linear", "codebook_linear", "grouped_linear", "best_outputs"),
    *("add_norm", "rope", "silu_mul", "attention"),
)
WHOLE_LIBRARY = "all"
FALLBACKS = {"spare": "the spare tile", "torch": "plain torch", "reference": "the reference"}
RUNGS = ("own", *FALLBACKS)  # the ladder, from the top


class Quarantine(msgspec.Struct, frozen=True):
    kernel: str  # one of KERNELS, or WHOLE_LIBRARY
    platform: str  # the device, and the versions and build of all that makes up the kernels
    reason: str
    report_id: str
    format_version: int = FORMAT_VERSION
    fallback: str = "torch"  # the highest rung that is left

    def notice(self) -> str:
        what = "All of nbinfer's kernels are" if self.kernel == WHOLE_LIBRARY else f"The {self.kernel} kernel is"
        return (
            f"{what} quarantined on this device, and {FALLBACKS[self.fallback]}, which is slower, runs instead. "
            f"{self.reason} See `nbinfer crash show {self.report_id}`; `nbinfer quarantine clear` undoes it."
        )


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
