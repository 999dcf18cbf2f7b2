"""CSV and TSV as people save them.

The header is the line that has the template's fields, and it gives the delimiter. `csv.Sniffer` guesses from counts
instead, and fails on a single column of prose and on a title above the header.
"""

from __future__ import annotations

import csv
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path

from nbinfer.batch.files.table import BadFile, TableFile, format_of, lines_of
from nbinfer.batch.template import Template
from nbinfer.wording import count

_DELIMITERS = ",;\t|"
_LINES_SEARCHED = 50  # for the header


@dataclass(frozen=True)
class _Dialect:
    header_line: int  # from 1
    header: list[str]
    delimiter: str
    spaced: bool  # a space follows each delimiter
    width: int  # with the empty cells at the header's end
    quoted: bool = True


@dataclass
class _OddLines:
    """The numbers of the lines that are not simply one row each."""

    repeats: list[int] = field(default_factory=list)  # of the header
    continued: list[int] = field(default_factory=list)  # a quoted cell goes on below


def read(path: Path, template: Template, encoding: str | None) -> TableFile:
    csv.field_size_limit(2**31 - 1)
    top = list(islice(lines_of(path, encoding), _LINES_SEARCHED))
    problems = []
    for dialect in _candidate_dialects(path, top, template):
        try:
            table, lines = _read_as(path, encoding, dialect, top)
        except BadFile as error:
            problems.append(error)
            continue
        if lines.continued and _may_be_unquoted(path, dialect) and _passes_unquoted(path, encoding, dialect, top):
            raise BadFile(
                f"{path}, line {lines.continued[0]}, has a quote that either opens a cell of several lines or is plain "
                'text, and the rows differ by it. If it is text, put the cell in quotes and write it as "". If not, '
                "save the file with commas, as .csv."
            )
        return table
    raise problems[0]


def _may_be_unquoted(path: Path, dialect: _Dialect) -> bool:
    """Many programs that write tabs know no quoting."""
    return dialect.delimiter == "\t" and (format_of(path) == "tsv" or len(dialect.header) > 1)


def _passes_unquoted(path: Path, encoding: str | None, dialect: _Dialect, top: list[str]) -> bool:
    with suppress(BadFile):
        _read_as(path, encoding, replace(dialect, quoted=False), top)
        return True
    return False


def _candidate_dialects(path: Path, top: list[str], template: Template) -> list[_Dialect]:
    """The likeliest comes first. There are several for a file of one column, or one whose quotes may be plain text."""
    delimiters = sorted(_DELIMITERS, key=lambda each: each != ("\t" if format_of(path) == "tsv" else ","))
    lines = [
        dialect
        for number in range(1, len(top) + 1)
        for delimiter in delimiters
        if (dialect := _as_header(top, number, delimiter)).header
    ]
    if not lines:
        raise BadFile(f"{path} is empty. It needs a header line that names its columns.")
    if not (fitting := [dialect for dialect in lines if template.finds_all(dialect.header)]):
        template.bind(max(lines[: 5 * len(delimiters)], key=_header_score).header)  # raises, with the nearest name
    # A title of one word may happen to be a column's name.
    best = next((dialect for dialect in fitting if len(dialect.header) > 1), fitting[0])
    if best is not fitting[0] and _reads_as_one_column(top, fitting[0]):
        best = fitting[0]
    elif best.header_line > fitting[0].header_line and not _is_title(top, fitting[0], best):
        raise BadFile(
            f"{path} could have its header on line {fitting[0].header_line} or on line {best.header_line}. If it has "
            f"one column, put line {best.header_line} in double quotes. If not, remove the lines above that one."
        )
    equals = [
        dialect for dialect in fitting if (dialect.header_line, dialect.header) == (best.header_line, best.header)
    ]
    return [each for one in equals for each in (one, replace(one, quoted=False))[: 1 + _may_be_unquoted(path, one)]]


def _header_score(dialect: _Dialect) -> int:
    """How much a line looks like a header."""
    return sum(0 < len(name) < 40 for name in dialect.header) - (dialect.header_line - 1) // 2


