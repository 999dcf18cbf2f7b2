"""The crashes that count against one request. They stay with it when it moves to another replica."""

from __future__ import annotations

from dataclasses import dataclass

from nbinfer.protocol.messages import Task

# For a request that keeps crashing the engine at different tokens.
_CRASHES_UNTIL_ALONE_FOR_GOOD, _CRASHES_UNTIL_FAILED = 3, 12
# A resumed request gets its first token from a prefill, so only the second shows that it can decode, too.
_TOKENS_TO_CLEAR = 2


@dataclass
class Strikes:
    task: Task
    count: int = 0  # crashes since the request was last cleared
    total: int = 0  # all its crashes, except those from outside or from lack of memory
    cleared_at: int = 0  # with this many output tokens, it is past the place of its latest crash
    last_kernel: str | None = None  # in flight at that crash

    @property
    def runs_alone(self) -> bool:
        return len(self.task.output) < self.task.alone_until

    @property
    def is_suspect(self) -> bool:
        return self.count > 0 or self.total >= _CRASHES_UNTIL_ALONE_FOR_GOOD

    def add(self, kernel: str | None, in_total: bool) -> None:
        self.count += 1
        self.total += in_total
        self.last_kernel = kernel

    def are_out(self, allowed: int) -> bool:
        return self.count >= allowed or self.total >= _CRASHES_UNTIL_FAILED

    def crashed_before(self, kernel: str) -> bool:
        """At this place in its output, or more than once and last in this kernel."""
        return self.count > 0 or (self.total > 1 and self.last_kernel == kernel)

    def isolate(self) -> None:
        """Make the request run alone until it is past this place, so that another crash there points at it."""
        self.cleared_at = len(self.task.output) + _TOKENS_TO_CLEAR
        self.task.alone_until = self.task.max_length if self.total >= _CRASHES_UNTIL_ALONE_FOR_GOOD else self.cleared_at

    def isolate_for_trial(self, count: int) -> None:
        """A kernel that fails only now and then is guilty only if the whole request runs well without it."""
        past_here = max(self.cleared_at, len(self.task.output) + _TOKENS_TO_CLEAR)
        self.cleared_at = past_here if self.count else self.task.max_length
        self.task.alone_until = max(self.task.alone_until, self.cleared_at)
        self.count = count
