"""Each family's tool calls, from the template's text to the server's calls."""

import json
import random

import pytest

from nbinfer import Pipeline
from nbinfer.config.chat_template import ChatTemplateConfig
from nbinfer.model.source.chat_format import ChatFormat
from nbinfer.server.call_format import CallFormat
from nbinfer.server.tool_calls import PARSERS, ToolCall
from nbinfer.text.template import CALLING, ChatTemplate
from nbinfer.text.tokenizer import Tokenizer
from tests.server.serving import HI, QUIET_CLIENT, client_of, scripted, steer
from tests.support import GPTQ
from tests.text.replies import HARMONY, HARMONY_TOKENS, byte_level, save_model

ARGUMENTS = {"at": "12", "days": [1, None], "hot": True, "why": "a, b: 'é'\n)}"}
SCHEMAS = {"sky": {"properties": {"at": {"$ref": "#/$defs/at"}}, "$defs": {"at": {"anyOf": [{"type": "string"}]}}}}
JSON = json.dumps(ARGUMENTS)
PYTHON = ", ".join(f"{key}={value!r}" for key, value in ARGUMENTS.items())
XML = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in ARGUMENTS.items())
GEMMA = f"at:~12~,days:[1,null],hot:true,why:~{ARGUMENTS['why']}~".replace("~", '<|"|>')
WRITTEN = {  # a call of `sky`, and one of `get-time` if several may follow each other
    "qwen3coder": f"<tool_call>\n<function=sky>\n{XML}</function>\n</tool_call>\n"
    "<tool_call>\n<function=get-time>\n</function>\n</tool_call>",
    "gemma4": f"<|tool_call>call:sky{{{GEMMA}}}<tool_call|><|tool_call>call:get-time{{}}<tool_call|>",
    "mistral": f"[TOOL_CALLS]sky[ARGS]{JSON}[TOOL_CALLS]get-time[ARGS]{{}}",
    "lfm2": f"<|tool_call_start|>[sky({PYTHON}), get-time()]<|tool_call_end|>",
    "olmo3": f"<function_calls>sky({PYTHON})\nget-time()</function_calls>",
    "granite3": f'<|tool_call|>[{{"name": "sky", "arguments": {JSON}}}, {{"name": "get-time"}}]',
    "gpt-oss": f"to=functions.sky <|constrain|>json<|message|>{JSON}",
}


def parsed(name, chunks):
    parser = PARSERS[name](dict.fromkeys(("sky", "get-time")), SCHEMAS)
    pieces = [piece for place, chunk in enumerate(chunks) for piece in parser.push(chunk, place == len(chunks) - 1)]
    calls = [(each.name, json.loads(each.arguments)) for each in pieces if isinstance(each, ToolCall)]
    return "".join(each for each in pieces if isinstance(each, str)), calls


@pytest.mark.parametrize("name", WRITTEN)
def test_calls_are_read_and_what_is_no_call_stays_text(name):
    expected = [("sky", ARGUMENTS), ("get-time", {})][: 1 + ("get-time" in WRITTEN[name])]
    assert parsed(name, list("Wait.\n" + WRITTEN[name])) == ("Wait.", expected)
    for text in (WRITTEN[name][:50], WRITTEN[name].replace("sky", "sea").replace("get-", "")):
        assert parsed(name, list(text)) == (text, [])


@pytest.mark.parametrize("name", WRITTEN)
def test_a_damaged_call_raises_nothing_and_reads_the_same_in_any_chunks(name):
    dice, whole = random.Random(0), WRITTEN[name] * 2
    for _ in range(100):
        first, second, third = sorted(dice.choices(range(len(whole)), k=3))
        text = whole[:first] + dice.choice(["", *"'\"\\(){}[],"]) + whole[dice.choice([first, second, third]) :]
        cuts = sorted(dice.choices(range(len(text) + 1), k=20))
        chunks = [text[start:end] for start, end in zip([0, *cuts], [*cuts, len(text)], strict=True)]
        assert parsed(name, chunks) == parsed(name, [text]), chunks


@pytest.mark.parametrize(
    ("schema", "written", "value"),
    [
        ({"type": "string"}, "null", "null"),
        ({"type": ["string", "null"]}, "None", None),
        ({"type": ["string", "null"]}, '"12"', '"12"'),
        ({}, "it's", "it's"),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"type": "number"}, "-1.5e-3", -0.0015),
        ({"$ref": "#/properties/x"}, "a </tool_call>", "a </tool_call>"),
    ],
)
def test_a_schema_gives_an_xml_parameter_its_type(schema, written, value):
    parser = PARSERS["qwen3coder"]({"f": None}, {"f": {"properties": {"x": schema}}})
    (call,) = parser.push(f"<tool_call><function=f><parameter=x>{written}</parameter></function></tool_call>", True)
    assert json.loads(call.arguments) == {"x": value}


@pytest.mark.parametrize(
    ("name", "announcement"),
    [
        ("hermes", '<tool_call>\n{"name": ...'),
        ("lfm2", "List of tools: ["),
        ("granite3", "<|tool_call|> followed by a JSON list"),
    ],
)
def test_earlier_calls_reach_a_model_whose_template_drops_them(name, announcement):
    source = announcement + "{% for m in messages %}{{ m.content }}{% endfor %}"
    template = ChatTemplate(GPTQ, Tokenizer(GPTQ), ChatTemplateConfig(), known=ChatFormat({"default": source}, {}))
    found = CallFormat.of(template)
    call = {"function": {"name": "sky", "arguments": ARGUMENTS}}
    (shown,) = found.with_calls_shown([CALLING | {"content": "Wait.", "tool_calls": [call]}])
    assert found.parser is PARSERS[name] and parsed(name, [shown["content"]]) == ("Wait.", [("sky", ARGUMENTS)])


@QUIET_CLIENT
@pytest.mark.slow
def test_a_harmony_call_ends_its_reply_and_can_be_sent_back(tmp_path, monkeypatch):
    folder = save_model(tmp_path, byte_level(), HARMONY, special=HARMONY_TOKENS)
    messages = [
        "<|channel|>analysis<|message|>So",
        "<|channel|>commentary<|message|>Wait.",
        f"<|channel|>commentary {WRITTEN['gpt-oss']}<|call|>more",
    ]
    asked = {"model": "m", "messages": HI, "tools": [{"type": "function", "function": {"name": "sky"}}]}
    with Pipeline(folder, device="cpu") as pipe:
        client = client_of(pipe.serve(port=0, model_name="m"))
        steer(monkeypatch, pipe, scripted(Tokenizer(folder).encode("<|end|><|im_start|>assistant".join(messages))))
        with client.chat.completions.stream(**asked) as stream:
            streamed = stream.get_final_completion()
        for reply in (client.chat.completions.create(**asked), streamed):
            message, (call,) = reply.choices[0].message, reply.choices[0].message.tool_calls
            assert (message.reasoning_content, message.content) == ("So", "Wait.")
            assert (json.loads(call.function.arguments), reply.choices[0].finish_reason) == (ARGUMENTS, "tool_calls")
            result = {"role": "tool", "tool_call_id": call.id, "content": "ok"}
            assert client.chat.completions.create(**asked | {"messages": [*HI, message, result]}, max_tokens=1).choices
