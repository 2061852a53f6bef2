"""The Messages API as agents use it, through the official client with strict validation."""

import base64
import json
import re
import typing

import anthropic
import pytest
from anthropic.types.beta import BetaToolUnionParam

from firstlight.console import OnceLog
from firstlight.server.openai import translation
from support.agents import in_order, message, strict_anthropic, strict_openai, watched
from support.chats import CHAT, HELLO, WEATHER_SCHEMA, hermes

WEATHER = {"name": "weather", "input_schema": WEATHER_SCHEMA}
DEFERRED = WEATHER | {"defer_loading": True}
CLOCK = {"name": "clock", "input_schema": {"type": "object"}}
WEB = {"type": "web_search_20250305", "name": "web_search"}
CALL = {"type": "tool_use", "id": "1", "name": "clock", "input": {}}
SYSTEM_FIRST = (
    "{% for m in messages %}{% if m.role == 'system' and not loop.first %}{{ raise_exception('Too late.') }}{% endif %}"
    "[{{ m.role }}]{{ m.reasoning }}{{ m.content }}{% endfor %}[assistant]"
)
ALTERNATING = (  # Mistral's rule, which passes over calls and results
    "{% for m in messages if m.role in ('user', 'assistant') and not m.tool_calls %}"
    "{% if (m.role == 'user') != (loop.index is odd) %}{{ raise_exception('Roles must alternate.') }}{% endif %}"
    "{% endfor %}{% for m in messages %}[{{ m.role }}]{{ m.content }}"
    "{% for call in m.tool_calls %}{{ call.function | tojson }}{% endfor %}{% endfor %}"
)


def text(words):
    return {"type": "text", "text": words}


def turn(role, *blocks):
    return {"role": role, "content": [text(block) if isinstance(block, str) else block for block in blocks]}


def result(*blocks, **fields):
    return turn("user", {"type": "tool_result", "tool_use_id": "1", "content": list(blocks)} | fields)


def change(kind, name="weather"):
    return turn("system", {"type": f"tool_{kind}", "tool": {"type": "tool_reference", "name": name}})


@pytest.fixture(scope="module")
def server(tiny):
    with watched(tiny) as running:
        yield running


@pytest.fixture(scope="module")
def messages(server):
    return strict_anthropic(server).beta.messages


@pytest.fixture
def prompt(server, messages):
    def of(*turns, **ask):
        messages.create(model="m", max_tokens=1, messages=[*HELLO, *turns], **ask)
        return server.prompt

    return of


def test_the_billing_header_never_reaches_the_model(prompt):
    def header(value):
        return f"x-anthropic-billing-header: cc_version=2.1; cch={value};"

    plain = prompt(system="Be brief.")
    assert prompt(system=[text(header(1)), text("Be brief.")]) == plain
    assert prompt(turn("system", header(2)), system=f"{header(3)}\nBe brief.") == plain
    assert header(4) in prompt(turn("user", header(4)))


def test_usage_adds_up_and_a_salt_parts_the_cache(server, messages):
    ask = {"model": "m", "system": "Shut the door. " * 9, "messages": HELLO}

    def counts(salt, most=1):
        usage = messages.create(**ask, max_tokens=most, extra_body={"cache_salt": salt}).usage
        own = usage.input_tokens, usage.cache_read_input_tokens, usage.cache_creation_input_tokens
        assert sum(own) == messages.count_tokens(**ask).input_tokens
        return own

    rest, read, written = counts("a", most=0)
    assert read == 0 < rest <= 16 < written
    assert (counts("a"), counts("b")) == ((rest, written, 0), (rest, 0, written))
    server.say("never said")
    warmed = message(messages, max_tokens=0)
    assert (warmed.content, warmed.stop_reason, warmed.usage.output_tokens) == ([], "max_tokens", 0)


