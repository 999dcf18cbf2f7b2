"""Keeping secrets, and on request home paths, out of text that may be shared."""

from __future__ import annotations

import os
import re
from pathlib import Path

REMOVED = "[removed]"
_SECRET_NAME = re.compile(r"(^|_)(TOKEN|SECRET|PASSWORD|PASSWD|KEY|APIKEY|CREDENTIALS?)(_|$)", re.IGNORECASE)
_SECRETS = re.compile(
    r"\b(?:hf_|sk-|gh[pousr]_|github_pat_|glpat-|xox[abp]-|AKIA)[A-Za-z0-9_-]{12,}"
    r"|(?<=://)[^\s/@]+(?=@)"
    r"|(?<=[Bb]earer )[\w.~+/=-]{8,}"
)
_ASSIGNED = re.compile(r"""((?:token|secret|password|api[_-]?key)["']?\s*[=:]\s*["']?)[^\s"'&,]{8,}""", re.IGNORECASE)
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
_FRAMES = re.compile(r"Traceback \(most recent call last\):\n(?:  .*\n)+")
_ANY_HOME = re.compile(r"(?:/mnt/[a-z])?/(?:home|Users)/[^/\s\"']+")


def is_secret(name: str, value: object) -> bool:
    return isinstance(value, str) and len(value) >= 8 and bool(_SECRET_NAME.search(name))


def without_secrets(text: str) -> str:
    text = _COLOUR.sub("", text)  # a colour code would hide the start of a word
    for name, value in os.environ.items():
        if is_secret(name, value):
            text = text.replace(value, REMOVED)
    return _ASSIGNED.sub(rf"\1{REMOVED}", _SECRETS.sub(REMOVED, text))


def without_messages(traceback: str) -> str:
    """Only the frames of the first exception. Its message may quote a prompt, which can look like anything."""
    return found[0] if (found := _FRAMES.match(traceback)) else ""


def without_home(text: str) -> str:
    own = str(Path.home())
    if own != "/":
        text = re.sub(rf"(?<![\w.-]){re.escape(own)}(?![\w.-])", "~", text)
    return _ANY_HOME.sub("~", text)
