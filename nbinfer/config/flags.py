"""A config's fields as command-line flags, for the `nbinfer` command and the notebook magics."""

from __future__ import annotations

import argparse
import json
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from types import NoneType, UnionType
from typing import Any, NamedTuple, get_args, get_origin, get_type_hints

from nbinfer.config.checked import ValidatedConfig, Validator, rules_of

_PREFIX = "setting_"  # keeps the fields apart from the parser's other arguments
_TRUTH = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}
_PARSERS: dict[Any, Callable[[str], Any]] = {int: int, float: float, str: str, dict: json.loads}
_PLACEHOLDERS = {bool: "true|false", int: "N", float: "X", str: "TEXT", dict: "JSON"}


class _Flag(NamedTuple):
    name: str
    default: Any
    rule: Validator
    kind: type  # of the value, or of a list's items
    is_list: bool
    is_optional: bool
    is_pairs: bool  # a dict of strings


class _Merge(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, namespace: Any, values: Any, option: Any = None) -> None:
        pairs = {name: value for given in values for name, value in (given or {}).items()}
        setattr(namespace, self.dest, getattr(namespace, self.dest, {}) | pairs)


class FlagParser(argparse.ArgumentParser):
    """Lets a bare boolean flag stand before a positional argument, which a plain parser would take for its value."""

    booleans: frozenset[str] = frozenset()

    def parse_known_args(self, args: Iterable[str] | None = None, namespace: Any = None) -> Any:
        if args is not None:
            args = list(args)
            for place, word in enumerate(args[:-1]):
                if word == "--":
                    break
                if word in self.booleans and args[place + 1].lower() not in _TRUTH:
                    args[place] = f"{word}=true"
        return super().parse_known_args(args, namespace)


def add_flags(parser: argparse.ArgumentParser, config_class: type[ValidatedConfig]) -> None:
    """Add `--kebab-case`, and an unlisted `--snake_case`, for each field that can be written on a command line."""
    group = parser.add_argument_group(f"{config_class.__name__} fields")
    for flag in _flags(config_class):
        dashed = "--" + flag.name.replace("_", "-")
        options: dict[str, Any] = {
            "dest": _PREFIX + flag.name,
            "default": argparse.SUPPRESS,
            "metavar": _PLACEHOLDERS[flag.kind],
            "type": partial(_value, flag),
        }
        described = f"{flag.rule.expected} (default: {flag.default})"
        if flag.kind is bool:
            options |= {"type": _truth, "nargs": "?", "const": True}
            described = f"(default: {str(flag.default).lower()})"
            if isinstance(parser, FlagParser):
                parser.booleans |= {f"--{flag.name}", dashed}
        elif flag.is_pairs:
            options |= {"action": _Merge, "nargs": "+", "metavar": "NAME=VALUE"}
        elif flag.is_list:
            options |= {"action": "extend", "nargs": "+"}
        group.add_argument(dashed, help=described.replace("%", "%%"), **options)
        if "_" in flag.name:
            group.add_argument("--" + flag.name, help=argparse.SUPPRESS, **options)


def read_flags(namespace: argparse.Namespace, config_class: type[ValidatedConfig]) -> dict[str, Any]:
    """The fields whose flags were given."""
    given = vars(namespace)
    return {name: given[_PREFIX + name] for name in rules_of(config_class) if _PREFIX + name in given}


def _flags(config_class: type[ValidatedConfig]) -> Iterator[_Flag]:
    hints = get_type_hints(config_class)
    for name, rule in rules_of(config_class).items():
        default = getattr(config_class, name)
        options = get_args(hints[name]) if isinstance(hints[name], UnionType) else (hints[name],)
        is_list = get_origin(options[0]) is list
        item = get_args(options[0])[0] if is_list else options[0]
        kind = get_origin(item) or item
        # A field that exists only to be refused expects "DEFAULT: the way out".
        if kind in _PLACEHOLDERS and not rule.expected.startswith(f"{default!r}:"):
            yield _Flag(name, default, rule, kind, is_list, NoneType in options, item == dict[str, str])


def _truth(text: str) -> bool:
    if text.lower() not in _TRUTH:
        raise argparse.ArgumentTypeError(f"{text!r} is not allowed: it must be true or false, or left out for true")
    return _TRUTH[text.lower()]


def _value(flag: _Flag, text: str) -> Any:
    if flag.is_optional and not flag.is_list and text.lower() == "none":
        return None
    try:
        value = dict([text.split("=", 1)]) if flag.is_pairs else _PARSERS[flag.kind](text)
        return flag.rule.convert([value])[0] if flag.is_list else flag.rule.convert(value)
    except (TypeError, ValueError):
        expected = "NAME=VALUE" if flag.is_pairs else flag.rule.expected
        raise argparse.ArgumentTypeError(f"{text!r} is not allowed: it must be {expected}") from None
