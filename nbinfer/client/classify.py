"""`pipe.classify`: each label is scored as the model's whole reply, so long and short labels compete fairly."""

from __future__ import annotations

import math
from collections import Counter, defaultdict, deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import groupby, islice, product
from typing import TYPE_CHECKING, Any

from nbinfer.client.adapters import choose_adapters
from nbinfer.client.call import Call, Row, new_id
from nbinfer.client.prompts import encode, image_reader, split_batch
from nbinfer.client.requests import take_template_variables
from nbinfer.config.checked import WORD, list_of
from nbinfer.display import progress
from nbinfer.errors import ConfigError, EngineCrashed, NbinferError, PromptError
from nbinfer.protocol.messages import Delta, Failure, Request

if TYPE_CHECKING:
    from nbinfer.client.pipeline import Pipeline

_LABELS_AT_ONCE = 512  # in a call; two calls are under way, so that the engine never waits
_DIRECT_SPELLINGS, _ALL_SPELLINGS = 2, 5  # the most that a label has; the others follow a thought
_TINY_COVERAGE = 0.01
_UNFINISHED = "The call was stopped before this row was done."


@dataclass(slots=True)
class Classification:
    """A failed row has only its `error`."""

    label: str | None = None
    probabilities: dict[str, float] = field(default_factory=dict)  # they add up to 1
    coverage: float | None = None  # the probability that the model, left alone, would reply with one of the labels
    error: str | None = None

    def _repr_html_(self) -> str:
        from nbinfer.client.classify_display import classification_html

        return classification_html(self)


class Classifications(list[Classification]):
    """A list, with a row for each prompt."""

    _labels: tuple[str, ...] = ()
    _index: Any = None  # of the Series that held the prompts

    def to_pandas(self) -> Any:
        """`label`, a column `p_LABEL` for each label, `coverage` and `error`; on the prompts' index if they had one."""
        try:
            import pandas
        except ImportError as error:
            raise NbinferError(f"to_pandas needs pandas ({error}): pip install pandas") from None
        columns: dict[str, list[Any]] = {"label": [row.label for row in self]}
        columns |= {f"p_{label}": [row.probabilities.get(label, math.nan) for row in self] for label in self._labels}
        columns["coverage"] = [math.nan if row.coverage is None else row.coverage for row in self]
        return pandas.DataFrame(columns | {"error": [row.error for row in self]}, index=self._index)

    def _repr_html_(self) -> str:
        from nbinfer.client.classify_display import classifications_html

        return classifications_html(self)

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        from nbinfer.client.classify_display import classifications_text

        printer.text(classifications_text(self))


def classify(
    pipe: Pipeline,
    prompts: Any,
    labels: Any,
    adapter_name: Any = None,
    do_preprocess: bool = True,
    use_tqdm: bool | None = None,
    **keywords: Any,
) -> Any:
    items, is_batch = split_batch(prompts)
    results = Classifications()
    results._labels = _checked_labels(labels)
    results._index = prompts.index if hasattr(prompts, "iloc") else None
    variables = _template_variables(pipe, keywords, do_preprocess)
    rows = zip(items, choose_adapters(adapter_name, pipe._adapters, len(items)), strict=True)
    calls = _calls(pipe, rows, results._labels, variables, do_preprocess)
    pipe.last_classifications = results
    _run(pipe, calls, results, len(items), use_tqdm if is_batch else bool(use_tqdm), is_batch)
    pipe._connection.notices.say(*_shortfalls(results))
    return results if is_batch else results[0]


def _shortfalls(results: list[Classification]) -> Iterator[str]:
    if failed := [place for place, result in enumerate(results) if result.error]:
        yield (
            f"{len(failed)} of {len(results)} rows failed, and have no label. The first is row {failed[0]}: "
            f"{results[failed[0]].error}"
        )
    if tiny := sum(result.coverage is not None and result.coverage < _TINY_COVERAGE for result in results):
        rows = f"In {tiny} of {len(results)} rows the" if len(results) > 1 else "The"
        yield (
            f"{rows} labels' coverage is under {_TINY_COVERAGE:.0%}: the model would reply with something else, so "
            "their probabilities say little. Name the labels in the prompt, and spell them as the model would."
        )


