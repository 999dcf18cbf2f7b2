"""A prepared schema as a Lark grammar. llguidance's own would fix the order of keys, and the spelling of numbers.

Only objects, lists and numbers are written out here. Each other value, and what is too intricate, is left to `%json`.
The schema must be one that llguidance has accepted.
"""

from __future__ import annotations

import json
from collections.abc import Iterator
from typing import Any

from nbinfer.config.constraint_limits import referenced
from nbinfer.structured import numerals
from nbinfer.structured.schema import ENFORCED, walk

_ORDERED = "x-ordered"
# Between two parts of a value. Without a bound, a model that wants to stop writes whitespace for ever.
_WHITESPACE = r"[\x20\x09]{1,2}|\x20?(\x0D?\x0A){1,2}[\x20\x09]{0,40}"
_OPTIONS = {"x-guidance": {"whitespace_pattern": _WHITESPACE, "json_allow_general_unicode_escapes": True}}
_MOST_KEYS = 64  # a rule's parameter has a bit for each
_BOUNDS = {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"}
_TYPES = ("object", "array", "string", "number", "integer", "boolean", "null")
# Without escapes of ASCII, which could spell a listed key anew.
_KEY = (
    r'/"([^"\\\x00-\x1f]|\\["\\bfnrt]|\\u(?i:00[0189a-f][0-9a-f]|(0[1-9a-f]|[1-9abcef][0-9a-f]|d[0-7])[0-9a-f]{2})'
    r'|\\u(?i:d[89ab][0-9a-f]{2})\\u(?i:d[c-f][0-9a-f]{2}))*"/'
)

Rules = list[dict[str, Any]]  # schemas that all hold for one value, without `$ref` and `allOf`


def library_rule(schema: dict[str, Any]) -> str:
    return "%json " + json.dumps(schema | _OPTIONS, ensure_ascii=False)


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


class JsonGrammar:
    def __init__(self, schema: dict[str, Any]) -> None:
        """It moves the schema, in place, among the definitions, which each part's `%json` can take along."""
        schema.pop("$id", None)
        for _, node in walk(schema):
            if f"{node.get('$ref')}/".startswith("#/"):
                node["$ref"] = "#/$defs/whole" + node["$ref"][1:]
        self._schema = {"$ref": "#/$defs/whole", "$defs": {"whole": schema}}
        self._names: dict[str, str] = {}
        self._lines = ['%llguidance {"ignore_once": true}', f"%ignore /{_WHITESPACE}/"]
        self._waiting: list[tuple[str, Rules]] = []

    def lark(self) -> str:
        """What follows `start:`."""
        start = self._value(self._schema)
        while self._waiting:
            name, rules = self._waiting.pop()
            options = " | ".join(self._options(name, rules))
            self._lines.append(f"{name}: {options}")
        return "\n".join([start, *self._lines])

    def _value(self, *schemas: Any) -> str:
        """The name of the rule for values that meet them all."""
        rules = list({json.dumps(rule): rule for each in schemas for rule in self._flattened(each) if rule}.values())
        if (key := json.dumps(rules)) not in self._names:
            self._names[key] = f"value{len(self._names)}"
            self._waiting.append((self._names[key], rules))
        return self._names[key]

    def _flattened(self, schema: Any, within: tuple[int, ...] = ()) -> Iterator[dict[str, Any]]:
        if schema is False or id(schema) in within:
            yield {"enum": []}
        elif schema is not True:
            own = {key: value for key, value in schema.items() if key in ENFORCED or key == _ORDERED}
            parts = own.pop("allOf", [])
            if (target := referenced(self._schema, own)) is not None:
                parts = [*parts, target]
                del own["$ref"]
            yield own
            for part in parts:
                yield from self._flattened(part, (*within, id(schema)))

    def _options(self, name: str, rules: Rules) -> Iterator[str]:
        for rule in rules:
            if keyword := min(rule.keys() & {"anyOf", "oneOf"}, default=None):  # a oneOf is known not to overlap
                rest = [{key: each[key] for key in each if key != keyword or each is not rule} for each in rules]
                yield from (self._value(*rest, option) for option in rule[keyword] if option is not False)
                return
        keywords = set().union(*rules)
        types = [kind for kind in _TYPES if all(_allows(rule, kind) for rule in rules)]
        if keywords & {"$ref", "enum", "const"} or not types:
            yield self._library(rules)
            if "number" in types and keywords <= {"type", "enum", "const"}:
                yield from self._members(rules)
            return
        for kind, write in (("object", self._object), ("array", self._array)):
            if kind in types and (written := write(name, rules)):
                types.remove(kind)
                yield written
        if "number" in types and keywords & _BOUNDS and "multipleOf" not in keywords:
            types = [kind for kind in types if kind not in ("number", "integer")]
            yield from self._bounded(*numerals.bounds_of(rules))
        if types:
            yield self._library([*rules, {"type": types}])

    def _library(self, rules: Rules) -> str:
        has_references = '"$ref": ' in json.dumps(rules)
        return library_rule({"allOf": rules} | ({"$defs": self._schema["$defs"]} if has_references else {}))

    def _terminal(self, definition: str) -> str:
        if definition not in self._names:
            self._names[definition] = f"TEXT{len(self._names)}"
            self._lines.append(f"{self._names[definition]}: {definition}")
        return self._names[definition]

    def _members(self, rules: Rules) -> Iterator[str]:
        """Among integers alone, 1.0 would be read as a float."""
        lists = [rule["enum"] for rule in rules if "enum" in rule]
        lists += [[rule["const"]] for rule in rules if "const" in rule]
        numbers = [[each for each in members if type(each) in (int, float)] for members in lists]
        if any(type(each) is float for each in numbers[0]) or any(rule.get("type") == "number" for rule in rules):
            for number in set(numbers[0]).intersection(*numbers):
                yield from self._bounded(numerals.Bound(number), numerals.Bound(number))

    def _bounded(self, low: numerals.Bound, high: numerals.Bound) -> Iterator[str]:
        return map(self._terminal, numerals.terminals(low, high))

    def _array(self, name: str, rules: Rules) -> str | None:
        if not any("items" in rule or "prefixItems" in rule for rule in rules):
            return None
        if any("additionalItems" in rule or isinstance(rule.get("items"), list) for rule in rules):
            return None
        least, most = _counts(rules, "Items")
        places = range(max(len(rule.get("prefixItems", ())) for rule in rules) + 1)
        items = [[[*rule.get("prefixItems", ())[at:], rule.get("items", True)][0] for rule in rules] for at in places]
        most = min([*(at for at in places if False in items[at]), *([] if most is None else [most])], default=None)
        return self._sequence(name, "[]", [self._value(*each) for each in items[:most]], least, most)

    def _sequence(self, name: str, brackets: str, items: list[str], least: int, most: int | None) -> str | None:
        """The last of `items` is repeated."""
        if not items or (most is not None and least > most):
            return None
        name = f"{name}_{'items' if brackets == '[]' else 'entries'}"
        more = f"{max(least - len(items), 0)},{'' if most is None else most - len(items)}"
        for at, item in enumerate(items, 1):
            rest = f'("," {name}{at + 1}){"?" * (at >= least)}' if at < len(items) else f'("," {item}){{{more}}}'
            self._lines.append(f"{name}{at}: {item} {rest * (at != most)}")
        return f'"{brackets[0]}" {name}1{"?" * (not least)} "{brackets[1]}"'

    def _object(self, name: str, rules: Rules) -> str | None:
        required = dict.fromkeys(key for rule in rules for key in rule.get("required", ()))
        listed = dict.fromkeys(key for rule in rules for key in rule.get("properties", ())) | required
        others = [rule.get("additionalProperties", True) for rule in rules]
        patterns = [each for rule in rules for each in rule.get("patternProperties", {}).items()]
        least, most = _counts(rules, "Properties")
        if not listed:
            if len(patterns) == len(rules) == 1 and others == [False] and patterns[0][1] is not False:
                key, value = self._value({"type": "string", "pattern": patterns[0][0]}), self._value(patterns[0][1])
            elif patterns or False in others or all(each is True for each in others):
                return None
            else:
                key, value = self._value({"type": "string"}), self._value(*others)
            return self._sequence(name, "{}", [f'{key} ":" {value}'][:most], least, most)
        values = {
            key: [rule.get("properties", {}).get(key, other) for rule, other in zip(rules, others, strict=True)]
            for key in listed
        }
        keys = [key for key in listed if key in required or False not in values[key]]
        if patterns or least > len(required) or most is not None or not 0 < len(keys) <= _MOST_KEYS:
            return None
        quoted = {key: literal(json.dumps(key, ensure_ascii=False)) for key in listed}
        entries = {key: f'{quoted[key]} ":" {self._value(*values[key])}' for key in keys}
        other = None
        if False not in others:
            unlisted = self._terminal(f"{_KEY} & ~({' | '.join(quoted.values())})")
            other = f'{unlisted} ":" {self._value(*others)}'
        return self._entries(name, entries, set(required), other, any(rule.get(_ORDERED) for rule in rules))

    def _entries(self, name: str, entries: dict[str, str], required: set[str], other: str | None, ordered: bool) -> str:
        """The parameter has a bit for each key that can no longer come. `other` is an entry that is not listed."""
        keys = list(entries) if ordered else sorted(entries, key=lambda key: key not in required)
        lead, options, has_required = f"{name}_others" if other else "", [], "true"
        for bit, key in enumerate(keys):
            taken, may_come = (2 << bit) - 1 if ordered else 1 << bit, has_required if ordered else "true"
            options.append(
                f"{lead} {entries[key]} {name}_end::bit_or({taken:#x}) %if and(bit_clear({bit}), {may_come})"
            )
            if key in required:
                has_required = f"is_ones([0:{bit + 1}])"
        has_more = "true" if other else f"not(is_ones([0:{len(keys)}]))"
        if other:
            self._lines.append(f'{lead}: ({other} ",")*')
            options.append(f'{lead} {other} "}}" %if {has_required}')
        self._lines.append(f"{name}_next::_: " + "\n | ".join(options))
        self._lines.append(f'{name}_end::_: "}}" %if {has_required}\n | "," {name}_next::_ %if {has_more}')
        return f'"{{" {name}_next::0x0' + ' | "{" "}"' * (not required)


def _allows(rule: dict[str, Any], kind: str) -> bool:
    types = rule.get("type", _TYPES)
    types = [types] if isinstance(types, str) else types
    return kind in types or (kind == "integer" and "number" in types)


def _counts(rules: Rules, what: str) -> tuple[int, int | None]:
    least, most = ([int(rule[end + what]) for rule in rules if end + what in rule] for end in ("min", "max"))
    return max(least, default=0), min(most, default=None)
