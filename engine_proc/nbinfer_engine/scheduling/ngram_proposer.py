"""Draft tokens for speculative decoding: what followed a sequence's last few tokens when they came before."""

from __future__ import annotations

_MATCHED = 3  # tokens; fewer match by chance
_FIRST_LENGTH = 4


class NgramProposer:
    def __init__(self) -> None:
        self._follower: dict[tuple[int, ...], int] = {}  # where each run of tokens was last continued
        self._indexed = _MATCHED
        self._length = _FIRST_LENGTH

    def propose(self, tokens: list[int], most: int) -> list[int]:
        for place in range(self._indexed, len(tokens)):
            self._follower[tuple(tokens[place - _MATCHED : place])] = place
        self._indexed = max(self._indexed, len(tokens))
        start = self._follower.get(tuple(tokens[-_MATCHED:]))
        if start is None:
            return []
        # A source that runs into the end is a repetition, and goes round again.
        return [tokens[start + ahead % (len(tokens) - start)] for ahead in range(min(most, self._length))]

    def learn(self, proposed: int, accepted: int) -> None:
        """Propose longer drafts while they are accepted."""
        self._length = (
            max(self._length, 2 * proposed) if accepted == proposed else max(1, (self._length + accepted) // 2)
        )
