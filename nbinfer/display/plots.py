"""A small plot over time, in the colour of the text around it."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from nbinfer.display import markup
from nbinfer.display.markup import Html
from nbinfer.wording import duration

_WIDTH, _HEIGHT = 300, 64
_HEADROOM = 0.88


def plot(
    title: str,
    points: Sequence[tuple[float, float]],
    marks: Sequence[float],
    span: float,
    unit: Callable[[float], str],
    colour: str,
) -> Html:
    """`points` are (seconds ago, value), oldest first. `marks` are the seconds since each crash."""
    peak = max(value for _, value in points)

    def across(age: float) -> str:
        return f"{_WIDTH * (1 - age / span):.1f}"

    curve = " ".join(
        f"{across(age)},{(_HEIGHT - 1) * (1 - _HEADROOM * value / (peak or 1)):.1f}" for age, value in points
    )
    area = f"{across(points[0][0])},{_HEIGHT} {curve} {across(points[-1][0])},{_HEIGHT}"
    crashes = "".join(
        f'<path d="M{across(age)} 0V{_HEIGHT}" stroke="rgb({markup.RED})" stroke-width="1.5" stroke-dasharray="3 2"/>'
        for age in marks
        if age <= span
    )
    drawing = Html(
        f'<svg role="img" width="{_WIDTH}" height="{_HEIGHT}" viewBox="0 0 {_WIDTH} {_HEIGHT}" style="display:block">'
        f'<rect width="{_WIDTH}" height="{_HEIGHT}" fill="currentColor" opacity="0.06"/>'
        f'<polygon points="{area}" fill="rgb({colour})" opacity="0.2"/>'
        f'<polyline points="{curve}" fill="none" stroke="rgb({colour})" stroke-width="1.5"/>{crashes}</svg>'
    )
    return markup.tag(
        "div",
        "display:inline-block;margin:6px 16px 0 0;vertical-align:top",
        markup.line(markup.faint(title), " ", markup.bold(unit(points[-1][1]))),
        drawing,
        markup.footnote(f"last {duration(span)} · peak {unit(peak)}"),
    )
