"""What a table did to the records in one of its columns, so that it can be undone.

A column has one type, so each record gets the keys of all the others, with None for a value. pandas also makes floats
of the integers that then stand beside a None.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Iterator
from typing import Any, Literal

# A record's layout is a dict of its fields' layouts, and a list has its items' layout. "null" marks a field that
# never has a value, and "integer" one whose integers pandas has turned into floats.
Layout = dict[str, "Layout"] | Literal["null", "integer"] | None

_of_arrays: dict[int, Layout] = {}


class Cell(list[Any]):
    """A list that remembers its column."""

    layout: Layout = None


def cells(values: Iterable[Any], kind: Any) -> Iterator[Any]:
    """The values of a column whose type in Arrow or polars is `kind`."""
    layout = _of_type(kind)
    for value in values:
        if isinstance(layout, dict) and isinstance(value, list):
            value = Cell(value)
            value.layout = layout
        yield value


def column_type(column: Any) -> Any:
    """The type of a column of Arrow, polars, `datasets`, or pandas on Arrow. None for any other."""
    match type(column).__module__.partition(".")[0]:
        case "pyarrow":
            return getattr(column, "type", None)
        case "polars":
            return getattr(column, "dtype", None)
        case "pandas":
            return getattr(getattr(column, "dtype", None), "pyarrow_dtype", None)
        case "datasets" if features := _features(column):
            from datasets import Features

            return Features(whole=features).type[0].type
    return None


def layout_of(value: Any) -> Layout:
    """None for Python's own lists and dicts."""
    if isinstance(value, Cell):
        return value.layout
    if not _is_array(value) or value.dtype != object:
        return _of_type(column_type(value))
    if not _is_array(column := value.base):
        return _of_values(list(value.flat), is_whole=False)
    if id(column) not in _of_arrays:  # pandas keeps no type, but each cell is a view of its whole column
        _of_arrays[id(column)] = _of_values(list(column.flat), is_whole=True)
        weakref.finalize(column, _of_arrays.pop, id(column), None)
    return _of_arrays[id(column)]


def without_padding(record: dict[str, Any], layout: dict[str, Layout]) -> dict[str, Any]:
    """Drops the record's nulls, unless each is in a field that no record fills, and so cannot be padding."""
    if all(layout.get(name) == "null" for name, value in record.items() if value is None):
        return record
    return {name: value for name, value in record.items() if value is not None}


def _features(column: Any) -> Any:
    """A streamed column has no features of its own, so they are looked up in its dataset."""
    if hasattr(column, "features") or not hasattr(column, "source"):
        return getattr(column, "features", None)
    return (_features(column.source) or {}).get(column.column_name)


def _of_type(kind: Any) -> Layout:
    if kind is None or hasattr(kind, "item_type"):  # a map has only its own keys
        return None
    if (inner := getattr(kind, "value_type", None) or getattr(kind, "inner", None)) is not None:
        return _of_type(inner)
    if isinstance(kind, Iterable):
        members = ((each.name, each.type) if hasattr(each, "type") else each for each in kind)
        return {name: _of_type(each) for name, each in members}
    return "null" if str(kind).lower() == "null" else None


def _of_values(values: list[Any], is_whole: bool) -> Layout:
    present = [value for value in values if value is not None and not (isinstance(value, float) and value != value)]
    if not present:
        return "null" if is_whole else None
    if all(isinstance(value, dict) and value.keys() == present[0].keys() for value in present):
        gaps = [None] * (len(present) < len(values))  # a missing record leaves one in each of its fields
        return {name: _of_values([value[name] for value in present] + gaps, is_whole) for name in present[0]}
    if all(map(_is_array, present)):
        return _of_values([item for value in present for item in value.flat], is_whole)
    are_whole = all(isinstance(value, float) and value.is_integer() for value in present)
    return "integer" if are_whole and len(present) < len(values) else None


def _is_array(value: Any) -> bool:
    return type(value).__module__ == "numpy" and getattr(value, "ndim", 0) > 0