def _reads_as_one_column(top: list[str], dialect: _Dialect) -> bool:
    below = next((line for line in top[dialect.header_line :] if line.strip(_DELIMITERS + " \n")), "")
    return not any(delimiter in below for delimiter in _DELIMITERS)


def _is_title(top: list[str], title: _Dialect, table: _Dialect) -> bool:
    """It is padded to the table's width, or only blank lines part it from the table."""
    between = top[title.header_line : table.header_line - 1]
    is_padded = table.delimiter in top[title.header_line - 1]
    return is_padded or (bool(between) and not "".join(between).strip(_DELIMITERS + " \n"))


def _as_header(top: list[str], number: int, delimiter: str) -> _Dialect:
    line = top[number - 1]
    spaced = 0 < line.count(delimiter) == line.count(f"{delimiter} ")
    cells: list[str] = []
    with suppress(csv.Error):
        cells = next(csv.reader(top[number - 1 :], delimiter=delimiter, skipinitialspace=spaced))
    width = len(cells)
    while cells and not cells[-1].strip():
        cells.pop()
    return _Dialect(number, cells, delimiter, spaced, width)


def _look_like_rows(above: list[list[str]], dialect: _Dialect) -> bool:
    if len(dialect.header) == 1:  # there a title is as wide as a row
        return len(above) > 1 and all(above[-2:])
    return any(len(dialect.header) <= len(cells) <= dialect.width for cells in above)


def _read_as(path: Path, encoding: str | None, dialect: _Dialect, top: list[str]) -> tuple[TableFile, _OddLines]:
    above = [_as_header(top, number, dialect.delimiter).header for number in range(1, dialect.header_line)]
    if _look_like_rows(above, dialect):
        raise BadFile(
            f"{path} has the template's fields only on line {dialect.header_line}, below lines that look like rows or "
            "like another header. Check the template's spelling, or remove the lines above the header."
        )
    lines = _OddLines()
    total = sum(1 for _ in _rows(path, encoding, dialect, lines))
    notices = [] if dialect.quoted else ["The quotes do not match as those around cells do, so all are read as text."]
    if skipped := sum(map(bool, above)):
        notices.append(f"Skipped {count(skipped, 'line')} above the header, which is on line {dialect.header_line}.")
    if repeats := lines.repeats:
        notices.append(f"Skipped {count(len(repeats), 'repeat')} of the header, the first on line {repeats[0]}.")
    kinds: list[type] = [str] * len(dialect.header)
    return TableFile(
        path, dialect.header, total, lambda: _rows(path, encoding, dialect, _OddLines()), kinds, notices
    ), lines


def _rows(path: Path, encoding: str | None, dialect: _Dialect, lines: _OddLines) -> Iterator[list[str | None]]:
    """An empty cell is a missing value."""
    last = ""
    reader = csv.reader(
        (last := each for each in islice(lines_of(path, encoding), dialect.header_line - 1, None)),
        delimiter=dialect.delimiter,
        skipinitialspace=dialect.spaced,
        quoting=csv.QUOTE_MINIMAL if dialect.quoted else csv.QUOTE_NONE,
        strict=True,
    )
    width, line = len(dialect.header), dialect.header_line
    try:
        for place, cells in enumerate(reader):
            if dialect.header_line + reader.line_num > line + 1:
                lines.continued.append(line)
            # With one column, only its quotes tell an empty cell from a blank line.
            if place and ("".join(cells).strip() or (width == 1 and '"' in last)):
                if len(cells) < width or "".join(cells[width:]).strip():
                    raise BadFile(
                        f"{path}, line {line}, has {count(len(cells), 'cell')}, but the header on line "
                        f"{dialect.header_line} has {width}. Put a cell in double quotes if it has a line break or "
                        f"{dialect.delimiter!r}, give each column a name, and remove lines that are not rows."
                    )
                if width > 1 and cells[:width] == dialect.header:
                    lines.repeats.append(line)
                else:
                    yield [cell or None for cell in cells[:width]]
            line = dialect.header_line + reader.line_num
    except csv.Error as error:
        raise BadFile(
            f"{path}, line {line}, has a cell whose quotes do not match ({error}). Close the cell, and write a quote "
            'within it as "".'
        ) from None
