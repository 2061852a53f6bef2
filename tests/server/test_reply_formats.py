"""The calls and reasoning of each family, through each API."""

import io
import json
import re

import anthropic
import jsonschema
import pytest

from firstlight.cli import chat
from firstlight.errors import StartError
from support import checkpoints
from support.chats import ARGUMENTS, CHAT, CLOCK, HELLO, WEATHER, WEATHER_SCHEMA, answer
from support.reply_formats import FAMILIES, TIERED
from support.scripted import scripted, scripted_engine

CALL = ("weather", ARGUMENTS)
NAMED = {"type": "function", "function": {"name": "weather"}}
STRICT = {"type": "function", "function": WEATHER["function"] | {"strict": True}}
FORECAST = {"type": "json_schema", "json_schema": {"name": "w", "schema": WEATHER_SCHEMA}}


@pytest.fixture(scope="module")
def folders(tiny, tmp_path_factory):
    root = tmp_path_factory.mktemp("families")
    return {name: family.write(checkpoints.copy(tiny, root / name)) for name, family in FAMILIES.items()}


@pytest.fixture(scope="module", params=TIERED)
def name(request):
    return request.param


@pytest.fixture(scope="module")
def family(name):
    return FAMILIES[name]


@pytest.fixture(scope="module")
def server(folders, name):
    with scripted(folders[name], max_model_len=2048) as running:
        yield running


def calling(server, family, preamble=True):
    server.say(family.thought + family.preamble * preamble + family.call + family.call_end + "never read", end="")


def prompt_of(server, **body):
    return server.post("/detokenize", {"tokens": server.post("/tokenize", body).json()["tokens"]}).json()["prompt"]


def test_an_ordinary_reply_has_no_markup(server, family):
    server.say(family.answering("Hello <b>."), end="")
    assert answer(server) == {"reasoning": "hm", "content": "Hello <b>.", "calls": [], "finish": "stop"}
    found = answer(server, include_reasoning=False)
    assert (found["reasoning"], found["content"]) == ("", "Hello <b>.")


def test_a_call_after_reasoning_and_text(server, family):
    calling(server, family)
    expected = {"reasoning": "hm", "content": "Looking.", "calls": [CALL], "finish": "tool_calls"}
    assert answer(server, tools=[WEATHER, CLOCK]) == expected
    assert answer(server, tools=[STRICT, CLOCK]) == expected
    refused = answer(server, tools=[WEATHER], tool_choice="none")
    assert (refused["calls"], refused["finish"], "<|" in refused["content"]) == ([], "stop", False)


@pytest.mark.slow
def test_several_calls_and_their_ids(server, family):
    server.say(family.thought + (family.two_calls or family.call) + family.call_end, end="")
    for tools in (
        [WEATHER, CLOCK],
        [STRICT, CLOCK],
        [WEATHER, {**CLOCK, "function": {"name": "clock", "strict": True}}],
    ):
        assert answer(server, tools=tools)["calls"] == [CALL, ("clock", "{}")][: 1 + bool(family.two_calls)]
    for choice in ("auto", NAMED):
        body = {"messages": HELLO, "tools": [WEATHER, CLOCK], "tool_choice": choice, "max_tokens": 400}
        calls = server.post(CHAT, body).json()["choices"][0]["message"]["tool_calls"]
        assert all(re.fullmatch(family.id_pattern, call["id"]) for call in calls)


def test_a_call_cut_short_ends_with_length(server, family):
    calling(server, family, preamble=False)
    before_value = len(server.encode(family.thought + family.call.partition("京")[0]))
    found = answer(server, tools=[WEATHER], max_tokens=before_value)
    assert (found["calls"], found["content"], found["finish"]) == ([("weather", '{"city": "北')], "", "length")
    call = {"id": "1", "type": "function", "function": {"name": "weather", "arguments": found["calls"][0][1]}}
    assert "北" in prompt_of(server, messages=[*HELLO, {"role": "assistant", "tool_calls": [call]}, *HELLO])


