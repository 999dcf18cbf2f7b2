"""A value reads the same, and whole, wherever it comes from."""

import csv
import json
from collections import namedtuple
from dataclasses import dataclass
from datetime import UTC, date, datetime, timedelta

import datasets
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from nbinfer import PromptError, Response
from nbinfer.batch import sources
from nbinfer.batch.files import reading
from nbinfer.batch.template import Template
from nbinfer.notebook.variables import fill, fill_word

SHORT_FLOATS = st.integers(-9999, 9999).filter(lambda number: number % 100).map(lambda number: number / 100)
MOMENTS = st.datetimes(datetime(1971, 1, 1), datetime(2100, 1, 1))
WORDS = st.text('aé語 "{,0', max_size=6).map("x{}".format)
# Each has its values, its type in Arrow and in NumPy, and a format that suits it.
KINDS = [
    (st.integers(-(2**53), 2**53), pa.int64(), "int64", ":,d"),
    (st.integers(0, 99), pa.int8(), "int8", ":05"),
    (SHORT_FLOATS, pa.float32(), "float32", ":.12f"),
    (SHORT_FLOATS, pa.float64(), "float64", ":9"),
    (st.booleans(), pa.bool_(), "bool", ""),
    (WORDS, pa.string(), "str", ":>9"),
    (st.dates(), pa.date32(), "datetime64[D]", ":%d %B"),
    (MOMENTS, pa.timestamp("ns"), "datetime64[ns]", ":%d %H:%M"),
    (MOMENTS.map(lambda moment: moment.replace(tzinfo=UTC)), pa.timestamp("us", "UTC"), None, ":%H%z"),
    (st.timedeltas(timedelta(0), timedelta(99)), pa.duration("ns"), "timedelta64[ns]", ""),
    (st.lists(SHORT_FLOATS, max_size=3), pa.list_(pa.float32()), None, ""),
    (
        st.builds(
            lambda *each: dict(zip(("on", "é", "p"), each, strict=True)), st.dates(), st.lists(WORDS), SHORT_FLOATS
        ),
        pa.struct({"on": pa.date32(), "é": pa.list_(pa.string()), "p": pa.float32()}),
        None,
        "",
    ),
]


def texts(source):
    return [None if isinstance(prompt, PromptError) else prompt for prompt in source.prompts]


def written(value):
    return json.dumps(value, ensure_ascii=False, default=str) if isinstance(value, list | dict) else str(value)


def holders(values, arrow_type, numpy_type):
    table = pa.table({"v": pa.array(values, arrow_type)})
    dataset, frame = datasets.Dataset(table), pl.from_arrow(table)
    yield from ([{"v": value} for value in values], pd.DataFrame({"v": values}), table, frame, dataset)
    yield from (dataset.to_iterable_dataset(), table.to_pandas(types_mapper=pd.ArrowDtype))
    if not pa.types.is_struct(arrow_type):  # a column of dicts is read as rows, and to_pandas() widens their floats
        yield from (values, table["v"], list(table["v"]), frame["v"], dataset["v"], table.to_pandas())
    if numpy_type:
        yield from (table["v"].dictionary_encode(), table["v"].to_numpy(), table.to_pandas()["v"].astype("category"))
        if None not in values:
            yield np.array(values, numpy_type)


def files(folder, values, arrow_type):
    pq.write_table(pa.table({"v": pa.array(values, arrow_type)}), folder / "a.parquet")
    (folder / "a.jsonl").write_text("".join(json.dumps({"v": value}, default=str) + "\n" for value in values))
    with (folder / "a.csv").open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([["id", "v"], *([0, "" if each is None else written(each)] for each in values)])
    return folder.iterdir()


