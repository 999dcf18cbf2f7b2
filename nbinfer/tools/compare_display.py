"""The table and the plot of what `compare` returns."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING

from nbinfer.display import markup, plots
from nbinfer.display.markup import AMBER, BLUE, GREEN, RED, Html
from nbinfer.wording import aligned, first_line, model_name, printable, size

if TYPE_CHECKING:
    from nbinfer.tools.compare import Measurement

_HEADINGS = ["setting", "perplexity", "divergence", "prefill/s", "decode/s", "memory", "cache/token"]
_BAR_WIDTH = 12  # characters
_ERROR_CHARACTERS = 400


def comparison_html(rows: Sequence[Measurement]) -> Html:
    done = [row for row in rows if row.error is None]
    failures = [
        markup.line(
            markup.badge("failed", RED), " ", markup.bold(_name(row)), " ", first_line(row.error, _ERROR_CHARACTERS)
        )
        for row in rows
        if row.error is not None
    ]
    if not done:
        return markup.root(*failures)
    table = markup.table(_HEADINGS, (_cells(row, done[0]) for row in done))
    plot = plots.bars([_name(row) for row in done], _panels(done), [AMBER, RED, GREEN, BLUE])
    return markup.root(table, *failures, plot, markup.footnote(_legend(done[0])), style="overflow-x:auto")


def comparison_text(rows: Sequence[Measurement]) -> str:
    done = [row for row in rows if row.error is None]
    lines = [
        f"{_name(row)} failed: {first_line(row.error, _ERROR_CHARACTERS)}" for row in rows if row.error is not None
    ]
    if done:
        panels = _panels(done)
        plot = [[_name(row), *(_bar(values, place) for values in panels.values())] for place, row in enumerate(done)]
        table = aligned([_HEADINGS, *(_cells(row, done[0]) for row in done)])
        lines = [*table, *lines, "", *aligned([["", *panels], *plot]), "", _legend(done[0])]
    return printable("\n".join(lines))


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


def _panels(rows: list[Measurement]) -> dict[str, list[float]]:
    return {
        "rise in perplexity": [_rise(row, rows[0]) for row in rows],
        "divergence": [row.divergence or 0 for row in rows],
        "decode speed": [row.decode_speed or 0 for row in rows],
        "memory": [row.memory_bytes or 0 for row in rows],
    }


def _rise(row: Measurement, first: Measurement) -> float:
    assert row.perplexity and first.perplexity
    return row.perplexity / first.perplexity - 1


def _legend(first: Measurement) -> str:
    return (
        f"Divergence is KL from the baseline ({_name(first)}) in nats a token, estimated on text sampled from it, "
        "± one standard error. Speeds are in tokens, for one stream."
    )


def _bar(values: list[float], place: int) -> str:
    return ("█" * round(_BAR_WIDTH * values[place] / max(*values, 1e-12))).ljust(_BAR_WIDTH, "·")