def test_max_tokens_is_cut_to_fit_and_a_long_prompt_is_refused_in_anthropics_words(server, messages):
    server.say("~" * 200)
    reply = message(messages, max_tokens=64_000, messages=[turn("user", "~" * 2012)], timeout=60)
    assert (reply.stop_reason, reply.usage.output_tokens) == ("max_tokens", 2048 - len(server.request.prompt.tokens))
    for length in (2100, 40_000):
        with pytest.raises(anthropic.BadRequestError) as caught:
            messages.create(model="m", max_tokens=9, messages=[turn("user", "~" * length)])
        found = re.match(r"prompt is too long: (\d+) tokens > 2047 maximum", caught.value.body["error"]["message"])
        assert 2100 < int(found[1]) < length + 50


def test_deferred_tools_wait_until_they_are_found_or_added(server, messages, prompt):
    both, tools = prompt(tools=[CLOCK, WEATHER]), [CLOCK, DEFERRED]
    assert prompt(tools=tools) == prompt(change("removal"), tools=[CLOCK, WEATHER]) == prompt(tools=[CLOCK]) != both
    assert prompt(change("addition"), tools=tools) == prompt(change("removal"), change("addition"), tools=tools) == both
    defined = turn("system", {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": WEATHER}})
    assert prompt(defined, tools=[CLOCK]) == both
    assert prompt(tools=[{"type": "tool_search_tool_bm25_20251119", "name": "tool_search_tool_bm25"}, *tools]) == both
    found = turn("assistant", CALL), result({"type": "tool_reference", "tool_name": "weather"})
    in_order(prompt(*found, tools=tools), '"weather"', "weather is now available")
    server.say(hermes())
    reply = message(messages, tools=tools, messages=[*HELLO, *found])
    assert (reply.stop_reason, reply.content[0].name) == ("tool_use", "weather")


def test_every_tool_type_of_the_sdk_is_offered_or_logged(messages, caplog, monkeypatch):
    monkeypatch.setattr(translation, "_once", OnceLog())
    bare, offered = messages.count_tokens(model="m", messages=HELLO).input_tokens, set()
    for member in typing.get_args(BetaToolUnionParam)[1:]:
        for kind in re.findall(r"'(\w+)'", str(typing.get_type_hints(member)["type"])):
            if (
                messages.count_tokens(model="m", messages=HELLO, tools=[{"type": kind, "name": "a"}]).input_tokens
                > bare
            ):
                offered.add(kind.rpartition("_")[0])
            else:
                assert caplog.text.count(repr(kind)) == 1
    assert offered == {"bash", "text_editor", "memory"}


def test_a_built_in_tool_is_described_and_called(server, messages):
    server.say(hermes("bash", '{"command": "ls"}'))
    tools = [WEB, {"type": "bash_20250124", "name": "bash", "input_examples": [{"command": "pwd"}]}]
    (call,) = message(messages, tools=tools).content
    assert (call.type, call.name, call.input) == ("tool_use", "bash", {"command": "ls"})
    in_order(server.prompt, '"bash"', "pwd", '"restart"')


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ('{"text": "a\nb"}', {"text": "a\nb"}),
        *((wrong, {"INVALID_JSON": wrong}) for wrong in ('{"a": 1,}', '{"a": NaN}', '{"a": "\\ud800"}', "[1]")),
    ],
)
def test_a_calls_input_is_an_object_whatever_the_model_wrote(server, messages, arguments, expected):
    server.say(hermes("clock", arguments))
    assert message(messages, tools=[CLOCK]).content[0].input == expected


def test_a_calls_input_is_streamed_as_written_only_if_its_tool_asks(server, messages):
    def pieces(**tool):
        events = messages.create(model="m", max_tokens=99, messages=HELLO, tools=[WEATHER | tool], stream=True)
        return [own for event in events if event.type == "content_block_delta" and (own := event.delta.partial_json)]

    server.say(hermes())
    eager = pieces(eager_input_streaming=True)
    assert (len(eager) > 1, pieces()) == (True, ["".join(eager)])
    assert json.loads("".join(eager)) == {"city": "北京", "days": 2}
    cut = message(messages, tools=[WEATHER], max_tokens=len(server.script) - 8)
    assert (cut.stop_reason, cut.content[0].input) == ("max_tokens", {})