@pytest.mark.parametrize(("strategy", "arrow_type", "numpy_type", "spec"), KINDS, ids=[str(kind[1]) for kind in KINDS])
@settings(derandomize=True, database=None, deadline=None, max_examples=8)
@given(st.data())
@pytest.mark.slow
def test_a_value_reads_the_same_from_every_source(tmp_path_factory, strategy, arrow_type, numpy_type, spec, data):
    values = [data.draw(strategy), *data.draw(st.lists(st.none() | strategy, max_size=3))]
    template = Template(f"{{v}}|{{v{spec}}}")
    expected = [
        None if each is None else f"{written(each)}|{format(each, spec[1:]) if spec else written(each)}"
        for each in values
    ]
    for holder in holders(values, arrow_type, numpy_type):
        assert texts(sources.read(holder, template)) == expected, holder
    for path in files(tmp_path_factory.mktemp("values"), values, arrow_type):
        assert texts(reading.prompts(reading.read(path, template), template)) == expected, path
    assert fill("{v}", {"v": values[0]}) == written(values[0])


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        (pd.Series([1.0, 2.0]), ["1.0", "2.0"]),
        (pd.Series([1.0, 2.5, None]), ["1.0", "2.5", None]),
        (pd.Series([1e300, None]), ["1e+300", None]),
        (pa.array([1.0, None]), ["1.0", None]),
        (pd.Series([0.1, None], dtype="Float32"), ["0.1", None]),
        (pa.array(np.float16([0.1])), ["0.1"]),
        (pa.table({"v": pa.array([{"a": 0.1}], pa.map_(pa.string(), pa.float32()))}), ['{"a": 0.1}']),
        (pl.Series([[0.1]], dtype=pl.Array(pl.Float32, 1)), ["[0.1]"]),
        (torch.tensor([[0.1, 2]]), ["[0.1, 2.0]"]),
        (np.ma.array([1, 2], mask=[0, 1]), ["1", None]),
        ([{"v": {date(2024, 1, 2): {b"b", b"a"}}}], ['{"2024-01-02": ["a", "b"]}']),
    ],
    ids=lambda each: type(each).__name__,
)
def test_rarer_types(data, expected):
    assert texts(sources.read(data, Template("{v}"))) == expected


@dataclass
class Record:
    text: str
    p: float


def test_a_variable_is_sent_whole():
    rows = [{"text": f"{number} " + "long " * 30, "p": 0.1} for number in range(100)]
    table = pa.Table.from_pylist(rows, pa.schema({"text": pa.string(), "p": pa.float32()}))
    frame, column = table.to_pandas(), [row["text"] for row in rows]
    labelled = frame.rename_axis("id")[:2]
    wholes = [
        *((each, rows) for each in (frame, table, pl.from_arrow(table), datasets.Dataset(table))),
        *((each, column) for each in (frame.text, table["text"], pl.Series(column), datasets.Dataset(table)["text"])),
        *((each, rows[0]) for each in (frame.iloc[0], Record(**rows[0]), namedtuple("Row", "text p")(**rows[0]))),
        (frame.to_records(index=False)[0], rows[0]),
        (labelled, [{"id": number} | rows[number] for number in range(2)]),
        (labelled.p, {"0": 0.1, "1": 0.1}),
        (pd.Series([1, 2], ["a", "a"]), [["a", 1], ["a", 2]]),
        ({"all": np.arange(2000)}, {"all": list(range(2000))}),
        ([Response("Yes", 1, 1)], ["Yes"]),
    ]
    for value, expected in wholes:
        assert json.loads(fill("{row}", {"row": value})) == expected
    for missing in (None, float("nan"), pd.NA):
        with pytest.raises(PromptError, match=r"\{review\} is missing"):
            fill("Review: {review}", {"review": missing})
    assert fill_word("{labels}", {"labels": pd.Series(["a b", "c", "c"]).unique()}) == ["a b", "c"]


@pytest.mark.parametrize("dtype", ["str", "string[python]", "category", "Int64", "Float32"])
def test_the_array_behind_a_pandas_column_reads_as_the_column(dtype):
    column = pd.Series([1, None, 3], dtype="Int64").astype(dtype)
    read = [texts(sources.read(each, Template("{it}"))) for each in (column, column.values, column.unique())]
    assert read == [["1.0", None, "3.0"] if dtype == "Float32" else ["1", None, "3"]] * 3
