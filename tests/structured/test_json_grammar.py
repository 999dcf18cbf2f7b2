"""The grammar of a schema takes what jsonschema takes, with keys in any order and numbers in their usual spellings."""

import json
import operator
import random
from decimal import Decimal

import jsonschema
import llguidance
import pytest

from nbinfer.structured.grammar import constraint_of, new_matcher
from tests.structured.test_structured import schema

BYTES = llguidance.LLTokenizer("byte")
INTEGER, TEXT = {"type": "integer"}, {"type": "string"}
PAIR = {"type": "object", "properties": {"a": INTEGER, "b": TEXT}, "required": ["a"], "additionalProperties": False}
OPEN = {"properties": {"a": INTEGER, "b": {"$ref": "#"}}}
COMPARISONS = {
    "minimum": operator.ge,
    "exclusiveMinimum": operator.gt,
    "maximum": operator.le,
    "exclusiveMaximum": operator.lt,
}


def grammar(body):
    start = new_matcher(BYTES, constraint_of({"response_format": schema(body)}))
    assert not start.is_error(), start.get_error()
    return start


def takes(start, text):
    matcher = start.deep_copy()
    return matcher.consume_tokens(list(text.encode())) and matcher.is_accepting()


def any_value(dice, depth=3):
    if not depth or dice.random() < 0.15:
        return dice.choice([1, 1, 2, 2.5, "x", "x", None])
    if dice.random() < 0.25:
        return [any_value(dice, dice.randrange(depth)) for _ in range(dice.randrange(4))]
    return {key: any_value(dice, dice.randrange(depth)) for key in dice.sample("aab", 3)[: dice.randrange(4)]} | (
        {dice.choice(["c", 'é"']): any_value(dice, depth - 1)} if dice.random() < 0.3 else {}
    )


@pytest.mark.parametrize(
    "body",
    [
        PAIR,
        PAIR | {"type": ["object", "null"], "required": []},
        PAIR | {"additionalProperties": {"type": ["number", "string"], "maximum": 2}, "required": ["c"]},
        OPEN | {"additionalProperties": True},
        {"allOf": [OPEN, {"properties": {"a": {"maximum": 1}, "c": False}, "required": ["b"]}, True]},
        {"$ref": "#/$defs/pair", "required": ["b"], "$defs": {"pair": PAIR}},
        OPEN | {"type": "object", "anyOf": [{"required": ["a", "b"]}, {"required": ['é"']}, False]},
        {"oneOf": [PAIR, {"type": "array", "items": {"$ref": "#"}}]},
        {"type": "array", "items": {"anyOf": [PAIR, INTEGER]}, "minItems": 2, "maxItems": 2},
        {"type": "array", "prefixItems": [{}, PAIR], "items": False, "minItems": 1},
        {"type": "array", "prefixItems": [INTEGER], "items": {"enum": [1.0, 2.5, "x"]}, "minItems": 2},
        {"type": "object", "additionalProperties": {"anyOf": [PAIR, INTEGER]}, "minProperties": 1, "maxProperties": 2},
        {"type": "object", "propertyNames": {"enum": ["a", "b"]}, "additionalProperties": PAIR},
        PAIR | {"properties": {"a": {"patternProperties": {"a": {"$ref": "#/properties/b"}}}, "b": INTEGER}},
    ],
)
@pytest.mark.slow
def test_keys_come_in_any_order_and_all_else_holds(body):
    start, dice, verdicts = grammar(body), random.Random(0), set()
    is_valid = jsonschema.Draft202012Validator(body).is_valid
    for value in (any_value(dice) for _ in range(800)):
        verdicts.add(verdict := is_valid(value))
        assert takes(start, json.dumps(value, ensure_ascii=False, indent=dice.choice([None, 2]))) == verdict, value
    assert verdicts == {True, False}


@pytest.mark.parametrize("others", [False, True])
def test_no_key_comes_twice_and_no_answer_runs_into_a_dead_end(others):
    body = PAIR | {"properties": {"b": {"enum": [0.5]}, "a": {"type": "number", "exclusiveMinimum": 0, "maximum": 0.1}}}
    start, dice = grammar(body := body | {"additionalProperties": others and {"const": 1}}), random.Random(0)
    assert not any(takes(start, f'{{"a": 0.1, "{key}": 1}}') for key in ("a", "b", r"\u0061"))
    assert not takes(start, '{"a": 0.1, "a": 0.1}')
    for _ in range(30):
        matcher, text = start.deep_copy(), ""
        while not matcher.is_stopped():
            allowed = matcher.compute_logit_bias()
            text += dice.choice([each for each in '{}":, ab0159.e-' if allowed[ord(each)]])
            matcher.consume_token(ord(text[-1]))
        jsonschema.validate(json.loads(text), body)


