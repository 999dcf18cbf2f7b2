"""Lark terminals for the numbers in a range. llguidance's own lack 1.0 for 1, 7.2 below 7.25, and all exponents."""

from __future__ import annotations

import math
from collections.abc import Iterator
from decimal import Decimal
from typing import Any, NamedTuple

_FRACTION = r"(\.[0-9]+)?"
# Exponents stay under 300, so that no number comes to zero or infinity as a float. Digits before one are few,
# or a model that has begun a number beyond the range would go on with them for ever.
_SHAPE = rf"(0|[1-9][0-9]*){_FRACTION}|[1-9](\.[0-9]{{1,16}})?[eE][+-]?([0-2]?[0-9])?[0-9]"
_ABOVE, _BELOW = 1, -1


class Bound(NamedTuple):
    value: float
    is_open: bool = False


def bounds_of(rules: list[dict[str, Any]]) -> tuple[Bound, Bound]:
    """The tightest that the schemas set, below and above."""

    def tightest(closed: str, exclusive: str, way: int) -> Bound:
        # In draft 4, the exclusive keyword is a flag on the other.
        found = [Bound(rule[closed], rule.get(exclusive) is True) for rule in rules if closed in rule]
        found += [Bound(rule[exclusive], True) for rule in rules if type(rule.get(exclusive)) in (int, float)]
        return max(found, key=lambda each: (way * each.value, each.is_open), default=Bound(-way * math.inf))

    return tightest("minimum", "exclusiveMinimum", _ABOVE), tightest("maximum", "exclusiveMaximum", _BELOW)


def terminals(low: Bound, high: Bound) -> Iterator[str]:
    """One for each sign that the range has."""
    for sign, least, most in (("", low, high), ("-", Bound(-high.value, high.is_open), Bound(-low.value, low.is_open))):
        if most.value > 0 or (most == Bound(0) and not sign):
            limits = [_limit(*each) for each in ((least, _ABOVE), (most, _BELOW)) if 0 <= each[0].value < math.inf]
            yield " & ".join(f"/{sign}({each})/" for each in (_SHAPE, *limits))


def _limit(bound: Bound, way: int) -> str:
    """Among the numerals of `_SHAPE`, those on the allowed side of a bound that is not negative."""
    number = abs(Decimal(str(bound.value)))
    plain = _beyond(number, way, bound.is_open)
    if not number:
        return f"{plain}|.*[eE].*" if way == _ABOVE else plain
    exponent = number.adjusted()
    onward, back = (r"\+?", "-")[::way]
    if way * exponent >= 0:
        further = f"{onward}0*({_beyond(Decimal(abs(exponent)), _ABOVE, True)})"
    else:
        further = f"{onward}[0-9]+|{back}0*({_beyond(Decimal(abs(exponent)), _BELOW, True)})"
    same = "[+-]?0+" if not exponent else ("-" if exponent < 0 else r"\+?") + f"0*{abs(exponent)}"
    return f"{plain}|[0-9.]+[eE]({further})|({_beyond(number.scaleb(-exponent), way, bound.is_open)})[eE]{same}"


def _beyond(number: Decimal, way: int, is_open: bool) -> str:
    """Numerals with no sign or exponent. Each option shares a start with the number, and then departs from it."""
    whole, _, fraction = f"{number:f}".partition(".")
    fraction, size = fraction.rstrip("0"), len(whole)
    exact = rf"{whole}\.{fraction}"
    options = [] if is_open else [exact + "0*" if fraction else rf"{whole}(\.0+)?"]
    for at, digit in enumerate(map(int, whole + fraction)):
        start = whole[:at] if at < size else rf"{whole}\.{fraction[: at - size]}"
        if 0 <= digit + way <= 9:
            rest = f"[0-9]{{{size - at - 1}}}{_FRACTION}" if at < size else "[0-9]*"
            options.append(start + (f"[{digit + 1}-9]" if way == _ABOVE else f"[0-{digit - 1}]") + rest)
        if way == _BELOW and at >= size:
            options.append(start.removesuffix(r"\."))
    if way == _ABOVE:
        options += [f"{exact}0*[1-9][0-9]*", f"[1-9][0-9]{{{size},}}{_FRACTION}"]
    elif size > 1:
        options.append(f"[0-9]{{1,{size - 1}}}{_FRACTION}")
    return "|".join(options)
