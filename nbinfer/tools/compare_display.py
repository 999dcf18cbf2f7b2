"""What `compare` returns, and its table and plot."""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Any

from nbinfer.client.plain import data_frame
from nbinfer.display import markup
from nbinfer.display.markup import AMBER, BLUE, GREEN, RED
from nbinfer.wording import aligned, first_line, model_name, printable, size

_HEADINGS = ["setting", "perplexity", "divergence", "prefill/s", "decode/s", "memory", "cache/token"]
_BAR_WIDTH = 12  # characters
_ERROR_CHARACTERS = 400


@dataclass
class Measurement:
    """A setting that failed has only its `error`."""

    setting: dict[str, Any]
    perplexity: float | None = None
    divergence: float | None = None  # KL(first ‖ this), in nats for each token
    divergence_error: float | None = None  # its standard error
    prefill_speed: float | None = None  # tokens a second
    decode_speed: float | None = None
    memory_bytes: int | None = None
    kv_bytes_per_token: int | None = None
    error: str | None = None


class Comparison(list[Measurement]):
    """A list, with a row for each setting, that prints as a table."""

    def to_pandas(self) -> Any:
        return data_frame(map(asdict, self))

    def __repr__(self) -> str:
        lines = [f"{name} failed: {error}" for name, error in self._failures()]
        if done := [row for row in self if row.error is None]:
            plot = _plot(done, lambda share, colour: ("█" * round(_BAR_WIDTH * share)).ljust(_BAR_WIDTH, "·"))
            table = aligned([_HEADINGS, *(_cells(row, done[0]) for row in done)])
            lines = [*table, *lines, "", *aligned(plot), "", _legend(done[0])]
        return printable("\n".join(lines))

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(repr(self))

    def _repr_html_(self) -> str:
        failed = markup.badge("failed", RED)
        parts = [markup.line(failed, " ", markup.bold(name), " ", error) for name, error in self._failures()]
        if done := [row for row in self if row.error is None]:
            measures, *bars = _plot(done, markup.bar)
            table = markup.table(_HEADINGS, (_cells(row, done[0]) for row in done))
            parts = [table, *parts, markup.table(measures, bars), markup.footnote(_legend(done[0]))]
        return markup.root(*parts, style="overflow-x:auto")

    def _failures(self) -> list[tuple[str, str]]:
        return [(_name(row), first_line(row.error, _ERROR_CHARACTERS)) for row in self if row.error is not None]


def _name(row: Measurement) -> str:
    values = {
        name: os.fspath(value) if isinstance(value, os.PathLike) else value for name, value in row.setting.items()
    }
    if "adapter_name" in values:  # which says more than the dict of folders
        values.pop("adapters", None)
    words = (f"{name}={model_name(str(value)) if name == 'model' else value}" for name, value in values.items())
    return ", ".join(words) or "default"


def _cells(row: Measurement, first: Measurement) -> list[str]:
    return [
        _name(row),
        f"{row.perplexity:,.2f}" + ("" if row is first else f" ({_rise(row, first):+.1%})"),
        "baseline" if row is first else f"{row.divergence:.5f} ± {row.divergence_error:.5f}",
        f"{row.prefill_speed:,.0f}",
        f"{row.decode_speed:,.1f}",
        "unknown" if row.memory_bytes is None else size(row.memory_bytes),
        f"{(row.kv_bytes_per_token or 0) / 1000:,.1f} kB",
    ]


def _plot(rows: list[Measurement], bar: Callable[[float, str], str]) -> list[list[str]]:
    """Headings, then a row for each setting with a bar from zero for each measure. `bar` takes a share and a colour."""
    measures: dict[str, tuple[str, list[float]]] = {
        "rise in perplexity": (AMBER, [max(_rise(row, rows[0]), 0) for row in rows]),
        "divergence": (RED, [row.divergence or 0 for row in rows]),
        "decode speed": (GREEN, [row.decode_speed or 0 for row in rows]),
        "memory": (BLUE, [row.memory_bytes or 0 for row in rows]),
    }
    columns = ([bar(value / (max(values) or 1), colour) for value in values] for colour, values in measures.values())
    return [["", *measures], *map(list, zip(map(_name, rows), *columns, strict=True))]


def _rise(row: Measurement, first: Measurement) -> float:
    assert row.perplexity and first.perplexity
    return row.perplexity / first.perplexity - 1


def _legend(first: Measurement) -> str:
    return (
        f"Divergence is KL from the baseline ({_name(first)}) in nats a token, estimated on text sampled from it, "
        "± one standard error. Speeds are in tokens, for one stream."
    )
