"""Tools on a model with no format of its own, allowed and custom tools, strictness, and a request's own template."""

import json
import logging

import pytest
from openai.types.chat import ChatCompletion

from firstlight.console import OnceLog, log
from firstlight.frontend.parsers.custom_input import CustomInput
from support.chats import ARGUMENTS, CHAT, CLOCK, HELLO, WEATHER, WEATHER_SCHEMA, answer, completion, hermes
from support.reply_formats import FAMILIES, TURN
from support.scripted import scripted

CALL = ("weather", ARGUMENTS)
PLAIN = "{% for m in messages %}" + TURN + "{% endfor %}"
OWN_WORDS = "{% if tools %}Write @call and a name: {{ tools }}{% endif %}"
SET = {"type": "object", "properties": {"a\nb": {"type": "array", "uniqueItems": True}}}


@pytest.fixture(scope="module")
def trusting(tiny):
    """Each request chooses its format, by its template."""
    with scripted(tiny, chat_template=PLAIN, trust_request_chat_template=True, max_model_len=2048) as server:
        yield server


@pytest.fixture
def logged(caplog):
    log.addHandler(caplog.handler)
    with caplog.at_level(logging.INFO, log.name):
        yield lambda: [record.getMessage() for record in dict.fromkeys(caplog.records)]
    log.removeHandler(caplog.handler)


def prompt(server, **body):
    response = server.post("/tokenize", {"messages": HELLO} | body)
    assert response.status_code == 200, response.text
    return server.started.intake.tokenizer.decode(response.json()["tokens"])


def allowed(mode, *names):
    tools = [{"type": "function", "function": {"name": name}} for name in names]
    return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": tools}}


def custom(**grammar):
    form = {"type": "grammar", "grammar": grammar} if grammar else {"type": "text"}
    return {"type": "custom", "custom": {"name": "run", "description": "Runs it.", "format": form}}


@pytest.mark.parametrize("template", [None, OWN_WORDS + PLAIN], ids=["no tools", "an unknown format"])
def test_a_loop_in_the_format_that_the_prompt_teaches(trusting, template):
    options = {"tools": [WEATHER, CLOCK], "chat_template": template}
    call = f'{{"name": "weather", "arguments": {ARGUMENTS}}}'
    for said in (call, f"[{call}]", f"\n{call}\n"):
        trusting.say(f"<tool_call>{said}</tool_call>")
        assert answer(trusting, **options) == {"content": "", "reasoning": "", "calls": [CALL], "finish": "tool_calls"}
    message = trusting.post(CHAT, {"messages": HELLO} | options).json()["choices"][0]["message"]
    messages = [*HELLO, message, {"role": "tool", "tool_call_id": message["tool_calls"][0]["id"], "content": "rain"}]
    text = prompt(trusting, messages=messages, **options)
    assert json.dumps(WEATHER["function"]) in text
    assert f"assistant:<tool_call>{call}</tool_call>|user:Result of weather:\nrain" in text
    assert "@call" not in text
    trusting.say('It rains, {"name": "Ada"}.')
    assert answer(trusting, messages=messages, **options)["content"] == 'It rains, {"name": "Ada"}.'
    assert prompt(trusting, tool_choice="none", **options) == "user:hi|"


@pytest.mark.parametrize("between", ["</tool_call>\n<tool_call>", "</tool_call><tool_call>", ", "])
def test_a_taught_model_ends_its_turn_after_its_calls(trusting, between):
    calls = f'{{"name": "weather", "arguments": {ARGUMENTS}}}{between}{{"name": "clock", "arguments": {{}}}}'
    said = f"Looking. <tool_call>{f'[{calls}]' if between == ', ' else calls}</tool_call>\n"
    trusting.say(said + "user: thanks, " * 20)
    options = {"tools": [WEATHER, CLOCK], "max_tokens": len(trusting.encode(said)) + 4}
    expected = {"content": "Looking.", "reasoning": "", "calls": [CALL, ("clock", "{}")], "finish": "tool_calls"}
    assert answer(trusting, **options) == expected
    for changes, calls, finish in (
        ({"parallel_tool_calls": False}, 1, "tool_calls"),
        ({"ignore_eos": True}, 2, "length"),
    ):
        (choice,) = trusting.post(CHAT, {"messages": HELLO} | options | changes).json()["choices"]
        assert (len(choice["message"]["tool_calls"]), choice["finish_reason"]) == (calls, finish)


