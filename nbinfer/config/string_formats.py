"""Patterns for formats of strings: those that Pydantic writes and llguidance lacks, and those that keys can have."""

from __future__ import annotations

_HEX = "[0-9a-fA-F]"
_OCTET = "(25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
_IPV4 = rf"{_OCTET}(\.{_OCTET}){{3}}"
_GROUP = f"{_HEX}{{1,4}}"
_MASKS = {4: "(/(3[0-2]|[12]?[0-9]))?", 6: "(/(12[0-8]|1[01][0-9]|[1-9]?[0-9]))?"}
ZONE = "([zZ]|[+-]([01][0-9]|2[0-3]):[0-5][0-9])"
_MAILBOX = r"[A-Za-z0-9_%+-]+(\.[A-Za-z0-9_%+-]+)*@([A-Za-z0-9]([A-Za-z0-9-]*[A-Za-z0-9])?\.)+[A-Za-z]{2,}"


def _groups(least: int, most: int) -> str:
    return f"({_GROUP}(:{_GROUP}){{{max(least - 1, 0)},{most - 1}}}){'?' * (not least)}" if most else ""


def _base64(extra: str) -> str:
    digit = f"[A-Za-z0-9{extra}]"
    return f"({digit}{{4}})*({digit}{{2}}==|{digit}{{3}}=)?"


_IPV6 = "|".join([_groups(8, 8), *(f"{_groups(left, left)}::{_groups(0, 7 - left)}" for left in range(8))])
_WITH_MASK = {"v4": _IPV4 + _MASKS[4], "v6": f"({_IPV6}){_MASKS[6]}"}
_WITH_MASK["vany"] = "|".join(_WITH_MASK.values())

DATE = "[0-9]{4}-((0[1-9]|1[0-2])-(0[1-9]|[12][0-9])|(0[13-9]|1[0-2])-30|(0[13578]|1[02])-31)"
MINUTE, SECOND = "([01][0-9]|2[0-3]):[0-5][0-9]", r":[0-5][0-9](\.[0-9]+)?"

# Each must match the whole string.
PATTERNS = {
    "uuid": f"{_HEX}{{8}}(-{_HEX}{{4}}){{3}}-{_HEX}{{12}}",
    "date": DATE,
    "time": MINUTE + SECOND + ZONE,  # Python has no leap seconds
    "date-time": f"{DATE}[tT]{MINUTE}{SECOND}{ZONE}",
    **{
        f"uuid{version}": f"{_HEX}{{8}}-{_HEX}{{4}}-{version}{_HEX}{{3}}-[89abAB]{_HEX}{{3}}-{_HEX}{{12}}"
        for version in range(1, 9)
    },
    "ipvanyaddress": f"{_IPV4}|{_IPV6}",
    **{f"ip{version}{kind}": pattern for version, pattern in _WITH_MASK.items() for kind in ("network", "interface")},
    "base64": _base64("+/"),
    "base64url": _base64("_-"),
    "fraction": r"-?[0-9]+(/[1-9][0-9]*|\.[0-9]+)?",
    "name-email": rf"{_MAILBOX}|\w+( \w+)* <{_MAILBOX}>",
    "multi-host-uri": "[a-z][a-z0-9+.-]*://[!-~]+",
}
# Any string has these formats.
NOTES = ("path", "file-path", "directory-path", "password", "binary")
