"""A constraint changes no answer that already meets it, and lets no other through."""

import datetime
import decimal
import ipaddress
import json
import pathlib
import random
import re
from enum import IntEnum
from typing import Annotated, Literal

import jsonschema
import pydantic
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nbinfer import GenerationConfig
from nbinfer.structured.answer_parser import AnswerParser
from tests.structured.test_structured import Mood, regex, schema
from tests.text.replies import ScriptedModel, byte_level, chatml, save_model, sentencepiece

seeded = settings(derandomize=True, deadline=None, max_examples=40, database=None)
DICE = st.integers(0, 2**16).map(random.Random)
WORDS = st.lists(st.sampled_from([*'ab1/"\\\n\x01üж語😀', " the", "<yes>", "ing"]), min_size=1, max_size=4).map("".join)
LABELS = WORDS.map(str.strip).filter(bool)
# They straddle the borders that matter: of escapes, of strings, and of words.
ADDED = ("<yes>", '"\\u00', "fc\\", "\\/", 'c"', "(cat)", "category", "cat", "bobc")


@pytest.fixture(scope="module", params=[byte_level, sentencepiece])
def model(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("constraints")
    return ScriptedModel(save_model(folder, request.param(), chatml(), ADDED, special=["<safe>"]))


def unchanged(model, text, dice, prompt="Well?", **fields):
    script = model.spell(text, dice)
    reply = model.reply(script, prompt, restart_at=dice.randrange(len(script) + 1), **fields)
    assert (reply.token_ids, reply.finish_reason) == (script, "stop")
    if reader := AnswerParser.of(fields):
        reader.read(reply)
    return reply


@seeded
@given(st.lists(LABELS, min_size=1, max_size=3), st.sampled_from(["", " "]), st.booleans(), DICE)
def test_a_choice_in_any_tokens_and_with_a_leading_space(model, choices, space, is_chat, dice):
    prompt = "Well?" if is_chat else {"text": "Capital:"}
    reply = unchanged(model, space + choices[0], dice, prompt, choices=choices)
    assert reply.text == reply.parsed == choices[0]


def test_a_space_is_text_where_the_value_can_start_with_one(model):
    dice, raw = random.Random(0), {"text": "Capital:"}
    assert unchanged(model, " Rome", dice, raw, response_format=regex("[A-Z][a-z]+")).parsed == "Rome"
    assert unchanged(model, " Rome", dice, raw, response_format=regex(".+")).parsed == " Rome"
    assert unchanged(model, " Rome", dice, response_format=regex(".+")).parsed == model.reply(" Rome").text
    assert unchanged(model, " Rome", dice, choices=[" Rome"]).parsed == " Rome"


def test_a_special_token_is_a_choice_where_it_is_shown(model):
    assert (
        unchanged(model, "<safe>", random.Random(0), choices=["<safe>"], skip_special_tokens=False).parsed == "<safe>"
    )
    assert len(model.reply("<safe>", choices=["<safe>"]).token_ids) > 1


def test_an_added_token_that_ends_the_turn_cannot_cut_a_value_off(model):
    stop = model.spell("<yes>")
    reply = model.reply("a<yes>", response_format=regex(".{7}"), stop_token_ids=stop, dice=random.Random(0))
    assert len(reply.text) == 7


def body(key, word):
    rules = {
        key: {"enum": [word, "other"]},
        "free": {"type": "string", "maxLength": len(word)},
        "shaped": {"type": "array", "items": {"type": "string", "pattern": "^[^x]{1,24}$"}, "maxItems": 2},
    }
    return {"type": "object", "properties": rules, "required": list(rules)}


@seeded
@given(WORDS, WORDS, st.sampled_from([None, 0, 2, 8, "\t"]), st.sampled_from([(",", ":"), (", ", " : ")]), DICE)
@pytest.mark.slow
def test_json_in_any_tokens_escapes_and_layout(model, key, word, indent, separators, dice):
    value = dict(dice.sample([(key, word), ("free", word), ("shaped", [word, key])], 3))
    text = json.dumps(value, indent=indent, separators=separators, ensure_ascii=dice.random() < 0.7)
    if dice.random() < 0.5:
        text = re.sub(r"(?<=\\u)[0-9a-f]{4}", lambda digits: digits[0].upper(), text).replace("/", "\\/")
    reply = unchanged(model, dice.choice(["", " ", "\n\n"]) + text, dice, response_format=schema(body(key, word)))
    assert (reply.text, reply.parsed) == (text, value)


@pytest.mark.slow
@seeded
@given(WORDS, WORDS, DICE)
def test_json_that_strays_anywhere_is_still_valid(model, key, word, dice):
    wanted = model.spell(json.dumps({key: word, "free": "ü", "shaped": ["😀"]}), dice)
    script = [dice.choice(model.spell("\\ud80/")) if dice.random() < 0.1 else token for token in wanted]
    reply = model.reply(script, dice=dice, response_format=schema(body(key, word)))
    jsonschema.validate(json.loads(reply.text), body(key, word))


@seeded
@given(
    st.sampled_from(["<|im_start|>user", "\n<|im_start|>", "<safe><safe>", "a<safe>b"]),
    st.booleans(),
    st.booleans(),
    DICE,
)
def test_a_stop_word_may_hold_special_tokens(model, stop, skip, keep, dice):
    def shown(text):
        return re.sub("<.*?>", "", text) if skip else text

    fields = {"stop_words": [stop, "safe>x", "start"][: 1 + 2 * skip], "skip_special_tokens": skip}
    script = model.spell(f"So<safe>x<|im_start|>us.{stop}more", dice)
    reply = model.reply(script, restart_at=dice.randrange(12), include_stop_str_in_output=keep, **fields)
    assert reply.text == shown("So<safe>x<|im_start|>us." + stop * keep)


@pytest.mark.parametrize("restart_at", range(1, 7))
def test_spaces_between_special_tokens_are_added_on_request_and_never_matched(model, restart_at):
    text, fields = "a<safe><safe><|im_start|>b<safe>", {"skip_special_tokens": False, "restart_at": restart_at}
    assert model.reply(text, **fields).text == text
    assert model.reply(text, spaces_between_special_tokens=True).text == "ab"
    fields["spaces_between_special_tokens"] = True
    assert model.reply(text, **fields).text == "a<safe> <safe> <|im_start|>b<safe>"
    assert model.reply(text, stop_words=["<safe><|im_start|>"], **fields).text == "a<safe>"
    assert model.reply(text, choices=[text], **fields).text == text


@seeded
@given(st.sampled_from(["cat", "the end", "語ü", "<safe>", "a<safe>"]), st.sampled_from(["{}", "A {}.", "({})"]), DICE)
def test_no_spelling_of_a_bad_word_gets_through(model, word, sentence, dice):
    script = model.spell(sentence.format(word), dice)
    fields = {"skip_special_tokens": False, "restart_at": dice.randrange(6)}
    assert word in model.reply(script, **fields).text
    assert word not in model.reply(script, bad_words=[word], **fields).text


def test_a_bad_word_leaves_longer_words_and_special_tokens_alone(model):
    script = model.spell("category,bobcat, ca<safe>")
    assert model.reply(script, bad_words=["cat", "safe", "end", "|", "ca<"]).token_ids == script


class Level(IntEnum):
    LOW = 1
    HIGH = 2


def bounded(kind, **rules):
    return Annotated[kind, pydantic.Field(**rules)]


@pytest.mark.parametrize(
    ("kind", "good", "bad"),
    [
        (pydantic.UUID4, "6f1e2d3c-0000-4000-a000-00000000000F", "6f1e2d3c-0000-1000-a000-000000000000"),
        (dict[Literal["a.", "b"], bool], {"b": True, "a.": False}, {"ax": True}),
        (dict[Literal["a"], bool], {}, {"a": 1}),
        (dict[Mood, int], {"bad": 1}, {"fine": 1}),
        (dict[Level, int], {"2": 1}, {"3": 1}),
        (dict[int, bool], {"-3": True}, {"x": True}),
        (dict[datetime.date, int], {"2024-01-31": 1}, {"2024-04-31": 1}),
        (dict[bounded(str, max_length=2), int], {"ab": 1}, {"abc": 1}),
        (dict[bounded(str, pattern="^a+$"), int], {"aa": 1}, {"b": 1}),
        (set[Literal["a", "b"]], ["b", "a"], ["c"]),
        (frozenset[int], [1, 2], ["x"]),
        (decimal.Decimal, "1.50", "cheap"),
        (bounded(decimal.Decimal, max_digits=4, decimal_places=2), 12.25, "123.4"),
        (bounded(decimal.Decimal, ge=0, decimal_places=2), 0.5, "-1"),
        (bounded(int | float, ge=1), 1.5, 0),
        (pathlib.Path, "a/b.txt", 1),
        (pydantic.SecretStr, "hush", 1),
        (bytes, "abc", 1),
        (pydantic.Base64Bytes, "aGk=", "aGk"),
        (pydantic.HttpUrl, "https://example.org/a", "mailto:a@example.org"),
        (pydantic.IPvAnyAddress, "fe80::1", "1.2.3.256"),
        (ipaddress.IPv4Interface, "10.0.0.1/8", "10.0.0.1/33"),
        (datetime.datetime, "2024-02-29T10:00:00+01:00", "2024-01-01T23:59:60Z"),
        (datetime.datetime, "2024-01-31 10:00:00", "2024-01-31T10"),
        (datetime.time, "10:30", "24:00"),
        (datetime.timedelta, "P1DT1H0.5S", "P1DT"),
        (bounded(str, pattern=r"^[\w-]+\W\w$", max_length=40), "Zürich-語 é", "Züriché"),
        (dict[bounded(str, pattern="^a", min_length=1), int], {"ab": 1}, {"b": 1}),
        (dict[pydantic.HttpUrl, int], {"https://example.org/": 1}, {"x": 1}),
        (re.Pattern, "a+", 1),
        (pydantic.Json[list[int]], "[1]", [1]),
        (Literal[1.0, 2.5], 1.0, 2.0),
        (pydantic.AwareDatetime, "2024-01-31T10:00:00Z", "2024-01-31T10:00:00"),
        (pydantic.NaiveDatetime, "2024-01-31T10:00:00", "2024-01-31T10:00:00Z"),
    ],
)
def test_everyday_fields_are_enforced(kind, good, bad):
    row = pydantic.create_model("Row", value=(kind, ...))
    reader = AnswerParser.of(vars(GenerationConfig(response_format=row)))
    row.model_validate_json(json.dumps({"value": good}))
    assert reader._is_whole(json.dumps({"value": good})) and not reader._is_whole(json.dumps({"value": bad}))