def test_an_empty_reply_has_an_empty_text(server, messages):
    server.say("")
    assert [block.text for block in message(messages).content] == [""]


def test_a_last_turn_is_continued_unless_it_has_calls(prompt):
    assert prompt(turn("assistant", "So")).endswith("assistant\nSo")
    in_order(prompt(turn("assistant", "So", CALL)), "So", '"clock"', "assistant\n")


def test_documents_and_search_results_are_read(prompt):
    def document(**source):
        return {"type": "document", "source": source, "title": "Notes", "context": None, "citations": {"enabled": True}}

    found = {"type": "search_result", "source": "wiki", "title": "Owls", "content": [text("They hoot.")]}
    encoded = base64.b64encode("Café\r\n".encode("utf-16")).decode()
    blocks = (
        document(type="text", media_type="text/plain", data="Grass is green."),
        document(type="content", content=[text("One."), text("Two.")]),
        document(type="base64", media_type="text/plain", data=encoded),
        found,
    )
    shown = "title: Notes\nGrass is green.", "One.\nTwo.", "Café\n", "title: Owls\nsource: wiki\nThey hoot."
    in_order(prompt(turn("user", *blocks)), *shown)
    in_order(prompt(turn("assistant", CALL), result(*blocks, is_error=True)), "tool\nError:", *shown)


def test_a_hosted_tools_past_work_becomes_a_call_and_its_result(prompt):
    page = {"type": "web_search_result", "url": "u", "title": "Owls at night", "encrypted_content": "SECRET"}
    run = {"type": "bash_code_execution_result", "stdout": "a.py", "stderr": "", "return_code": 0, "content": []}
    earlier = turn(
        "assistant",
        {"type": "redacted_thinking", "data": "SECRET"},
        "Searching.",
        {"type": "server_tool_use", "id": "s", "name": "web_search", "input": {"query": "owls"}},
        {"type": "web_search_tool_result", "tool_use_id": "s", "content": [page]},
        {"type": "server_tool_use", "id": "b", "name": "bash_code_execution", "input": {"command": "ls"}},
        {"type": "bash_code_execution_tool_result", "tool_use_id": "b", "content": run},
        {"type": "mcp_tool_use", "id": "m", "name": "ask", "server_name": "n", "input": {}},
        {"type": "mcp_tool_result", "tool_use_id": "m", "content": [text("forty-two")]},
        text("They hoot.") | {"citations": [{"type": "web_search_result_location"}]},
    )
    shown = prompt(earlier, *HELLO)
    search = '{"name": "web_search", "arguments": {"query": "owls"}}'
    in_order(shown, "Searching.", search, "tool\n", "Owls at night", "a.py", "forty-two", "They hoot.")
    assert "SECRET" not in shown


def test_omitted_thinking_returns_in_its_signature(server, messages, prompt):
    server.say(f"<think>ponder</think>{hermes()}")
    ask = {"tools": [WEATHER], "thinking": {"type": "adaptive", "display": "omitted"}}
    whole = message(messages, **ask)
    with messages.stream(model="m", max_tokens=200, messages=HELLO, **ask) as stream:
        streamed = stream.get_final_message()
    assert whole.usage.output_tokens_details.thinking_tokens == len(server.encode("ponder"))
    for reply in (whole, streamed):
        assert reply.content[0].thinking == ""
        assert "ponder" in prompt({"role": "assistant", "content": reply.content}, result(text("rain")))


def test_a_thinking_budget_ends_the_thinking(server, messages):
    server.say("<think>" + "~" * 60 + "</think>Yes.")
    reply = message(messages, max_tokens=40, thinking={"type": "enabled", "budget_tokens": 10}, extra_body={"seed": 1})
    assert 0 < len(reply.content[0].thinking) <= 10


