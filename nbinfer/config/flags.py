"""A config's fields as command-line flags, for the `nbinfer` command and the notebook magics."""

from __future__ import annotations

import argparse
import json
from collections.abc import Callable, Iterable
from types import NoneType, UnionType
from typing import Any, get_args, get_origin, get_type_hints

from nbinfer.config.checked import ValidatedConfig, Validator, rules_of

_PREFIX = "setting_"  # keeps the fields apart from the parser's other arguments
_TRUTH = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}
_PARSERS: dict[Any, Callable[[str], Any]] = {int: int, float: float, str: str, dict: json.loads}
_PLACEHOLDERS = {bool: "true|false", int: "N", float: "X", str: "TEXT", dict: "JSON"}


class _Flag:
    """How a field of this type is written on a command line."""

    def __init__(self, hint: Any, rule: Validator) -> None:
        options = get_args(hint) if isinstance(hint, UnionType) else (hint,)
        self.is_list = get_origin(options[0]) is list
        item = get_args(options[0])[0] if self.is_list else options[0]
        self.kind, self.is_pairs = get_origin(item) or item, item == dict[str, str]
        self._rule, self._takes_none = rule, NoneType in options and not self.is_list

    def parse(self, text: str) -> Any:
        if self._takes_none and text.lower() == "none":
            return None
        try:
            value = dict([text.split("=", 1)]) if self.is_pairs else _PARSERS[self.kind](text)
            return self._rule.convert([value])[0] if self.is_list else self._rule.convert(value)
        except (TypeError, ValueError):
            expected = "NAME=VALUE" if self.is_pairs else self._rule.expected
            raise argparse.ArgumentTypeError(f"{text!r} is not allowed: it must be {expected}") from None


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
    hints = get_type_hints(config_class)
    for name, rule in rules_of(config_class).items():
        flag, default = _Flag(hints[name], rule), getattr(config_class, name)
        # A field that exists only to be refused expects "DEFAULT: the way out".
        if flag.kind not in _PLACEHOLDERS or rule.expected.startswith(f"{default!r}:"):
            continue
        dashed = "--" + name.replace("_", "-")
        options: dict[str, Any] = {
            "dest": _PREFIX + name,
            "default": argparse.SUPPRESS,
            "metavar": _PLACEHOLDERS[flag.kind],
            "type": flag.parse,
        }
        described = f"{rule.expected} (default: {default})"
        if flag.kind is bool:
            options |= {"type": _truth, "nargs": "?", "const": True}
            described = f"(default: {str(default).lower()})"
            if isinstance(parser, FlagParser):
                parser.booleans |= {f"--{name}", dashed}
        elif flag.is_pairs:
            options |= {"action": _Merge, "nargs": "+", "metavar": "NAME=VALUE"}
        elif flag.is_list:
            options |= {"action": "extend", "nargs": "+"}
        group.add_argument(dashed, help=described.replace("%", "%%"), **options)
        if "_" in name:
            group.add_argument("--" + name, help=argparse.SUPPRESS, **options)


def read_flags(namespace: argparse.Namespace, config_class: type[ValidatedConfig]) -> dict[str, Any]:
    """The fields whose flags were given."""
    given = vars(namespace)
    return {name: given[_PREFIX + name] for name in rules_of(config_class) if _PREFIX + name in given}


def _truth(text: str) -> bool:
    if text.lower() not in _TRUTH:
        raise argparse.ArgumentTypeError(f"{text!r} is not allowed: it must be true or false, or left out for true")
    return _TRUTH[text.lower()]
