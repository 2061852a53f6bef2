"""Tool calls and reasoning."""

import json

import jsonschema
import pytest

from support.chats import ARGUMENTS, CHAT, CLOCK, HELLO, WEATHER, WEATHER_SCHEMA, answer, hermes
from support.reply_formats import HARD_TEMPLATES
from support.scripted import scripted

CALL = ("weather", ARGUMENTS)
NAMED = {"type": "function", "function": {"name": "weather"}}
PLAIN_TEMPLATE = "{% for message in messages %}{{ message.role }}: {{ message.content }}\n{% endfor %}"
LLAMA_TEMPLATE = (
    '{% if tools %}Answer as {"name": f, "parameters": p}: {{ tools | tojson }}{% endif %}' + PLAIN_TEMPLATE
)


def test_parallel_calls_after_reasoning_and_text(actor):
    actor.say(f"<think>\nhm\n</think>\n\nLet me look.\n{hermes()}\n{hermes('clock', '{}')}")
    expected = {"reasoning": "hm", "content": "Let me look.", "calls": [CALL, ("clock", "{}")], "finish": "tool_calls"}
    assert answer(actor, tools=[WEATHER, CLOCK]) == expected
    assert answer(actor, tools=[WEATHER, CLOCK], parallel_tool_calls=False)["calls"] == [CALL]
    assert answer(actor, tools=[WEATHER, CLOCK], tool_choice="none")["calls"] == []


@pytest.mark.slow
def test_a_call_cut_in_two_anywhere(actor):
    for cut in range(len(actor.encode(hermes()))):
        actor.say(hermes(), {cut})
        assert answer(actor, tools=[WEATHER])["calls"] == [CALL]


@pytest.mark.parametrize(
    ("choice", "script", "cut"),
    [("auto", hermes(), 45), ("required", f'[{{"name": "weather", "arguments": {ARGUMENTS}}}]', 45), (NAMED, "{", 9)],
)
def test_a_call_cut_short_ends_with_length(actor, choice, script, cut):
    actor.say(script)
    assert answer(actor, tools=[WEATHER], tool_choice=choice, max_tokens=cut)["finish"] == "length"


@pytest.mark.parametrize("template", [None, PLAIN_TEMPLATE])
def test_forced_calls_follow_their_schema_on_any_model(tiny, template):
    with scripted(tiny, chat_template=template) as server:
        for seed in range(4):
            options = {"tools": [WEATHER], "seed": seed, "parallel_tool_calls": False, "reasoning_effort": "none"}
            for choice, finish in (("required", "tool_calls"), (NAMED, "stop")):
                found = answer(server, tool_choice=choice, **options)
                ((name, arguments),) = found["calls"]
                jsonschema.validate(json.loads(arguments), WEATHER_SCHEMA)
                assert (name, found["content"], found["finish"]) == ("weather", "", finish)
        server.say(hermes().replace("\n", ""))
        assert answer(server, tools=[WEATHER])["calls"] == [CALL]


def test_a_strict_tool_corrects_a_call_that_the_model_opened(actor):
    actor.say(hermes(arguments='{"city": "x", "days": 77}'))
    strict = {"type": "function", "function": WEATHER["function"] | {"strict": True}}
    assert answer(actor, tools=[strict], max_tokens=60)["calls"][0] == ("weather", '{"city": "x", "days": 7}')


@pytest.mark.parametrize("settings", [{"chat_template": LLAMA_TEMPLATE}, {"tool_call_parser": "llama3_json"}])
def test_llama_calls(tiny, settings):
    with scripted(tiny, **settings) as server:
        server.say(f'{{"name": "weather", "parameters": {ARGUMENTS}}}; {{"name": "clock", "parameters": {{}}}}')
        assert answer(server, tools=[WEATHER, CLOCK])["calls"] == [CALL, ("clock", "{}")]
        server.say('Like {"name": "Ada"}.')
        found = answer(server, tools=[WEATHER])
        assert (found["content"], found["calls"], found["finish"]) == ('Like {"name": "Ada"}.', [], "stop")


def test_a_schema_governs_the_answer_and_not_the_reasoning(actor):
    form = {"type": "json_schema", "json_schema": {"name": "w", "schema": WEATHER_SCHEMA}}
    actor.say(f"<think>free text</think>{ARGUMENTS}")
    found = answer(actor, response_format=form)
    assert (found["reasoning"], found["content"]) == ("free text", ARGUMENTS)
    actor.say(ARGUMENTS)
    found = answer(actor, response_format=form, chat_template_kwargs={"enable_thinking": False})
    assert (found["reasoning"], found["content"]) == ("", ARGUMENTS)


@pytest.mark.parametrize(("parser", "expected"), [(None, ("hm", "yes")), ("none", ("", "hm</think>yes"))])
def test_a_template_that_opens_the_reasoning(tiny, parser, expected):
    with scripted(tiny, chat_template=PLAIN_TEMPLATE + "<think>\n", reasoning_parser=parser) as server:
        server.say("hm</think>yes")
        found = answer(server)
    assert (found["reasoning"], found["content"]) == expected


@pytest.mark.slow
def test_bare_python_calls_and_brackets_in_text(tiny):
    strict = {"type": "function", "function": WEATHER["function"] | {"strict": True}}
    with scripted(tiny, chat_template=PLAIN_TEMPLATE, tool_call_parser="llama4_pythonic") as server:
        server.say("See [1], [ a ] and [weather].")
        assert answer(server, tools=[strict])["content"] == "See [1], [ a ] and [weather]."
        server.say("[clock(a=(1, ')')), weather(city='北京', days=77)]")
        calls = answer(server, tools=[strict, CLOCK], max_tokens=len(server.script) - 1)["calls"]
    assert calls[0] == ("clock", '{"a": [1, ")"]}')
    assert calls[1] == ("weather", ARGUMENTS.replace("2", "7"))


@pytest.mark.slow
def test_a_required_call_goes_back_into_a_template_that_checks_its_id(tiny):
    with scripted(tiny, chat_template="{# [TOOL_CALLS] #}" + HARD_TEMPLATES["short_ids"]) as server:
        server.say(f'[{{"name": "weather", "arguments": {ARGUMENTS}}}]')
        body = {"messages": HELLO, "tools": [WEATHER], "tool_choice": "required"}
        message = server.post(CHAT, body).json()["choices"][0]["message"]
        call_id = message["tool_calls"][0]["id"]
        messages = [*HELLO, message, {"role": "tool", "tool_call_id": call_id, "content": "rain"}]
        tokens = server.post("/tokenize", {"messages": messages}).json()["tokens"]
        assert server.post("/detokenize", {"tokens": tokens}).json()["prompt"].count(f"#{call_id} ") == 2