def test_thinking_is_cleared_as_asked(prompt):
    turns = []
    for thought in ("first", "second"):
        turns += [turn("assistant", {"type": "thinking", "thinking": thought, "signature": "s"}, CALL), result()]

    def kept(**edit):
        edits = [{"type": "clear_thinking_20251015"} | edit, {"type": "clear_tool_uses_20250919"}]
        return re.findall("first|second", prompt(*turns, context_management={"edits": edits}))

    assert kept(keep="all") == kept(keep={"type": "thinking_turns", "value": 2}) == ["first", "second"]
    assert kept() == ["second"]


def test_a_compaction_block_replaces_what_came_before(prompt):
    def compacted(summary):
        return prompt(
            turn("assistant", {"type": "compaction", "content": summary}, "On."), turn("user", "Go"), system="S."
        )

    in_order(compacted("We met."), "S.", "We met.", "On.", "Go")
    assert ("\nhi<" in compacted("We met."), "\nhi<" in compacted(None)) == (False, True)


def test_system_turns_stay_in_place_until_they_are_cleared(prompt):
    note = turn("system", "Mind the gap.")
    later = turn("assistant", "Yes."), turn("user", "Go")
    in_order(prompt(note, *later), "hi", "system\nMind the gap.", "Yes.")
    fleeting = note | {"clear_at": "next_user_message"}
    assert (prompt(fleeting), prompt(fleeting, *later)) == (prompt(note), prompt(*later))


def test_a_late_system_turn_keeps_the_prefix_where_the_template_takes_only_a_first(tiny):
    with watched(tiny, chat_template=SYSTEM_FIRST) as server:
        turns = [{"role": role, "content": words} for role, words in map(str.split, ("system A", "user B", "system C"))]
        messages, responses = strict_anthropic(server).messages, strict_openai(server).responses
        messages.create(model="m", max_tokens=1, messages=turns)
        assert (first := server.prompt) == "[system]A[user]B\n<system>\nC\n</system>[assistant]"
        turns += [
            {"role": role, "content": words} for role, words in map(str.split, ("assistant D", "system E", "user F"))
        ]
        responses.create(model="m", max_output_tokens=1, input=turns)
        assert server.prompt == f"{first}D[user]<system>\nE\n</system>\nF[assistant]"

        turns.insert(3, {"type": "reasoning", "content": [{"type": "reasoning_text", "text": "hm"}]})
        for context, shown in (("all_turns", True), ("current_turn", False)):
            responses.create(model="m", max_output_tokens=1, input=turns, reasoning={"context": context})
            assert ("hm" in server.prompt) == shown


def test_inputs_in_a_row_are_joined_only_where_the_template_demands_it(tiny, prompt):
    turns = [turn("user", "B"), turn("assistant", CALL), turn("user", *result(text("C"))["content"], "D")]
    in_order(prompt(*turns), "user\nhi<", "user\nB<", "tool\nC<", "user\nD<")
    with watched(tiny, chat_template=ALTERNATING) as server:
        strict_anthropic(server).messages.create(model="m", max_tokens=1, messages=[*HELLO, *turns])
        in_order(server.prompt, "[user]hi\nB[assistant]", "[tool]C\n<user>\nD\n</user>")
        strict_openai(server).responses.create(model="m", max_output_tokens=1, input=HELLO * 3)
        assert server.prompt == "[user]hi\nhi\nhi"


@pytest.mark.slow
def test_no_effort_reaches_the_template_when_thinking_is_off(tiny):
    with watched(tiny, chat_template="{{ messages[0].content }} {{ reasoning_effort }}") as server:
        for kind, shown in (("adaptive", "hi high"), ("disabled", "hi ")):
            ask = {"thinking": {"type": kind}, "output_config": {"effort": "high"}}
            strict_anthropic(server).messages.create(model="m", max_tokens=1, messages=HELLO, **ask)
            assert server.prompt == shown


