"""The pieces that every display is made of. Each escapes plain strings, and passes on only `Html`.

Styles are inline, since front ends drop <style>. Text inherits its colour and the rest is translucent, so that light
and dark themes need no rules of their own.
"""

from __future__ import annotations

import html
from collections.abc import Iterable, Sequence
from functools import partial

GREEN, AMBER, RED, BLUE, GREY = "46,160,67", "210,140,20", "229,72,77", "56,132,230", "128,128,128"


class Html(str):
    """Markup that is safe to show."""


def join(*parts: str) -> Html:
    return Html("".join(part if isinstance(part, Html) else _escape(part) for part in parts))


def _escape(text: str) -> str:
    # A lone surrogate cannot be sent, and in an export to Markdown a blank line would end the HTML block.
    return html.escape(text.encode(errors="replace").decode()).replace("\n", "&#10;")


def tag(name: str, style: str, *children: str) -> Html:
    attribute = f' style="{style}"' if style else ""
    return Html(f"<{name}{attribute}>{join(*children)}</{name}>")


line = partial(tag, "div", "")
bold = partial(tag, "b", "")
faint = partial(tag, "span", "opacity:0.7")
footnote = partial(tag, "div", "opacity:0.7;font-size:90%;margin-top:4px")
code = partial(tag, "code", f"padding:1px 4px;border-radius:3px;color:inherit;background-color:rgba({GREY},0.16)")
prose = partial(tag, "div", "white-space:pre-wrap;overflow-wrap:anywhere")  # a model's or a user's exact words


def root(*children: str, style: str = "") -> Html:
    """The classes keep MathJax 2 and 3 away from dollar signs."""
    return Html(f'<div class="tex2jax_ignore mathjax_ignore" style="line-height:1.5;{style}">{join(*children)}</div>')


def card(colour: str, *children: str) -> Html:
    return root(
        *children,
        style=f"max-width:62em;margin:2px 0;padding:8px 12px;border-left:3px solid rgb({colour});border-radius:4px;"
        f"background-color:rgba({GREY},0.08)",
    )


def badge(text: str, colour: str) -> Html:
    style = f"padding:1px 8px;border-radius:9px;font-size:90%;white-space:nowrap;background-color:rgba({colour},0.25)"
    return tag("span", style, text)


def with_code(sentence: str) -> Html:
    """One of nbinfer's own sentences, whose commands are in backticks."""
    parts = sentence.split("`")
    if len(parts) % 2 == 0:
        return join(sentence)
    return join(*(code(part) if place % 2 else part for place, part in enumerate(parts)))


def listing(text: str) -> Html:
    style = "margin:2px 0 6px;max-height:20em;overflow:auto;white-space:pre;font-size:90%;color:inherit"
    return tag("pre", f"{style};padding:6px 8px;background-color:rgba({GREY},0.1)", text)


def folded(title: str, *children: str) -> Html:
    heading = tag("summary", "cursor:pointer;display:list-item", title)
    return tag("details", "margin-top:4px", heading, *children)


def bar(fraction: float, colour: str) -> Html:
    filled = tag("div", f"height:8px;width:{min(fraction, 1):.1%};background-color:rgb({colour})")
    return tag("div", f"display:inline-block;width:12em;margin-right:10px;background-color:rgba({GREY},0.25)", filled)


def facts(pairs: Iterable[tuple[str, str]]) -> Html:
    """Labelled values, leaving out the empty ones. Front ends restyle a real table."""
    label_style = "display:table-cell;padding:2px 14px 0 0;opacity:0.7;white-space:nowrap"
    value_style = "display:table-cell;overflow-wrap:anywhere"
    rows = (
        tag("div", "display:table-row", tag("div", label_style, label), tag("div", value_style, value))
        for label, value in pairs
        if value
    )
    return tag("div", "display:table;margin-top:2px", *rows)


def table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> Html:
    style = "text-align:left;vertical-align:top;padding:3px 10px"
    head = tag("tr", "", *(tag("th", style, heading) for heading in headings))
    body = (tag("tr", "", *(tag("td", style, cell) for cell in row)) for row in rows)
    return tag("table", "margin:4px 0;color:inherit;table-layout:auto", tag("thead", "", head), tag("tbody", "", *body))