def test_the_log_says_once_that_a_format_is_taught(trusting, actor, logged, monkeypatch):
    for server in (trusting, actor):
        monkeypatch.setattr(server.started.intake.template, "_log", OnceLog())
    counts = []
    for server, tools in [(actor, [WEATHER]), (trusting, []), (trusting, [WEATHER]), (trusting, [CLOCK])]:
        prompt(server, tools=tools)
        counts.append(sum("taught one in its prompt" in line for line in logged()))
    assert counts == [0, 0, 1, 1]


def test_a_taught_call_is_held_to_its_schema_if_that_is_sound(trusting, logged):
    trusting.say(hermes(arguments='{"city": "x", "days": 77}'))
    assert answer(trusting, tools=[WEATHER], max_tokens=60)["calls"][0] == ("weather", '{"city": "x", "days": 7}')
    faulty = {"type": "function", "function": {"name": "weather", "parameters": {"type": "dict"}}}
    assert answer(trusting, tools=[faulty])["calls"] == [("weather", '{"city": "x", "days": 77}')]
    assert sum("Calls are not held" in line for line in logged()) == 1


def test_templates_that_want_other_variables_or_fail_on_tools(trusting):
    fire = "{{ 'functools[ ' + functions + ' on ' + datetime }}" + PLAIN
    assert '"name": "weather"' in prompt(trusting, chat_template=fire, tools=[WEATHER])
    assigning = "{% for message in messages %}{% set message.role = 'you' %}{% endfor %}" + PLAIN
    refused = trusting.post(CHAT, {"messages": HELLO, "chat_template": assigning})  # as transformers refuses it
    assert (refused.status_code, "non-namespace" in refused.text) == (400, True)
    counting = "{{ tools | length }}" + PLAIN
    assert '"name": "weather"' in prompt(trusting, chat_template=counting, tools=[WEATHER])
    failing = "{# <tool_call> #}{{ raise_exception('No') if tools }}" + PLAIN
    assert '"name": "weather"' in prompt(trusting, chat_template=failing, tools=[WEATHER])


def test_a_requests_template_needs_the_flag(actor, trusting):
    for body in ({"chat_template": PLAIN}, {"chat_template_kwargs": {"chat_template": PLAIN}}):
        response = actor.post(CHAT, {"messages": HELLO} | body)
        assert (response.status_code, "--trust-request-chat-template" in response.text) == (400, True)
    assert prompt(trusting, chat_template="<{{ messages[0].content }}>") == "<hi>"
    assert trusting.post(CHAT, {"messages": HELLO, "chat_template": "{% if %}"}).status_code == 400


@pytest.mark.parametrize(
    ("sign", "call"),
    [
        ("", f'<tool_call>{{"name": "weather", "arguments": {ARGUMENTS}}}</tool_call>'),
        ('{# "parameters": tools #}', f'{{"name": "weather", "parameters": {ARGUMENTS}}}'),
        ("{# a python list of #}", "[weather(city='北京', days=2)]"),
    ],
    ids=["taught", "bare JSON", "bare Python"],
)
def test_a_call_may_stand_in_for_a_structured_answer(trusting, sign, call):
    schema = {"anyOf": [{"type": "array"}, {"type": "object", "required": ["note"]}]}
    options = {"tools": [WEATHER], "chat_template": sign + PLAIN, "guided_json": schema}
    trusting.say(call)
    assert answer(trusting, **options)["calls"] == [CALL]
    for text in (
        json.dumps({"note": [call.replace("<", ""), {"name": "weather"}]}, ensure_ascii=False),
        '[1, "[weather()]"]',
    ):
        trusting.say(text)
        assert answer(trusting, **options) == {"content": text, "reasoning": "", "calls": [], "finish": "stop"}