def test_chat_takes_the_parts_that_agents_send(server):
    file = {"type": "file", "file": {"filename": "a.txt", "file_data": base64.b64encode(b"Owls hoot.").decode()}}
    thought = {"type": "thinking", "thinking": "ponder"}
    turns = [
        turn("user", file),
        turn("assistant", thought, "So."),
        turn("tool", {"type": "tool_reference", "name": "w"}),
    ]
    turns[1]["tool_calls"] = [{"id": "1", "type": "custom", "custom": {"name": "find", "input": "owls"}}]
    assert server.post(CHAT, {"messages": turns, "max_tokens": 1}).status_code == 200
    call = '{"name": "find", "arguments": {"input": "owls"}}'
    in_order(server.prompt, "a.txt", "Owls hoot.", "ponder", "So.", call, "w is now available")


def asking(*blocks):
    return {"messages": [turn("user", *blocks)]}


def editing(kind, **trigger):
    turns = [*HELLO, *[turn("assistant", CALL), result()] * 2]
    return {"messages": turns, "context_management": {"edits": [{"type": kind, "trigger": trigger}]}}


@pytest.mark.parametrize(
    ("ask", "words"),
    [
        (asking({"type": "document", "source": {"type": "base64", "data": "JVBERi0xLjc="}}), "content[0] is a PDF"),
        (asking({"type": "document", "source": {"type": "url", "url": "a.pdf"}}), "PDF"),
        (asking({"type": "image", "source": {"type": "file", "file_id": "f"}}), "uploaded file"),
        (asking({"type": "image"}), "needs a source"),
        (asking("a", {"type": "container_upload", "file_id": "f"}), "content[1] has the type 'container_upload'"),
        (asking({"type": "text", "text": 3}), "messages[0].content[0].text"),
        (asking(CALL), "assistant turn"),
        (asking(*change("addition")["content"]), "role is system"),
        ({"messages": [*HELLO, change("addition")]}, "'weather', which is not in tools"),
        ({"tools": [{"name": "a"}]}, "input_schema"),
        ({"tools": [{"type": "teleport_1", "name": "a"}]}, "'teleport_1'"),
        ({"tools": [CLOCK, CLOCK]}, "'clock'"),
        ({"tools": [WEB, CLOCK], "tool_choice": {"type": "tool", "name": "web_search"}}, "'web_search', which this"),
        ({"tools": [WEB], "tool_choice": {"type": "any"}}, "'web_search', which this"),
        (editing("clear_tool_uses_20250919", type="tool_uses", value=1), "clear_tool_uses past 1 tool uses"),
        (editing("compact_20260112", type="input_tokens", value=9), "compact past 9 tokens"),
        ({"max_tokens": -1}, "max_tokens"),
        ({"stop_sequences": [""]}, "stop_sequences must"),
        ({"thinking": {"type": "enabled", "budget_tokens": -5}}, "thinking.budget_tokens must"),
        ({"stop_sequences": ["a"], "extra_body": {"stop": ["b"]}}, "stop conflicts"),
        ({"extra_body": {"cache_salt": ""}}, "cache_salt"),
        ({"tools": [CLOCK], "tool_choice": {"type": "tool", "name": None}}, "needs a name"),
        (asking({"type": "text", "content": "a"}), "content[0] is a text block, and needs the field text"),
        ({"messages": [*HELLO, turn("assistant") | {"tool_calls": [{}]}]}, "messages[1].tool_calls belongs to chat"),
    ],
)
def test_what_cannot_be_done_is_refused_by_name(messages, ask, words):
    with pytest.raises(anthropic.BadRequestError) as caught:
        messages.create(**{"model": "m", "max_tokens": 1, "messages": HELLO} | ask)
    assert words in caught.value.body["error"]["message"]
