"""A kernel that is known to fail on a device, and what runs in its place."""

from __future__ import annotations

import msgspec

from nbinfer_kernels.operations import OPERATIONS

FORMAT_VERSION = 1
KERNELS = tuple(OPERATIONS)
WHOLE_LIBRARY = "all"
FALLBACKS = {"spare": "the spare tile", "torch": "plain torch", "reference": "the reference"}
IMPLEMENTATIONS = ("own", *FALLBACKS)  # of a kernel, in the order in which it falls back


class Quarantine(msgspec.Struct, frozen=True):
    kernel: str  # one of KERNELS, or WHOLE_LIBRARY
    platform: str  # the device, and the versions and build of all that makes up the kernels
    reason: str
    report_id: str
    format_version: int = FORMAT_VERSION
    fallback: str = "torch"  # the first of FALLBACKS that may still run

    def notice(self) -> str:
        what = "All of nbinfer's kernels are" if self.kernel == WHOLE_LIBRARY else f"The {self.kernel} kernel is"
        return (
            f"{what} quarantined on this device, and {FALLBACKS[self.fallback]}, which is slower, runs instead. "
            f"{self.reason} See `nbinfer crash show {self.report_id}`; `nbinfer quarantine clear` undoes it."
        )
