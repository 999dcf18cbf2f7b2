r"""JSON's optional escapes, such as \u00fc and \/. llguidance takes them only in free strings, if at all.

So it is given the characters themselves. Each text here has one character for each byte of UTF-8.
"""

from __future__ import annotations

import json
import re
from collections.abc import Callable

_HEX = "[0-9a-fA-F]"
_HIGH = rf"\\u[dD][89abAB]{_HEX}{{2}}"
_START = rf"\\(?:u{_HEX}{{0,3}})?"
_ESCAPE = re.compile(
    rf"(?P<unfinished>(?:{_HIGH}(?:{_START})?|{_START})\Z)"
    rf"|(?P<optional>\\/|{_HIGH}\\u[dD][c-fC-F]{_HEX}{{2}}|\\u(?!00[0-7]|[dD][89a-fA-F]){_HEX}{{4}})"
    r"|\\.",
    re.DOTALL,
)
_SURROGATES = range(0xD800, 0xE000)


def unescape(text: str) -> tuple[str, str]:
    """The text without optional escapes, and apart from it the unfinished escape that may end it."""
    plain, end = "", 0
    for found in _ESCAPE.finditer(text):
        plain += text[end : found.start()]
        if found["unfinished"]:
            return plain, found[0]
        plain += as_bytes(json.loads(f'"{found[0]}"')) if found["optional"] else found[0]
        end = found.end()
    return plain + text[end:], ""


def can_finish(escape: str, accepted: Callable[[str], int]) -> bool:
    """Whether an unfinished escape can come to a character beyond ASCII. `accepted` counts a text's allowed bytes."""
    for code, last in _ranges(escape):
        while code <= last:
            character = "" if code in _SURROGATES else as_bytes(chr(code))
            if not character:
                code = _SURROGATES.stop
            elif (left := len(character) - accepted(character)) <= 0:
                return True
            else:  # on to the next character that differs in the refused byte
                code = (code | (64 ** (left - 1) - 1)) + 1
    return False


def _ranges(escape: str) -> list[tuple[int, int]]:
    """The first and last code points that it may stand for: alone, and as a pair of surrogates."""
    first, second = (
        (int(digits.ljust(4, "0"), 16), int(digits.ljust(4, "f"), 16)) for digits in (escape[2:6], escape[8:12])
    )
    high = max(first[0], 0xD800), min(first[1], 0xDBFF)
    low = max(second[0], 0xDC00), min(second[1], 0xDFFF)
    start, end = (0x10000 + ((high[side] - 0xD800) << 10) + low[side] - 0xDC00 for side in (0, 1))
    return [(max(first[0], 0x80), first[1])] + [(start, end)] * (high[0] <= high[1] and low[0] <= low[1])


def as_bytes(text: str) -> str:
    """With one character for each byte of its UTF-8, since a token may hold only part of a character."""
    return text.encode().decode("latin-1")
