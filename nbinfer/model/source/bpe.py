"""What a BPE tokenizer needs, and some kinds of file leave out."""

from __future__ import annotations

SPACE = "\u2581"  # as SentencePiece writes it

_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD, _SPACES = r"[^\r\n\p{L}\p{N}]?", r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"


def words(digits: int, letters: str = r"\p{L}") -> str:
    """The pattern that cuts a text into words before merging, as GPT-4's does, with so many digits in a word."""
    return rf"{_CONTRACTION}|{_LEAD}[{letters}]+|\p{{N}}{{1,{digits}}}| ?[^\s{letters}\p{{N}}]+[\r\n]*|{_SPACES}"


def cased_words(digits: int, with_contractions: bool) -> str:
    """As GPT-4o's does, which also cuts where a capital follows a small letter."""
    end = f"{_CONTRACTION}?" * with_contractions
    cases = rf"{_LEAD}{_UPPER}*{_LOWER}+{end}|{_LEAD}{_UPPER}+{_LOWER}*{end}"
    return rf"{cases}|\p{{N}}{{1,{digits}}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"


def merges_by_score(scores: dict[str, float]) -> list[tuple[str, str]]:
    """SentencePiece joins whichever two neighbours make the piece of the highest score."""
    return [
        (text[:cut], text[cut:])
        for text in sorted(scores, key=lambda text: -scores[text])
        for cut in range(1, len(text))
        if text[:cut] in scores and text[cut:] in scores
    ]