def test_a_model_that_may_call_or_answer_is_told_the_answers_schema(actor):
    options = {"tools": [WEATHER], "guided_json": {"required": ["note"]}}
    assert 'schema: {"required": ["note"]}' in prompt(actor, **options)
    assert 'schema: {"type": "object"}' in prompt(actor, tools=[WEATHER], response_format={"type": "json_object"})
    for other in ({"tools": None}, {"tool_choice": "none"}, {"tool_choice": "required"}):
        assert "note" not in prompt(actor, **options | other)


@pytest.mark.parametrize("mode", ["auto", "required"])
def test_allowed_tools(actor, mode):
    options = {"tools": [WEATHER, CLOCK], "tool_choice": allowed(mode, "weather"), "reasoning_effort": "none"}
    actor.say(hermes("clock", "{}") if mode == "auto" else '[{"name": "clock", "arguments": {}}]')
    assert [name for name, _ in answer(actor, max_tokens=45, **options)["calls"]] == ["weather"]
    assert prompt(actor, **options) == prompt(actor, **options | {"tool_choice": "auto"})
    actor.say("No.")
    assert (answer(actor, max_tokens=9, **options)["content"] == "No.") == (mode == "auto")
    response = actor.post(CHAT, {"messages": HELLO} | options | {"tool_choice": allowed(mode, "other")})
    assert (response.status_code, "'other', which is not in tools" in response.text) == (400, True)


def custom_input(server, **body):
    body = {"messages": HELLO, "seed": 1, "max_tokens": 120} | body
    response = server.post(CHAT, body)
    assert response.status_code == 200, response.text
    call = ChatCompletion.model_validate(response.json()).choices[0].message.tool_calls[0]
    deltas = [own for chunk in server.events(CHAT, body) for own in chunk["choices"][0]["delta"].get("tool_calls", ())]
    assert "".join(own["custom"]["input"] for own in deltas if own["index"] == 0) == call.custom.input
    assert (call.type, call.custom.name) == ("custom", "run")
    return call.custom.input


def test_custom_tools(actor):
    text = 'print("北\\京")\n'
    actor.say(hermes("run", json.dumps({"input": text}, ensure_ascii=False)))
    assert custom_input(actor, tools=[custom(), WEATHER]) == text
    named = {"tool_choice": {"type": "custom", "custom": {"name": "run"}}, "reasoning_effort": "none"}
    actor.say([])
    assert custom_input(actor, tools=[custom(syntax="regex", definition='a"\n[01]')], **named) in ('a"\n0', 'a"\n1')
    call = {"id": "c", "type": "custom", "custom": {"name": "run", "input": "1 + 1"}}
    history = [*HELLO, {"role": "assistant", "tool_calls": [call]}]
    assert '{"input": "1 + 1"}' in prompt(actor, messages=history, tools=[custom()])
    faulty = {"messages": HELLO, "tools": [custom(syntax="lark", definition="start: nothing")]}
    assert "'nothing' is not defined" in actor.post(CHAT, faulty).json()["error"]["message"]


def test_a_custom_tools_grammar_allows_escapes(actor):
    tool = custom(syntax="lark", definition='start: ("+" /.*/ LF)+\n%import common.LF')
    actor.say(hermes("run", json.dumps({"input": "+café 🙂\n"})))
    assert custom_input(actor, tools=[tool]) == "+café 🙂\n"


def test_a_custom_tools_grammar_holds_bare_text_too(trusting):
    tool = custom(syntax="lark", definition='start: ("+" /[a-z"]+/ LF)~2\n%import common.LF')
    trusting.say('</think><tool_call>\n<function=run>\n<parameter=input>\n+a"\n+b\n\n</parameter>\n</function>\n')
    assert custom_input(trusting, tools=[tool], chat_template=FAMILIES["xml"].template) == '+a"\n+b\n'


