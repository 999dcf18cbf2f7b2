"""Telling the exceptions that end an engine from those that fail one request."""

from __future__ import annotations

import errno
import math
import re

# CUDA's errors reach Python as plain text, through torch or Triton. The first match wins.
_PATTERNS = (
    ("device_out_of_memory", r"(cuda|cublas).*(out of memory|alloc_failed)"),
    ("host_out_of_memory", r"can't allocate memory|cannot allocate memory|std::bad_alloc"),
    ("cuda_illegal_address", r"cuda.*(illegal memory access|misaligned address)"),
    ("cuda_assert", r"device-side assert"),
    (
        "cuda_device_lost",
        r"cuda.*(busy or unavailable|no cuda-capable device|unknown error|uncorrectable|shutting down)",
    ),
    ("cuda_launch_failure", r"cuda.*(launch|no kernel image|illegal instruction|invalid configuration)"),
    ("cuda_error", r"cuda (driver )?error|triton error \[cuda\]|cublas_status"),
)
_DISK_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EACCES, errno.ENOTDIR)


class RowFailed(Exception):
    """One request cannot go on. The others can."""

    def __init__(self, code: str, message: str, prompt_tokens: int = 0) -> None:
        super().__init__(message)
        self.code, self.prompt_tokens = code, prompt_tokens  # with its images, if they make the prompt too long


class BrokenKernel(Exception):
    """One of our kernels would not load or run, or disagreed with the reference."""


def fatal_kind(error: BaseException) -> str | None:
    """The kind of crash that `error` amounts to, if the engine cannot go on after it."""
    if isinstance(error, MemoryError) or (isinstance(error, OSError) and error.errno == errno.ENOMEM):
        return "host_out_of_memory"
    if isinstance(error, BrokenKernel):
        cause = error.__cause__
        return "disk_error" if isinstance(cause, OSError) and cause.errno in _DISK_ERRORS else "kernel_check"
    if isinstance(error, RuntimeError):
        first_line = str(error).strip().partition("\n")[0].lower()
        return next((kind for kind, pattern in _PATTERNS if re.search(pattern, first_line)), None)
    return None


def logits_flaw(best_logit: float) -> str:
    return "NaN" if math.isnan(best_logit) else "+inf" if best_logit > 0 else "no finite value"