def test_an_ordered_object_keeps_its_order_but_not_that_of_its_values():
    start = grammar({"properties": {"x": {}, "y": PAIR, "z": {}}, "required": ["y"], "x-ordered": True})
    for keys in ("", "x", "y", "xy", "yx", "xz", "yz", "zy", "xyz", "yzx"):
        text = json.dumps({key: {"b": "", "a": 1} for key in keys})
        assert takes(start, text) == (keys in ("y", "xy", "yz", "xyz"))


@pytest.mark.parametrize("size", [64, 65])
def test_beyond_64_keys_the_order_is_the_schemas(size):
    keys = [f"key{number}" for number in range(size)]
    start = grammar({"properties": dict.fromkeys(keys, INTEGER), "required": keys})
    assert takes(start, json.dumps(dict.fromkeys(keys, 1))) and not takes(start, json.dumps(dict.fromkeys(keys[1:], 1)))
    assert takes(start, json.dumps(dict.fromkeys(keys[::-1], 1))) == (size == 64)


def test_a_wide_union_and_references_of_every_kind_keep_the_order_free():
    options = [{"properties": {f"k{key}": {"const": option} for key in range(30)}} for option in range(100)]
    start = grammar({"anyOf": options})
    assert takes(start, '{"k9": 7, "k1": 7}') and not takes(start, '{"k9": 7, "k1": 8}')
    parts = {"a": {"$ref": "#n"}, "b": {"$ref": "#/$defs/n"}, "c": {"const": {"$ref": "#/a"}}}
    start = grammar({"$id": "https://example.org/s", "properties": parts, "$defs": {"n": INTEGER | {"$anchor": "n"}}})
    assert takes(start, '{"c": {"$ref": "#/a"}, "b": 1, "a": 1}') and not takes(start, '{"a": "x"}')


def test_a_part_that_no_value_meets_is_left_out():
    start = grammar({"properties": {"a": INTEGER, "b": {"type": "string", "minLength": 2, "maxLength": 1}}})
    assert takes(start, '{"a": 1}') and not takes(start, '{"b": "x"}')


@pytest.mark.slow
def test_a_number_is_taken_exactly_where_it_is_in_range():
    dice = random.Random(0)
    sizes = [0, 1, 5, 7.2, 7.25, 9.99, 10, 90, 100, 109.5, 0.1, 0.09, 0.105, 2.5e-7, 1e-12, 6.02e17]
    numbers = sorted({sign * size for size in sizes for sign in (1, -1)})
    exact = [Decimal(str(number)) for number in numbers]
    texts = {format(each, form) for each in exact for form in ("f", ".3f", ".13f")} | set(map(str, numbers))
    texts |= {format(each, form) for each in numbers if each for form in (".0e", ".2E")}
    for _ in range(50):
        names = dice.choice(list(COMPARISONS)[:2]), dice.choice(list(COMPARISONS)[2:])
        bounds = dict(dice.sample([*zip(names, sorted(dice.sample(numbers, 2)), strict=True)], dice.choice([1, 2, 2])))
        start = grammar({"type": "number", **bounds})
        for text in (each for each in texts if Decimal(each) or each[0] != "-"):
            is_inside = all(COMPARISONS[name](Decimal(text), Decimal(str(bound))) for name, bound in bounds.items())
            assert takes(start, text) == is_inside, (bounds, text)


@pytest.mark.parametrize(
    ("body", "good", "bad"),
    [
        ({"const": 1.0}, "1 1.0 1.00", "1. 1.01 10 01"),
        ({"enum": [0.0, -0.5, 2, 1e-5, "x", True]}, '0.0 -0.50 2.0 1e-05 0.00001 "x" true', "0.5 1 1.0 1e-04"),
        ({"type": "number", "enum": [1, 2]}, "1 2.0", "3"),
        ({"minimum": 0, "exclusiveMinimum": True, "maximum": 2, "exclusiveMaximum": False}, "0.5 1.0 2", "0 3"),
        ({"enum": [1, 2]}, "1 2", "1.0"),
        ({"type": "string", "enum": [1.0, "x"]}, '"x"', "1 1.0"),
    ],
)
def test_floats_and_their_spellings(body, good, bad):
    start = grammar(body)
    assert [text for text in f"{good} {bad}".split() if takes(start, text)] == good.split()
