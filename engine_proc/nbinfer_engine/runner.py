"""Runs one step through the model, and turns its logits into outputs."""

from __future__ import annotations

from collections import defaultdict
from itertools import count

import torch
from torch import Tensor

from nbinfer.protocol import Failure, Output
from nbinfer_engine.backend import Executor
from nbinfer_engine.failures import RowFailed
from nbinfer_engine.logit_rules import LogitRules, require_usable
from nbinfer_engine.sampler import Filters, Row, choose_tokens, top_logprobs
from nbinfer_engine.scheduler import Chunk
from nbinfer_engine.sequence import Sequence
from nbinfer_kernels.interface import MOST_BEST

_SCORED_AT_ONCE = 64  # rows; bounds the logits' memory


class Runner:
    def __init__(self, executor: Executor, rules: LogitRules, vocab_size: int, sample_rows_apart: bool) -> None:
        self._most_candidates = min(MOST_BEST, vocab_size)
        self.executor, self._rules, self._sample_rows_apart = executor, rules, sample_rows_apart

    def run(self, chunks: list[Chunk], eager: bool) -> list[Output]:
        chunks = sorted(chunks, key=lambda chunk: chunk.tokens > 1)
        hidden = self.executor.forward(chunks, eager)
        outputs, due, first = [], {}, 0
        for chunk, wanted in [(chunk, chunk.wanted) for chunk in chunks]:
            if wanted and chunk.sequence.scoring:
                outputs += self._score(chunk, hidden[first : first + wanted])
            elif wanted:
                due[chunk] = range(first, first + wanted)
            first += wanted
        return outputs + self._generate(due, hidden)

    def _generate(self, due: dict[Chunk, range], hidden: Tensor) -> list[Output]:
        """Each chunk draws from its rows of `hidden` in turn, for as long as it draws what was guessed."""
        outputs: list[Output] = []
        known: dict[int, tuple[Row, float]] = {}
        for depth in count():
            if not due:
                break
            outputs += self._find_logits(
                {chunk: due[chunk] for chunk in due if due[chunk][0] not in known}, hidden, known
            )
            rows: dict[Sequence, Row] = {}
            for chunk, places in due.items():
                if places[0] not in known:
                    continue
                (row, best), sequence = known[places[0]], chunk.sequence
                try:
                    require_usable(best)
                    rows[sequence] = row if row.tokens is not None else Row(self._rules.apply(sequence, row.logits))
                except RowFailed as error:
                    outputs.append(failed(sequence.task.id, error))
            tokens, drawn, due = choose_tokens(rows, self._sample_rows_apart), due, {}
            for chunk, places in drawn.items():
                if (token := tokens.get(chunk.sequence)) is not None:
                    outputs.append(self._append(chunk.sequence, token, known[places[0]][0].logits))
                    if chunk.draft[depth : depth + 1] == (token,) and not outputs[-1].finish_reason:
                        due[chunk] = places[1:]
        return outputs

    def _find_logits(
        self, due: dict[Chunk, range], hidden: Tensor, known: dict[int, tuple[Row, float]]
    ) -> list[Output]:
        """Add rows and their best logits to `known`, and return the failures.

        Rows ahead are computed too, in the same pass over the head, unless their masks await the tokens.
        """
        outputs = []
        groups: dict[int, dict[int, Tensor | None]] = defaultdict(dict)  # masks, by candidates and row
        for chunk, places in due.items():
            candidates = self._candidates(chunk.sequence)
            if not (candidates and self._rules.masks.masks(chunk.sequence)):
                groups[candidates].update(dict.fromkeys(places))
                continue
            try:
                groups[candidates][places[0]] = self._rules.masks.allowed(chunk.sequence)
            except RowFailed as error:
                outputs.append(failed(chunk.sequence.task.id, error))
        for candidates, masks in groups.items():
            x = hidden if len(masks) == len(hidden) else hidden[list(masks)]
            if candidates and self.executor.best:
                logits, tokens = self.executor.best(x, candidates, _stacked(list(masks.values())))
                rows = map(Row, logits, tokens)
            else:
                logits = self.executor.logits(x)
                rows = map(Row, logits)
            known.update(zip(masks, zip(rows, logits.amax(dim=1).tolist(), strict=True), strict=True))
        return outputs

    def _candidates(self, sequence: Sequence) -> int:
        """How many of the best logits settle a draw; 0 if it needs all."""
        if not self.executor.best or sequence.config.logprobs is not None or self._rules.rescores(sequence):
            return 0
        filters = Filters.of(sequence.config)
        return 1 if not filters.temperature else filters.top_k * (filters.top_k <= self._most_candidates)

    def _append(self, sequence: Sequence, token: int, logits: Tensor) -> Output:
        wanted = sequence.config.logprobs
        logprobs = None if wanted is None else top_logprobs(logits, wanted, token)
        finish_reason = sequence.append(token)
        return _output(sequence, "stop" if self._rules.masks.closes(sequence) else finish_reason, token, logprobs)

    def _score(self, chunk: Chunk, hidden: Tensor) -> list[Output]:
        sequence, end = chunk.sequence, chunk.start + chunk.tokens + 1
        first = end - len(hidden)
        targets = torch.tensor(sequence.task.prompt[first:end], device=hidden.device)
        del sequence.scores[first - sequence.task.scored_from :]  # left from before a preemption
        for rows, wanted in zip(hidden.split(_SCORED_AT_ONCE), targets.split(_SCORED_AT_ONCE), strict=True):
            scores = self.executor.logits(rows).log_softmax(dim=1).gather(1, wanted[:, None])[:, 0]
            try:
                require_usable(float(scores.sum()))
            except RowFailed as error:
                return [failed(sequence.task.id, error)]
            sequence.scores += scores.tolist()
        return [] if sequence.pending else [_output(sequence, "stop")]


def failed(task_id: int, error: RowFailed) -> Output:
    failure = Failure(error.code, str(error))
    return Output(task_id, finish_reason="error", failure=failure, prompt_tokens=error.prompt_tokens)


def _output(
    sequence: Sequence, finish_reason: str | None, token: int | None = None, logprobs: dict[int, float] | None = None
) -> Output:
    task, scores = sequence.task, sequence.scores if sequence.scoring else None
    return Output(task.id, token, logprobs, sequence.cached_tokens or 0, finish_reason, None, scores, len(task.prompt))


def _stacked(masks: list[Tensor | None]) -> Tensor | None:
    given = next((mask for mask in masks if mask is not None), None)
    if given is None:
        return None
    return torch.stack([torch.full_like(given, -1) if mask is None else mask for mask in masks])
