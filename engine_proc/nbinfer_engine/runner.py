"""Runs one step through the model, and turns its logits into outputs."""

from __future__ import annotations

from itertools import accumulate

import torch
from torch import Tensor

from nbinfer.protocol import Failure, Output
from nbinfer_engine.graphs import DecodeGraphs
from nbinfer_engine.inputs import Inputs, pack, unpack
from nbinfer_engine.logit_rules import LogitRules, RowFailed, require_usable
from nbinfer_engine.models.llama import Llama
from nbinfer_engine.sampler import choose_tokens, top_logprobs
from nbinfer_engine.scheduler import Chunk
from nbinfer_engine.sequence import Sequence

_SCORED_AT_ONCE = 64  # rows; bounds the logits' memory


class Runner:
    def __init__(self, model: Llama, cache: Tensor, rules: LogitRules, sample_rows_apart: bool) -> None:
        self.graphs: DecodeGraphs | None = None
        self._model, self._rules, self._sample_rows_apart = model, rules, sample_rows_apart
        self._device = cache.device
        self._layer_caches = list(cache)

    def forward(self, inputs: Inputs) -> Tensor:
        return self._model.forward(inputs, self._layer_caches)

    def run(self, chunks: list[Chunk], eager: bool) -> list[Output]:
        chunks = sorted(chunks, key=lambda chunk: chunk.tokens > 1)
        if self.graphs and not eager and self.graphs.covers(chunks):
            hidden = self.graphs.run(chunks)
        else:
            packed, shape = pack(chunks, self._model.layout)
            hidden = self.forward(unpack(packed.to(self._device), shape))
        outputs, due, last_rows = [], [], []
        for chunk, end in zip(chunks, accumulate(chunk.tokens for chunk in chunks), strict=True):
            if chunk.sequence.scoring:
                outputs += self._score(chunk, hidden[end - chunk.tokens : end])
            elif not chunk.sequence.pending:
                due.append(chunk.sequence)
                last_rows.append(end - 1)
        if due:
            outputs += self._generate(due, self._model.logits(hidden if len(due) == len(hidden) else hidden[last_rows]))
        return outputs

    def _generate(self, sequences: list[Sequence], logits: Tensor) -> list[Output]:
        outputs = []
        rows: dict[Sequence, Tensor] = {}
        raw = dict(zip(sequences, logits, strict=True))
        for sequence, best in zip(sequences, logits.amax(dim=1).tolist(), strict=True):
            try:
                require_usable(best)
                rows[sequence] = self._rules.apply(sequence, raw[sequence])
            except RowFailed as error:
                outputs.append(_failed(sequence, error))
        for sequence, token in choose_tokens(rows, self._sample_rows_apart).items():
            count = sequence.config.logprobs
            logprobs = None if count is None else top_logprobs(raw[sequence], count, token)
            outputs.append(
                Output(sequence.task.id, token, logprobs, sequence.cached_tokens or 0, sequence.append(token))
            )
        return outputs

    def _score(self, chunk: Chunk, hidden: Tensor) -> list[Output]:
        sequence = chunk.sequence
        targets = torch.tensor(sequence.task.prompt[chunk.start + 1 :][: chunk.tokens], device=self._device)
        del sequence.scores[chunk.start :]  # left from before a preemption
        for rows, wanted in zip(hidden.split(_SCORED_AT_ONCE), targets.split(_SCORED_AT_ONCE), strict=True):
            scores = self._model.logits(rows).log_softmax(dim=1).gather(1, wanted[:, None])[:, 0]
            try:
                require_usable(float(scores.sum()))
            except RowFailed as error:
                return [_failed(sequence, error)]
            sequence.scores += scores.tolist()
        return [] if sequence.pending else [Output(sequence.task.id, finish_reason="stop", scores=sequence.scores)]


def _failed(sequence: Sequence, error: RowFailed) -> Output:
    return Output(sequence.task.id, finish_reason="error", failure=Failure(error.code, str(error)))
