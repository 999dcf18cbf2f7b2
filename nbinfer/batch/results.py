"""From answers to columns, in the kind of table that the rows came in."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from nbinfer.batch.values import library_of
from nbinfer.config.generation import GenerationConfig, is_constrained
from nbinfer.response import Batch, Response

_COUNTS = ("input_token_len", "generate_token_len")


def column_names(config: GenerationConfig, truncate: bool, thinks: bool) -> list[str]:
    names = ["text", "finish_reason", "error", *_COUNTS] + ["reasoning"] * thinks
    names += ["truncated"] * truncate + ["parsed", "parse_error"] * is_constrained(config)
    return names + ["samples"] * (config.n > 1) + ["token_ids", "logprobs"] * (config.logprobs is not None)


def cell(response: Response, name: str) -> Any:
    """A row that failed, was stopped or only thought has no text, rather than an empty one or half of one."""
    if name == "samples":
        return [cell(sample, "text") for sample in response.samples or ()]
    has_no_answer = response.finish_reason in ("error", "abort") or response.ran_out_thinking
    return None if name == "text" and has_no_answer else getattr(response, name)


def beside(names: Iterable[str], taken: Iterable[str], prefix: str) -> list[str]:
    """`names`, each with the prefix as often as it takes to differ from all that are `taken`, in any letter case."""
    used, free = {name.strip().casefold() for name in taken}, []
    for name in names:
        while name.casefold() in used:
            name = prefix + name
        used.add(name.casefold())
        free.append(name)
    return free


def make_way(columns: Sequence[str], names: Sequence[str]) -> list[str]:
    """A dataset's columns, renamed where an answer's column has the name."""
    return [beside([column], [*columns, *names], "input_")[0] if column in names else column for column in columns]


def like(data: Any, answers: list[Response], names: list[str]) -> Any:
    match library_of(data):
        case "pandas":
            return _pandas(answers, names, getattr(data, "index", data if hasattr(data, "nlevels") else None))
        case "polars":
            return _polars(answers, names)
        case "pyarrow":
            return arrow(answers, names)
        case "datasets":
            return _hugging_face(data, arrow(answers, names))
    return Batch(answers)


def arrow(answers: Sequence[Response], names: Sequence[str]) -> Any:
    """Without `parsed`, whose type may differ from row to row; `text` has the same value."""
    import pyarrow as pa

    kinds = dict.fromkeys(_COUNTS, pa.int64()) | {
        "truncated": pa.bool_(),
        "samples": pa.list_(pa.string()),
        "token_ids": pa.list_(pa.int64()),
        "logprobs": pa.list_(pa.list_(pa.struct({"token": pa.int64(), "logprob": pa.float64()}))),
    }

    def column(name: str) -> Any:
        values = [cell(answer, name) for answer in answers]
        if name == "logprobs":
            values = [[list(step.items()) for step in steps or ()] for steps in values]
        return pa.array(values, kinds.get(name, pa.string()))

    return pa.table({name: column(name) for name in names if name != "parsed"})


def _pandas(answers: list[Response], names: list[str], index: Any) -> Any:
    import pandas as pd

    kinds = dict.fromkeys(_COUNTS, "int64") | {"text": "str", "finish_reason": "str", "truncated": "bool"}
    frame = pd.DataFrame(
        {name: pd.Series([cell(answer, name) for answer in answers], dtype=kinds.get(name, "object")) for name in names}
    )
    return frame if index is None else frame.set_axis(index)


def _polars(answers: list[Response], names: list[str]) -> Any:
    import polars as pl

    kinds: dict[str, Any] = dict.fromkeys(_COUNTS, pl.Int64) | dict.fromkeys(("parsed", "logprobs"), pl.Object)
    kinds |= {"truncated": pl.Boolean, "samples": pl.List(pl.String), "token_ids": pl.List(pl.Int64)}
    return pl.DataFrame(
        [pl.Series(name, [cell(answer, name) for answer in answers], kinds.get(name, pl.String)) for name in names]
    )


def _hugging_face(dataset: Any, table: Any) -> Any:
    from datasets import Dataset, concatenate_datasets

    renamed = zip(dataset.column_names, make_way(dataset.column_names, table.column_names), strict=True)
    kept = dataset.with_format(None).rename_columns(dict(renamed))
    return concatenate_datasets([kept, Dataset(table)], axis=1)
