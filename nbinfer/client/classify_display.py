"""The rich forms of what `pipe.classify` returns. Each has a bounded size."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING

from nbinfer.display import markup
from nbinfer.display.answers import shown_places
from nbinfer.display.markup import BLUE, GREEN, GREY, RED, Html
from nbinfer.wording import clipped, count, first_line, joined

if TYPE_CHECKING:
    from nbinfer.client.classify import Classification

_LABELS, _RUNNERS_UP = 10, 3
_LABEL_CHARACTERS, _ERROR_CHARACTERS = 60, 300


def classification_html(result: Classification) -> Html:
    if result.label is None:
        return markup.card(RED, markup.prose(_problem(result)))
    bars = (
        (label, markup.join(markup.bar(share, GREY if place else BLUE), f"{share:.1%}"))
        for place, (label, share) in enumerate(_ranked(result)[:_LABELS])
    )
    unshown = max(0, len(result.probabilities) - _LABELS)
    notes = joined(unshown and count(unshown, "other label"), f"coverage {result.coverage:.1%}")
    return markup.card(GREEN, markup.facts(bars), markup.footnote(notes))


def classifications_html(results: Sequence[Classification]) -> Html:
    def cells(place: int | None) -> list[str]:
        if place is None:
            return ["…", "", "", ""]
        if results[place].label is None:
            return [str(place), markup.badge("error", RED), "", markup.faint(_problem(results[place]))]
        (label, share), *others = _ranked(results[place])
        runners_up = markup.faint(_listed(others[:_RUNNERS_UP]))
        return [str(place), markup.bold(label), markup.join(markup.bar(share, BLUE), f"{share:.1%}"), runners_up]

    table = markup.table(["", "label", "probability", "then"], map(cells, shown_places(results)))
    return markup.root(table if results else "", markup.footnote(_totals(results)))


def classifications_text(results: Sequence[Classification]) -> str:
    def line(place: int | None) -> str:
        if place is None:
            return "…"
        row = results[place]
        return f"{place}  {_problem(row) if row.label is None else _listed(_ranked(row)[: 1 + _RUNNERS_UP])}"

    return "\n".join([f"[{_totals(results)}]", *map(line, shown_places(results))])


def _ranked(result: Classification) -> list[tuple[str, float]]:
    ranked = sorted(result.probabilities.items(), key=lambda item: -item[1])
    return [(clipped(label, _LABEL_CHARACTERS), share) for label, share in ranked]


def _listed(shares: list[tuple[str, float]]) -> str:
    return joined(*(f"{label} {share:.1%}" for label, share in shares))


def _problem(result: Classification) -> str:
    return first_line(result.error, _ERROR_CHARACTERS)


def _totals(results: Sequence[Classification]) -> str:
    counts = Counter(result.label for result in results)
    failed = counts.pop(None, 0)
    common = (f"{times:,} {clipped(str(label), _LABEL_CHARACTERS)}" for label, times in counts.most_common(_LABELS))
    return joined(count(len(results), "row"), *common, failed and f"{failed:,} failed")