def test_a_strict_tool_corrects_a_call_that_the_model_opened(server, family):
    server.say(family.thought + family.call.replace("2", "77") + family.call_end, end="")
    ((_, arguments),) = answer(server, tools=[STRICT, CLOCK], max_tokens=len(server.script))["calls"]
    assert json.loads(arguments) == {"city": "北京", "days": 7}


@pytest.mark.parametrize(("choice", "finish"), [("required", "tool_calls"), (NAMED, "stop")])
def test_forced_calls_follow_their_schema(server, family, choice, finish):
    options = {"tools": [WEATHER], "tool_choice": choice, "parallel_tool_calls": False}
    for script, effort, reasoning in (("", "none", ""), (family.thought + family.call[:14], "high", "hm")):
        server.say(script.replace("<|channel|>com", "<|channel|>commentary"), end="")
        found = answer(server, reasoning_effort=effort, **options)
        ((called, arguments),) = found["calls"]
        jsonschema.validate(json.loads(arguments), WEATHER_SCHEMA)
        assert (called, found["reasoning"], found["content"], found["finish"]) == ("weather", reasoning, "", finish)


def test_a_schema_governs_the_answer_and_leaves_reasoning_and_calls_free(server, family):
    server.say(family.answering(ARGUMENTS + " and more"), end="")
    expected = {"reasoning": "hm", "content": ARGUMENTS, "calls": [], "finish": "stop"}
    assert answer(server, response_format=FORECAST) == expected
    assert answer(server, response_format=FORECAST, tools=[WEATHER]) == expected
    for constraint in ({"regex": "[yn]o"}, {"choice": ["yo", "no"]}, {"grammar": 'root ::= [yn] "o"'}):
        assert answer(server, structured_outputs=constraint)["content"] in ("yo", "no")
    calling(server, family, preamble=False)
    assert answer(server, response_format=FORECAST, tools=[WEATHER])["calls"] == [CALL]


def test_anthropic_tool_loop(server, family):
    messages = anthropic.Anthropic(base_url=server.url, api_key="none", max_retries=0).messages
    ask = {"model": "m", "max_tokens": 300, "tools": [{"name": "weather", "input_schema": WEATHER_SCHEMA}]}
    calling(server, family)
    with messages.stream(messages=HELLO, **ask) as stream:
        streamed = stream.get_final_message()
    for message in (streamed, whole := messages.create(messages=HELLO, **ask)):
        thinking, text, call = message.content
        assert (thinking.thinking, text.text, call.input) == ("hm", "Looking.", json.loads(ARGUMENTS))
        assert message.stop_reason == "tool_use"
        assert re.fullmatch(family.id_pattern, call.id)
    result = {"type": "tool_result", "tool_use_id": call.id, "content": "rain"}
    history = [*HELLO, {"role": "assistant", "content": whole.content}, {"role": "user", "content": [result]}]
    server.say(family.answering("It rains."), end="")
    reply = messages.create(messages=history, **ask)
    assert (reply.content[-1].text, reply.stop_reason) == ("It rains.", "end_turn")


def test_responses_tool_loop(server, family):
    responses = server.client().responses
    ask = {"model": "m", "instructions": "Be brief.", "tools": [{"type": "function", **WEATHER["function"]}]}
    question = [{"role": "developer", "content": "Be kind."}, *HELLO]
    calling(server, family)
    with responses.stream(input=question, **ask) as stream:
        streamed = stream.get_final_response()
    for response in (streamed, whole := responses.create(input=question, **ask)):
        reasoning, _, call = response.output
        assert (reasoning.content[0].text, response.output_text, call.arguments) == ("hm", "Looking.", ARGUMENTS)
        assert 0 < response.usage.output_tokens_details.reasoning_tokens <= len(server.encode(family.thought))
    assert re.fullmatch(family.id_pattern, call.call_id)
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "rain"}
    server.say(family.answering("It rains."), end="")
    assert responses.create(input=[*question, *whole.output, result], **ask).output_text == "It rains."


