"""A row of results, and its text."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

from nbinfer.tools.bench import Figure

OURS = "nbinfer"


class Target(NamedTuple):
    what: str
    value: float | None  # None if it could not be measured
    least: float

    @property
    def verdict(self) -> str:
        return "unmeasured" if self.value is None else "met" if self.value >= self.least else "MISSED"

    def __str__(self) -> str:
        value = "" if self.value is None else f"{self.value:.2f} "
        return f"{self.verdict}: {value}{self.what}, against {self.least:g}"


@dataclass
class Row:
    work: str
    unit: str = ""
    figures: dict[str, Figure] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    targets: list[Target] = field(default_factory=list)
    profile: dict[str, float] = field(default_factory=dict)  # microseconds in each kernel
    failure: str | None = None

    def ratio(self, first: str, second: str) -> float | None:
        if first not in self.figures or second not in self.figures:
            return None
        return self.figures[first].median / self.figures[second].median

    def __str__(self) -> str:
        lines = [f"{name:18}{figure} {self.unit}" for name, figure in self.figures.items()] + self.notes
        lines += [f"{time:10.1f} us  {kernel[:80]}" for kernel, time in self.profile.items()]
        lines += map(str, self.targets)
        if self.failure:
            lines += f"FAILED: {self.failure}".splitlines()
        return "\n    ".join([self.work, *lines])


def summary(rows: list[Row]) -> str:
    verdicts = [target.verdict.lower() for row in rows for target in row.targets]
    lines = [f"{row.work}: {target}" for row in rows for target in row.targets]
    lines += [f"{row.work}: FAILED" for row in rows if row.failure]
    counts = ", ".join(f"{verdicts.count(verdict)} {verdict}" for verdict in ("met", "missed", "unmeasured"))
    return "\n".join([*lines, f"Targets: {counts}. Failures: {sum(bool(row.failure) for row in rows)}."])
