"""Drawing tokens by Gumbel-max. The noise is a function of (seed, sample, position, token), so there is no state."""

from __future__ import annotations

import hashlib
import math
import struct
from collections import defaultdict
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from nbinfer.config.generation import GenerationConfig
from nbinfer.model.budget import DRAWN_AT_ONCE
from nbinfer_engine.scheduling.sequence import Sequence
from nbinfer_kernels.transfers import upload

# SplitMix64's constants, as signed integers.
_INCREMENT, _FIRST_MIX, _SECOND_MIX = (n - 2**64 for n in (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB))
_WORD = 2**64 - 1
_FEW = 1024  # a top_k that leaves little to hold


class SamplerParams(NamedTuple):
    temperature: float = 0.0  # 0 is greedy
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0

    @classmethod
    def of(cls, config: GenerationConfig) -> SamplerParams:
        if not config.do_sample or config.top_k == 1:
            return cls()
        return cls(config.temperature, config.top_k, config.top_p, config.min_p)


def choose_tokens(sequences: list[Sequence], logits: Tensor) -> Tensor:
    """A token for each row, left on the device. Rows with equal parameters are drawn together."""
    groups: dict[SamplerParams, list[int]] = defaultdict(list)
    for row, sequence in enumerate(sequences):
        groups[SamplerParams.of(sequence.config)].append(row)
    tokens = logits.argmax(dim=1)
    for params, rows in groups.items():
        at_once = DRAWN_AT_ONCE * (4 if 0 < params.top_k <= _FEW else 1)
        for first in range(0, len(rows) if params.temperature else 0, at_once):
            some = rows[first : first + at_once]
            places, keys = upload(some, logits.device), [key_of(sequences[row]) for row in some]
            tokens.index_copy_(0, places, draw(logits.index_select(0, places), params, keys))
    return tokens


def noise_key(seed: int, sample: int, position: int) -> int:
    digest = hashlib.blake2b(struct.pack("<3Q", seed, sample, position), digest_size=8).digest()
    return int.from_bytes(digest, "little", signed=True)


def draw(logits: Tensor, params: SamplerParams, keys: list[int]) -> Tensor:
    """One token for each row of `logits`, after temperature, top_k, top_p and min_p in that order."""
    if not params.temperature:
        return logits.argmax(dim=1)
    logits, tokens = _top_k(logits, params)
    scores = (logits - logits.amax(dim=1, keepdim=True)).double() / params.temperature
    if params.top_p < 1:
        mass = scores.softmax(dim=1).cumsum(dim=1)
        scores[:, 1:].masked_fill_(mass[:, :-1] >= params.top_p, -torch.inf)  # the token that crosses top_p stays
    if params.min_p:
        scores.masked_fill_(scores.exp() < params.min_p, -torch.inf)
    winners = (scores + _gumbel(upload(keys, logits.device), tokens)).argmax(dim=1, keepdim=True)
    return tokens.gather(1, winners)[:, 0]


def draw_among(logits: list[float], tokens: list[int], params: SamplerParams, key: int) -> int:
    """`draw` for what top_k has left, the best first. On so few numbers, torch's calls cost more than the sums."""
    if not params.temperature:
        return tokens[0]
    scores = [(logit - logits[0]) / params.temperature for logit in logits]
    weights = list(map(math.exp, scores))
    mass_left, best, winner = params.top_p * sum(weights), -math.inf, tokens[0]
    for score, weight, token in zip(scores, weights, tokens, strict=True):
        if weight < params.min_p:
            break
        bits = (key + token * _INCREMENT) & _WORD
        bits = (bits ^ bits >> 30) * _FIRST_MIX & _WORD
        bits = (bits ^ bits >> 27) * _SECOND_MIX & _WORD
        if (noisy := score - math.log(-math.log((((bits ^ bits >> 31) >> 12) + 0.5) * 2.0**-52))) > best:
            best, winner = noisy, token
        if (mass_left := mass_left - weight) <= 0:
            break
    return winner


def log_softmax(logits: Tensor) -> Tensor:
    """CUDA orders a row's sum by the row's alignment, so all rows are given the same."""
    vocabulary = logits.shape[1]
    padded = F.pad(logits, (0, -vocabulary % 4), value=-math.inf) if vocabulary % 4 else logits
    return padded.log_softmax(dim=1)[:, :vocabulary]


def largest(logits: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Like `topk` on float32, whose choice among equal values depends on the batch. Here the lowest token wins."""
    vocabulary, bits = logits.shape[1], logits.view(torch.int32)
    # As an int64, the high half orders as the logits do, and the low half breaks ties.
    halves = bits.new_empty(*bits.shape, 2)
    halves[..., 0] = torch.arange(vocabulary, 0, -1, dtype=torch.int32, device=logits.device)
    torch.bitwise_xor(bits, (bits >> 31).bitwise_and_(2**31 - 1), out=halves[..., 1])
    tokens = halves.view(torch.int64)[..., 0].topk(min(count, vocabulary), dim=1).indices
    return logits.gather(1, tokens), tokens


def key_of(sequence: Sequence) -> int:
    return noise_key(sequence.task.seed, sequence.task.sample, sequence.generated)


def _top_k(logits: Tensor, params: SamplerParams) -> tuple[Tensor, Tensor]:
    """The logits that top_k leaves and their tokens, sorted if top_p needs that."""
    vocabulary = logits.shape[1]
    if 0 < params.top_k < vocabulary:
        return largest(logits, params.top_k)
    if params.top_p < 1:
        return logits.sort(dim=1, descending=True, stable=True)
    return logits, torch.arange(vocabulary, device=logits.device).expand_as(logits)


def _gumbel(keys: Tensor, tokens: Tensor) -> Tensor:
    bits = keys[:, None] + tokens * _INCREMENT
    bits = (bits ^ _shift(bits, 30)) * _FIRST_MIX
    bits = (bits ^ _shift(bits, 27)) * _SECOND_MIX
    uniform = (_shift(bits ^ _shift(bits, 31), 12).double() + 0.5) * 2.0**-52
    return -(-uniform.log()).log()


def _shift(bits: Tensor, places: int) -> Tensor:
    """A logical shift to the right; torch's own copies the sign."""
    return (bits >> places) & (2 ** (64 - places) - 1)