@pytest.mark.parametrize("text", [None, "Looking."])
def test_the_next_prompt_holds_the_whole_loop(server, name, text):
    calls = [
        {"id": key, "type": "function", "function": {"name": key, "arguments": arguments}}
        for key, arguments in (CALL, ("clock", "{}"))
    ]
    messages = [
        {"role": "system", "content": "Be brief."},
        *HELLO,
        {"role": "system", "content": "Be kind."},
        {"role": "assistant", "content": text, "reasoning": "pondering", "tool_calls": calls},
        {"role": "tool", "tool_call_id": "clock", "content": "noon"},
        {"role": "tool", "tool_call_id": "weather", "content": "rain"},
    ]
    prompt = prompt_of(server, messages=messages)
    for part in ("Be brief.", "Be kind.", "pondering", text or "pondering", "北京", "clock", "noon", "rain"):
        assert part in prompt
    endings = {"xml": "<think>\n", "gemma": "clock=noon<tool_response|>", "harmony": "noon<|end|><|start|>assistant"}
    assert prompt.endswith(endings.get(name, "assistant "))


def test_harmony_effort(folders):
    with scripted(folders["harmony"]) as server:
        for asked, given in (("high", "high"), ("medium", "medium"), ("minimal", "low"), ("none", "low")):
            assert f"Effort {given}." in prompt_of(server, messages=HELLO, reasoning_effort=asked)
        ask = {"messages": HELLO, "output_config": {"effort": "medium"}}
        counted = server.post("/v1/messages/count_tokens", ask).json()["input_tokens"]
        assert counted == len(server.encode(prompt_of(server, messages=HELLO, reasoning_effort="medium")))
        server.say(FAMILIES["harmony"].answering("Hello"), end="")
        found = answer(server, reasoning_effort="none")
        assert (found["reasoning"], found["content"]) == ("", "Hello")
        odd = {"type": "function", "function": {"name": "two words"}}
        assert "cannot call" in server.post(CHAT, {"messages": HELLO, "tools": [odd]}).json()["error"]["message"]


@pytest.mark.parametrize(
    ("which", "tools", "reasoning"),
    [("xml", "qwen3_coder", "qwen3"), ("gemma", "gemma4", "gemma4"), ("harmony", "openai", "openai_gptoss")],
)
def test_flags_name_the_format_where_markers_are_plain_text(tiny, which, tools, reasoning):
    family = FAMILIES[which]
    template = "{% for m in messages %}{{ m.content }}{% endfor %}" + "<think>" * (which == "xml")
    with scripted(tiny, chat_template=template, tool_call_parser=tools, reasoning_parser=reasoning) as server:
        server.say(family.thought + family.call + family.call_end * (which == "gemma"))
        for tool in (WEATHER, STRICT):
            assert answer(server, tools=[tool]) == {
                "reasoning": "hm",
                "content": "",
                "calls": [CALL],
                "finish": "tool_calls",
            }


def test_a_parser_that_cannot_read_harmony_is_refused(folders):
    with (
        pytest.raises(StartError, match="--tool-call-parser hermes"),
        scripted(folders["harmony"], tool_call_parser="hermes"),
    ):
        pass


def test_the_terminal_chat_keeps_reasoning_apart(folders, monkeypatch, capsys):
    with scripted_engine(folders["harmony"], generation_config="vllm") as server:
        server.say(FAMILIES["harmony"].answering("Hello"), end="")
        monkeypatch.setattr("firstlight.startup.start.start", lambda _: server.started)
        monkeypatch.setattr("sys.stdin", io.StringIO("hi\n"))
        capsys.readouterr()
        assert chat.run([str(folders["harmony"])]) == 0
    printed = capsys.readouterr()
    assert (printed.out, "[reasoning] hm" in printed.err) == ("Hello\n", True)


def test_without_a_reasoning_parser_harmony_still_shows_no_markup(folders):
    with scripted(folders["harmony"], reasoning_parser="none") as server:
        server.say(FAMILIES["harmony"].answering("Hello"), end="")
        found = answer(server)
    assert (found["reasoning"], found["content"]) == ("", "hm\nHello")
