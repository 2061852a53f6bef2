"""Reply parsers on their own: what they read, and that no cut changes it."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from firstlight.frontend.parsers import harmony
from firstlight.frontend.parsers.formats import HARMONY, TOOL_FORMATS, reply_format
from firstlight.frontend.parsers.reasoning import Reasoning
from firstlight.frontend.parsers.reply import ParserConfig, ReplyParser
from firstlight.frontend.parsers.tools import Tool
from support.reply_formats import FAMILIES

FORMATS = {name: reply_format(family.template, family.template, None, None) for name, family in FAMILIES.items()}
FORMATS |= {name: reply_format("", "", name, "qwen3") for name in ("hermes", "llama3_json")}
SPECIAL = (*harmony.MARKERS, *TOOL_FORMATS["gemma4"].markers, "<|channel>", "<channel|>")
FRAGMENTS = {
    "xml": "<tool_call>,</tool_call>,<function=f>,</function>,<parameter=a>,<parameter=b>,</parameter>,</think>",
    "gemma": '<|tool_call>,<tool_call|>,<|tool_call>call:f{,<|"|>,<|channel>,<channel|>,thought,a:,<|tool_response>',
    "harmony": ",".join([*harmony.MARKERS, "assistant", "analysis", "final", "commentary", " to=functions.f"]),
    "hermes": '<tool_call>,</tool_call>,{"name": "f","arguments":,<think>,</think>',
    "llama3_json": '{"name": "f","parameters":,;,<think>,</think>',
}
PROPERTIES = {"a": {"type": "string"}, "b": {"type": ["integer", "null"]}}
VALUES = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats(allow_nan=False, allow_infinity=False)
    | st.text('a1 \n"\\<{,北'),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["a", "b c"]), inner),
    max_leaves=5,
)


def parse(name, text, properties=PROPERTIES, step=None, state=Reasoning.MAY_OPEN, strict=False, **options):
    """The reply as (kind, text) pairs, and whether its calls are whole."""
    tools = {"f": Tool("f", {"type": "object", "properties": properties, "$defs": {"n": {"type": "number"}}}, strict)}
    parser, step = ReplyParser(ParserConfig(FORMATS[name], state, tools, **options), SPECIAL), step or len(text) or 1
    pieces = [piece for at in range(0, len(text), step) for piece in parser.feed(text[at : at + step], False)]
    joined = []
    for piece in pieces + parser.feed("", True):
        goes_on = joined and joined[-1][0] == piece.kind != "call"
        joined.append((piece.kind, joined.pop()[1] + piece.text if goes_on else piece.text))
    return joined, parser.made_calls


def arguments_of(name, text, properties=PROPERTIES):
    (call, (_, arguments)), whole = parse(name, text, properties)
    assert (call, whole) == (("call", "f"), True)
    assert parse(name, text, properties, step=1)[0] == [call, ("arguments", arguments)]
    return json.loads(arguments)


@pytest.mark.parametrize("name", FORMATS)
@settings(max_examples=150)
@given(data=st.data(), state=st.sampled_from(Reasoning), strict=st.booleans(), step=st.integers(1, 7))
def test_no_cut_changes_what_is_read(name, data, state, strict, step):
    parts = st.sampled_from([*FRAGMENTS[name].split(","), *'\n {}[],"\\<1x'])
    text = FAMILIES[name].call.replace("weather", "f") if name in FAMILIES else ""
    at = data.draw(st.integers(0, len(text)))
    text = text[:at] + "".join(data.draw(st.lists(parts, max_size=16))) + text[at:] * data.draw(st.booleans())
    assert parse(name, text, step=step, state=state, strict=strict) == parse(name, text, state=state, strict=strict)


@pytest.mark.parametrize("name", ["xml", "gemma", "hermes"])
@settings(max_examples=60)
@given(arguments=st.dictionaries(st.sampled_from("abc"), VALUES))
def test_a_written_call_reads_back(name, arguments):
    properties = {key: {"type": "string"} for key, value in arguments.items() if isinstance(value, str)}
    assert arguments_of(name, FORMATS[name].tools.write("f", arguments), properties) == arguments


@pytest.mark.parametrize("name", FAMILIES)
def test_a_call_that_stops_anywhere_gives_the_start_of_its_arguments(name):
    text, properties = FAMILIES[name].call.replace("weather", "f"), {"city": {"type": "string"}}
    for end in range(text.index("北"), len(text) + 1):
        pieces, whole = parse(name, text[:end], properties)
        (call, (kind, arguments)) = pieces
        assert (call, kind, whole) == (("call", "f"), "arguments", arguments.endswith("}"))
        assert '{"city": "北京", "days": 2}'.startswith(arguments)


@pytest.mark.parametrize(
    ("schema", "written", "value"),
    [
        ({"type": "string"}, "12", "12"),
        ({"type": "string"}, "null", "null"),
        ({"type": "string"}, '\n  "a" </parameter> b\n', '\n  "a" </parameter> b\n'),
        ({"type": "string"}, "a</parameter>", "a</parameter>"),
        ({"type": "integer"}, " 12 ", 12),
        ({"type": "integer"}, "a dozen", "a dozen"),
        ({"type": "number"}, "NaN", "NaN"),
        ({"type": "boolean"}, "True", True),
        ({"type": "array"}, '[\n "a\nb"\n]', ["a\nb"]),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "None", None),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "12", "12"),
        ({"oneOf": [{"type": "string"}, {"$ref": "#/$defs/n"}]}, "1.5", 1.5),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"$ref": "#/properties/a"}, "[1]", [1]),
        ({}, "words", "words"),
    ],
)
def test_xml_values_take_their_type_from_the_schema(schema, written, value):
    text = f"<tool_call>\n<function=f>\n<parameter=a>\n{written}\n</parameter>\n</function>\n</tool_call>"
    assert arguments_of("xml", text, {"a": schema}) == {"a": value}


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("xml", "<tool_call><function=f><parameter=a>x</parameter><parameter=b>null</parameter></tool_call>"),
        ("xml", "<tool_call>\n<function=f>\n<parameter=a>\nx\n<parameter=b>\nNone\n</function>\n</tool_call>"),
        ("gemma", '<|tool_call>call:f{ <|"|>a<|"|>: "x", b: None, }<tool_call|>'),
        ("gemma", "<|tool_call>call:f{a:x,b:null<tool_call|>"),
        ("harmony", ' to=functions.f<|channel|>commentary json<|message|>{"a": "x", "b": null}<|call|>'),
        ("harmony", '<|channel|>analysis to=f<|constrain|>json<|message|>{"a": "x", "b": null}'),
    ],
)
def test_other_spellings_of_a_call(name, text):
    assert arguments_of(name, text) == {"a": "x", "b": None}


@pytest.mark.parametrize("name", ["xml", "gemma"])
def test_parallel_calls(name):
    text, one = "\n".join([FORMATS[name].tools.write("f", {})] * 2), [("call", "f"), ("arguments", "{}")]
    assert parse(name, text) == (one * 2, True)
    assert parse(name, text, parallel=False) == (one, True)


@pytest.mark.parametrize(
    ("name", "text", "content"),
    [
        ("xml", "Write <tool_call> and then <function=f>.", None),
        ("xml", "<tool_call>\n<function=\n", None),
        ("gemma", "Write call:f{a:1} <|tool", None),
        ("gemma", 'See <|tool_call>call me<|"|><tool_call|><channel|>.', "See call me."),
        ("harmony", " plain to=functions.f {}", None),
        ("harmony", "<|channel|>final Hello<|return|>", "Hello"),
        ("harmony", "<|channel|>commentary<|message|>a<|end|><|start|>assistant<|channel|>final<|message|>b", "a\nb"),
    ],
)
def test_text_that_is_no_call(name, text, content):
    assert parse(name, text) == ([("content", content or text)], False)


def test_harmony_never_shows_a_header_that_was_cut_short():
    text = FAMILIES["harmony"].thought + FAMILIES["harmony"].call.partition("{")[0][:-1]
    for end in range(len("<|channel|>analysis<|message|>hm<|end|>"), len(text)):
        assert parse("harmony", text[:end]) == ([("reasoning", "hm")], False)


def test_gemma_may_reason_again_after_the_prompt_closed_its_channel():
    expected = [("content", "a"), ("reasoning", "hm"), ("content", "b")]
    assert parse("gemma", "a<|channel>thought\nhm<channel|>b", state=Reasoning.OFF)[0] == expected


@pytest.mark.parametrize(
    ("name", "prompt", "state"),
    [
        ("gemma", "<tool_response|>", Reasoning.MAY_OPEN),
        ("gemma", "<tool_response|><|channel>thought\n", Reasoning.OPEN),
        ("gemma", "<|channel>thought\n<channel|>", Reasoning.OFF),
        ("harmony", "<|start|>user<|message|>hi<|end|><|start|>assistant", Reasoning.MAY_OPEN),
        ("harmony", "<|start|>assistant<|channel|>final<|message|>Well", Reasoning.OFF),
    ],
)
def test_the_prompt_says_where_the_reply_starts(name, prompt, state):
    assert ParserConfig.after(prompt, FORMATS[name]).reasoning is state


def test_formats_are_found_from_templates():
    assert [FORMATS[name].tools for name in FAMILIES] == [TOOL_FORMATS["qwen3_xml"], TOOL_FORMATS["gemma4"], HARMONY]
    assert reply_format("", "<tool_call>f<arg_key>", None, None).tools is None
