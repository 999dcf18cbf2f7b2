"""Two ways from hidden rows to tokens: through all logits, or through the best few."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from nbinfer_engine.diagnostics.failures import RowFailed
from nbinfer_engine.sampling.gumbel import SamplerParams, choose_tokens, draw_among, key_of, largest, log_softmax
from nbinfer_engine.sampling.logit_rules import LogitRules, require_some_left, require_usable
from nbinfer_engine.scheduling.sequence import Sequence
from nbinfer_kernels.interface import Best
from nbinfer_kernels.transfers import Download, upload

PendingRows = dict[Sequence, range]
"""The hidden rows of each sequence that are still to be drawn from. Those after the first follow draft tokens."""


class Sampled(NamedTuple):
    token: int
    logprobs: dict[int, float] | None = None


Results = dict[Sequence, Sampled | RowFailed]


def take_rows(x: Tensor, rows: list[int]) -> Tensor:
    """`rows` ascend."""
    return x if len(rows) == len(x) else x.index_select(0, upload(rows, x.device, torch.int64))


class FullSampler:
    """`start` only launches work, and `finish` waits once for all that the host needs of it."""

    def __init__(self, head: Callable[[Tensor], Tensor], rules: LogitRules, hidden: Tensor, due: PendingRows) -> None:
        rows = [row for places in due.values() for row in places]  # those ahead too, in one pass over the head
        self._rules, self._logits = rules, head(take_rows(hidden, rows))
        self._places = {row: place for place, row in enumerate(rows)}

    def start(self, due: PendingRows) -> None:
        self._sequences, self._failures = list(due), dict[Sequence, RowFailed]()
        raw = take_rows(self._logits, [self._places[places[0]] for places in due.values()])
        logits = self._rules.apply(self._sequences, raw, self._failures)
        self.tokens = choose_tokens(self._sequences, logits)
        wanted = [self.tokens, raw.amax(dim=1), logits.gather(1, self.tokens[:, None])[:, 0]]
        counts = {row: each.config.logprobs for row, each in enumerate(due) if each.config.logprobs is not None}
        if counts:
            logprobs = log_softmax(take_rows(raw, list(counts)))
            chosen = logprobs.gather(1, take_rows(self.tokens, list(counts))[:, None])
            wanted += [chosen[:, 0], *largest(logprobs, max(counts.values()))]
        self._download = Download(wanted)

    def finish(self) -> Results:
        tokens, raw_best, chosen_logits, *rest = self._download.wait()
        logprobs, results = zip(*rest, strict=True), Results()
        for sequence, token, best, logit in zip(self._sequences, tokens, raw_best, chosen_logits, strict=True):
            top = None
            if (count := sequence.config.logprobs) is not None:
                chosen, values, ids = next(logprobs)
                top = dict(zip(ids[:count], values[:count], strict=True)) | {token: chosen}
            try:
                require_usable(best)
                if sequence not in self._failures:
                    require_some_left(logit)
                results[sequence] = self._failures.get(sequence) or Sampled(token, top)
            except RowFailed as error:
                results[sequence] = error
        return results


class ScreenedSampler:
    """For a head that finds its best outputs without computing all. It runs on the host, so `start` does the work."""

    def __init__(self, best: Best, rules: LogitRules, hidden: Tensor) -> None:
        self._best, self._rules, self._hidden = best, rules, hidden
        self._known: dict[int, tuple[list[float], list[int]]] = {}  # the best logits and their tokens, by row

    @staticmethod
    def candidates(sequence: Sequence) -> int:
        """How many of the best logits settle a draw; 0 if it needs all."""
        params = SamplerParams.of(sequence.config)
        return params.top_k if params.temperature else 1

    def start(self, due: PendingRows) -> None:
        self._due, self._failures = due, dict[Sequence, RowFailed]()
        groups: dict[int, dict[int, Sequence]] = defaultdict(dict)  # by candidates and row
        for sequence, places in due.items():
            if places[0] not in self._known:  # rows ahead are computed too, unless their masks await the tokens
                rows = places[:1] if self._rules.masks.masks(sequence) else places
                groups[self.candidates(sequence)].update(dict.fromkeys(rows, sequence))
        for candidates, owners in groups.items():
            allowed = self._rules.allowed(list(owners.values()), self._failures)
            logits, tokens = self._best(take_rows(self._hidden, list(owners)), candidates, allowed)
            self._known.update(zip(owners, zip(logits.tolist(), tokens.tolist(), strict=True), strict=True))

    def finish(self) -> Results:
        results = Results(self._failures.items())
        for sequence, places in self._due.items():
            logits, tokens = self._known[places[0]]
            try:
                require_usable(logits[0])
                token = draw_among(logits, tokens, SamplerParams.of(sequence.config), key_of(sequence))
                results.setdefault(sequence, Sampled(token))
            except RowFailed as error:
                results[sequence] = error
        return results