def test_a_custom_input_is_the_same_wherever_it_is_cut():
    written = json.dumps({"input": (text := 'a"\\\n🙂é\\u')})
    for cut in range(len(written)):
        reader = CustomInput()
        assert reader.feed(written[:cut]) + reader.feed(written[cut:]) + reader.rest() == text


def test_a_keyword_that_is_not_enforced_is_logged_once_or_refused_if_strict(actor, logged):
    def bodies(strict):
        yield {"response_format": {"type": "json_schema", "json_schema": {"schema": SET, "strict": strict}}}
        yield {"tools": [{"function": {"name": "f", "parameters": SET, "strict": strict}}], "tool_choice": "required"}

    place = 'uniqueItems at "#/properties/a\\nb"'
    for body in [*bodies(False), *bodies(None)]:
        assert actor.post(CHAT, {"messages": HELLO, "max_tokens": 1} | body).status_code == 200
    assert sum(place in line for line in logged()) == 2
    for body in bodies(True):
        assert place in actor.post(CHAT, {"messages": HELLO} | body).json()["error"]["message"]


def test_the_other_spellings_and_switches(actor):
    one = {"type": "object", "properties": {"a": {"const": 1}}, "required": ["a"]}
    actor.say('{"a":1,"b":2}')
    assert completion(actor, structured_outputs={"json": one})[0] == '{"a":1,"b":2}'
    closed = completion(actor, structured_outputs={"json": one, "disable_additional_properties": True})[0]
    assert json.loads(closed) == {"a": 1}
    for kind in ("json_object", "json_schema"):
        assert completion(actor, response_format={"type": kind, "schema": {"const": 7}})[0] == "7"
    actor.say('{ "a": 1}')
    assert completion(actor, guided_json=one, guided_whitespace_pattern="", max_tokens=6)[0] == '{"a":1'
    actor.say("aa")
    assert completion(actor, guided_regex="(?!aa)[ab]{2}")[0] == "ab"


def test_a_structural_tag_in_either_place(actor):
    tag = {"structures": [{"begin": "<f>", "schema": {"const": 7}, "end": "</f>"}], "triggers": ["<f"]}
    actor.say("a <f>8</f> b")
    places = (
        {"response_format": tag | {"type": "structural_tag"}},
        {"structured_outputs": {"structural_tag": json.dumps(tag)}},
    )
    for body in places:
        assert answer(actor, **body)["content"] == completion(actor, **body)[0] == "a <f>7</f> b"


def test_a_structural_tag_may_describe_reasoning_and_calls(actor):
    thought = {"type": "tag", "begin": "<think>", "content": {"type": "any_text"}, "end": "</think>"}
    content = {"type": "json_schema", "json_schema": WEATHER_SCHEMA}
    call = {"type": "tag", "begin": '<tool_call>\n{"name": "weather", "arguments": ', "content": content}
    form = {"type": "sequence", "elements": [thought, call | {"end": "}\n</tool_call>"}]}
    actor.say(f"<think>hm</think>{hermes()}")
    found = answer(actor, tools=[WEATHER], response_format={"type": "structural_tag", "format": form})
    assert found == {"reasoning": "hm", "content": "", "calls": [CALL], "finish": "tool_calls"}


@pytest.mark.slow
@pytest.mark.parametrize(("level", "days"), [("function", 77), ("parameter", 7)])
def test_the_servers_level_of_strictness(tiny, level, days):
    with scripted(tiny, tool_strict_level=level) as server:
        server.say(hermes("weathex", '{"city": "x", "days": 77}'))
        name, arguments = answer(server, tools=[WEATHER], max_tokens=70)["calls"][0]
    assert (name, json.loads(arguments)["days"]) == ("weather", days)