def _checked_labels(labels: Any) -> tuple[str, ...]:
    try:
        checked = tuple(list_of(WORD).convert(labels))
    except (TypeError, ValueError):
        raise ConfigError(f"labels={labels!r} is not allowed: it must be a list of strings, none empty.") from None
    if repeated := [label for label, times in Counter(checked).items() if times > 1]:
        raise ConfigError(f"labels holds {repeated[0]!r} more than once. Give each label once.")
    if len(checked) < 2:
        raise ConfigError("classify needs two labels or more to choose from.")
    return checked


def _template_variables(pipe: Pipeline, keywords: dict[str, Any], templated: bool) -> dict[str, Any]:
    variables = take_template_variables(keywords, templated, pipe._opened, pipe._connection.notices.add)
    if keywords:
        raise ConfigError(f"classify generates nothing, and takes no {', '.join(keywords)}. Leave that out.")
    return variables


def _calls(
    pipe: Pipeline, rows: Iterator[Any], labels: tuple[str, ...], variables: dict[str, Any], templated: bool
) -> Iterator[Call]:
    while some := list(islice(rows, max(1, _LABELS_AT_ONCE // len(labels)))):
        call, reader = Call([], variables, streaming=False), image_reader(pipe._opened)
        for index, (prompt, adapter) in enumerate(some):
            try:
                fields: Mapping[str, Any] = encode(prompt, templated, reader)
            except PromptError as error:
                call.add(request := Request(new_id()), index)
                call.apply(Delta(request.id, finish_reason="error", failure=Failure.of(error)))
                continue
            may_think = pipe._opened.thinks or variables or (adapter and adapter.template)
            for label, sample in product(labels, range(_ALL_SPELLINGS if may_think else _DIRECT_SPELLINGS)):
                if sample == 1 and f" {label}" in labels:  # this spelling is another label's
                    continue
                request = Request(new_id(), sample=sample, adapter=adapter, shares_prefix=True, answer=label, **fields)
                call.add(request, index)
        yield call


def _run(
    pipe: Pipeline, calls: Iterator[Call], results: Classifications, total: int, shown: bool | None, is_batch: bool
) -> None:
    connection, running, tally = pipe._connection, deque[Call](), progress.Tally(total)

    def tick() -> None:
        tally.done = len(results) + sum(map(_prompts_done, running))
        draw()

    if_stopped = "stopped; the finished rows are in pipe.last_classifications" if is_batch else "stopped"
    with progress.mapping(tally, lambda: progress.Activity(0), shown, if_stopped) as draw:
        try:
            while len(results) < total:
                for call in islice(calls, 2 - len(running)):
                    running.append(call)
                    connection.submit(call)
                running[0].done.wait(tick=tick)
                rows = list(running[0].rows.values())
                lone_error = None if is_batch else next((row.error for row in rows if row.failure), None)
                if error := running[0].fatal or lone_error:
                    connection.notices.say(with_crashes=not isinstance(error, EngineCrashed))
                    raise error
                if any(row.scores is None and not row.failure for row in rows):
                    raise NbinferError("The pipeline was closed before the labels were ready.")
                results += (fresh := _classifications(running[0]))
                running.popleft()
                tally.done, tally.failed = len(results), tally.failed + sum(bool(each.error) for each in fresh)
        finally:
            for call in running:
                connection.cancel(call)
            results += [each for call in running for each in _classifications(call)]
            results += [Classification(error=_UNFINISHED) for _ in range(total - len(results))]


def _prompts_done(call: Call) -> int:
    responses = [row.response for row in call.rows.values()]
    return len({each.index for each in responses} - {each.index for each in responses if not each.finish_reason})


def _classifications(call: Call) -> list[Classification]:
    return [_classification(list(rows)) for _, rows in groupby(call.rows.values(), lambda row: row.response.index)]


def _classification(rows: list[Row]) -> Classification:
    if failure := next((row.failure for row in rows if row.failure), None):
        return Classification(error=failure.message)
    if any(row.scores is None for row in rows):
        return Classification(error=_UNFINISHED)
    scores = [math.fsum(row.scores or ()) for row in rows]
    best, weights = max(scores), defaultdict[str, float](float)
    for row, score in zip(rows, scores, strict=True):
        weights[str(row.request.answer)] += math.exp(score - best)
    total = math.fsum(weights.values())
    probabilities = {each: weight / total for each, weight in weights.items()}
    return Classification(max(weights, key=weights.__getitem__), probabilities, total * math.exp(best))
