"""CSV and TSV as people save them. The template's fields tell which line is the header, and so what separates cells."""

from __future__ import annotations

import csv
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path

from nbinfer.batch.files.table import BadFile, Table, format_of, lines_of
from nbinfer.batch.template import Template
from nbinfer.notebook.wording import count

_DELIMITERS = ",;\t|"
_LINES_SEARCHED = 50  # for the header


@dataclass(frozen=True)
class _Layout:
    header_line: int  # from 1
    header: list[str]
    delimiter: str
    spaced: bool  # a space follows each delimiter
    quoted: bool = True


def read(path: Path, template: Template, encoding: str | None) -> Table:
    csv.field_size_limit(2**31 - 1)
    top = list(islice(lines_of(path, encoding), _LINES_SEARCHED))
    problems = []
    for layout in _layouts(path, top, template):
        try:
            return _checked(path, encoding, layout, top)
        except BadFile as error:
            problems.append(error)
    raise problems[0]


def _layouts(path: Path, top: list[str], template: Template) -> list[_Layout]:
    """The likeliest first. There are several for a file of one column, or one whose quotes may be plain text."""
    delimiters = sorted(_DELIMITERS, key=lambda each: each != ("\t" if format_of(path) == "tsv" else ","))
    lines = [
        layout
        for number in range(1, len(top) + 1)
        for delimiter in delimiters
        if (layout := _as_header(top, number, delimiter)).header
    ]
    if not lines:
        raise BadFile(f"{path} is empty. It needs a header line that names its columns.")
    if not (fitting := [layout for layout in lines if template.finds_all(layout.header)]):
        template.bind(max(lines[: 5 * len(delimiters)], key=_likeness).header)  # raises, with the nearest name
    # A title of one word may happen to be a column's name.
    best = next((layout for layout in fitting if len(layout.header) > 1), fitting[0])
    if best is not fitting[0] and _reads_as_one_column(top, fitting[0]):
        best = fitting[0]
    equals = [layout for layout in fitting if (layout.header_line, layout.header) == (best.header_line, best.header)]
    return [each for one in equals for each in (one, replace(one, quoted=False))[: 1 + (one.delimiter == "\t")]]


def _likeness(layout: _Layout) -> int:
    """How much a line looks like a header."""
    return sum(0 < len(name) < 40 for name in layout.header) - (layout.header_line - 1) // 2


def _reads_as_one_column(top: list[str], layout: _Layout) -> bool:
    below = next((line for line in top[layout.header_line :] if line.strip(_DELIMITERS + " \n")), "")
    return not any(delimiter in below for delimiter in _DELIMITERS)


def _as_header(top: list[str], number: int, delimiter: str) -> _Layout:
    line = top[number - 1]
    spaced = 0 < line.count(delimiter) == line.count(f"{delimiter} ")
    cells: list[str] = []
    with suppress(csv.Error):
        cells = next(csv.reader(top[number - 1 :], delimiter=delimiter, skipinitialspace=spaced))
    while cells and not cells[-1].strip():
        cells.pop()
    return _Layout(number, cells, delimiter, spaced)


def _checked(path: Path, encoding: str | None, layout: _Layout, top: list[str]) -> Table:
    above = [_as_header(top, number, layout.delimiter).header for number in range(1, layout.header_line)]
    if len(layout.header) > 1 and any(len(cells) == len(layout.header) and all(cells) for cells in above):
        raise BadFile(
            f"{path} has the template's fields only on line {layout.header_line}, below lines that look like rows or "
            "like another header. Check the template's spelling, or remove the lines above the header."
        )
    repeats: list[int] = []
    total = sum(1 for _ in _rows(path, encoding, layout, repeats))
    notices = []
    if skipped := sum(map(bool, above)):
        notices.append(f"Skipped {count(skipped, 'line')} above the header, which is on line {layout.header_line}.")
    if repeats:
        notices.append(f"Skipped {count(len(repeats), 'repeat')} of the header, the first on line {repeats[0]}.")
    kinds: list[type] = [str] * len(layout.header)
    return Table(path, layout.header, total, lambda: _rows(path, encoding, layout, []), kinds, notices)


def _rows(path: Path, encoding: str | None, layout: _Layout, repeats: list[int]) -> Iterator[list[str | None]]:
    """An empty cell is a missing value."""
    reader = csv.reader(
        islice(lines_of(path, encoding), layout.header_line - 1, None),
        delimiter=layout.delimiter,
        skipinitialspace=layout.spaced,
        quoting=csv.QUOTE_MINIMAL if layout.quoted else csv.QUOTE_NONE,
        strict=True,
    )
    width, line = len(layout.header), layout.header_line
    try:
        for place, cells in enumerate(reader):
            if place and "".join(cells).strip():
                if len(cells) < width or "".join(cells[width:]).strip():
                    raise BadFile(
                        f"{path}, line {line}, has {count(len(cells), 'cell')}, but the header on line "
                        f"{layout.header_line} has {width}. Put a cell in double quotes if it has a line break or "
                        f"{layout.delimiter!r}, give each column a name, and remove lines that are not rows."
                    )
                if width > 1 and cells[:width] == layout.header:
                    repeats.append(line)
                else:
                    yield [cell or None for cell in cells[:width]]
            line = layout.header_line + reader.line_num
    except csv.Error as error:
        raise BadFile(
            f"{path}, line {line}, has a cell whose quotes do not match ({error}). Close the cell, and write a quote "
            'within it as "".'
        ) from None
