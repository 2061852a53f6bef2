"""The Responses API as agents use it, through the official client with strict validation."""

import base64
import json
import typing

import openai
import pytest
from openai.types.responses import ResponseInputItemParam, ToolParam

from firstlight.console import OnceLog
from firstlight.server.openai import translation
from support.agents import in_order, respond, shown, strict_openai, watched
from support.chats import ARGUMENTS, HELLO, WEATHER, hermes

FUNCTION = {"type": "function", **WEATHER["function"]}
CLOCK = {"type": "function", "name": "clock"}
SKY = {"type": "namespace", "name": "sky", "description": "About the sky.", "tools": [FUNCTION]}
SEARCH = {"type": "tool_search", "execution": "client"}
LOGPROBS = ["message.output_text.logprobs"]
HOSTED_TOOLS = [
    {"type": "web_search"},
    {"type": "web_search_preview"},
    {"type": "file_search", "vector_store_ids": ["v"]},
    {"type": "code_interpreter", "container": {"type": "auto"}},
    {"type": "image_generation"},
    {"type": "mcp", "server_label": "s"},
    {"type": "computer"},
    {"type": "computer_use_preview", "display_width": 1, "display_height": 1, "environment": "linux"},
    {"type": "clock"},
    {"type": "video_read", "execution": "server"},
    {"type": "programmatic_tool_calling"},
    {"type": "tool_search"},
    {"type": "shell", "environment": {"type": "container_auto"}},
]


@pytest.fixture(scope="module")
def server(tiny):
    with watched(tiny) as running:
        yield running


@pytest.fixture(scope="module")
def responses(server):
    return strict_openai(server).responses


@pytest.fixture
def prompt(server, responses):
    def of(items=HELLO, **ask):
        responses.create(model="m", input=items, **{"max_output_tokens": 1} | ask)
        return server.prompt

    return of


def refusal(responses, **ask):
    with pytest.raises(openai.BadRequestError) as caught:
        responses.create(**{"model": "m", "input": "hi", "max_output_tokens": 1} | ask)
    return caught.value.param, caught.value.body["message"]


def type_names(union):
    def literals(hint):
        return [hint] if isinstance(hint, str) else [name for own in typing.get_args(hint) for name in literals(own)]

    return {name for member in typing.get_args(union) for name in literals(typing.get_type_hints(member)["type"])}


def test_hosted_tools_are_left_out_and_logged_once(prompt, caplog, monkeypatch):
    monkeypatch.setattr(translation, "_once", OnceLog())
    for _ in range(2):
        assert prompt(tools=[*HOSTED_TOOLS, FUNCTION]) == prompt(tools=[FUNCTION])
    assert all(caplog.text.count(f"type {tool['type']!r}") == 1 for tool in HOSTED_TOOLS)


def test_every_tool_type_of_the_sdk_is_taken(responses):
    for kind in type_names(ToolParam):
        assert responses.input_tokens.count(input="hi", tools=[{"type": kind, "name": "a"}]).input_tokens > 0


def test_a_call_in_a_namespace_comes_back_with_it(server, responses, prompt):
    server.say(hermes("sky__weather"))
    (call,) = respond(responses, tools=[SKY, FUNCTION]).output
    assert (call.type, call.namespace, call.name, call.arguments) == ("function_call", "sky", "weather", ARGUMENTS)
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "rain"}
    in_order(prompt([*HELLO, call, result], tools=[SKY]), "About the sky.", shown(hermes("sky__weather")), "rain")
    server.say(ARGUMENTS)
    (call,) = respond(responses, tools=[SKY, CLOCK], tool_choice={"type": "function", "name": "weather"}).output
    assert (call.namespace, call.name, call.status) == ("sky", "weather", "completed")


def test_a_custom_tool_takes_plain_text(server, responses, prompt):
    text = 'say "北京"\n\tand go'
    tools = [{"type": "namespace", "name": "files", "description": "", "tools": [{"type": "custom", "name": "patch"}]}]
    server.say(written := hermes("files__patch", json.dumps({"input": text}, ensure_ascii=False)))
    (call,) = respond(responses, tools=tools).output
    assert (call.type, call.namespace, call.name, call.input) == ("custom_tool_call", "files", "patch", text)
    result = {
        "type": "custom_tool_call_output",
        "call_id": call.call_id,
        "output": [{"type": "input_text", "text": "ok"}],
    }
    in_order(prompt([*HELLO, call, result], tools=tools), shown(written), "ok")


@pytest.mark.parametrize(("syntax", "definition"), [("regex", "go (up|down)"), ("lark", 'start: "go " ("up"|"down")')])
def test_a_custom_tool_follows_its_grammar(server, responses, syntax, definition):
    tool = {"type": "custom", "name": "move", "format": {"type": "grammar", "syntax": syntax, "definition": definition}}
    server.say('{"input": "go dancing"}')
    (call,) = respond(responses, tools=[tool], tool_choice={"type": "custom", "name": "move"}, temperature=0).output
    assert (call.type, call.input) == ("custom_tool_call", "go down")


@pytest.mark.parametrize(
    ("tool", "arguments", "field", "result"),
    [
        (
            {"type": "shell", "environment": {"type": "local"}},
            {"commands": ["ls"]},
            "action",
            {"output": [{"stdout": "a.py", "stderr": "", "outcome": {"type": "exit", "exit_code": 0}}]},
        ),
        ({"type": "local_shell"}, {"command": ["ls", "-l"]}, "action", {"output": "a.py"}),
        (
            {"type": "apply_patch"},
            {"type": "create_file", "path": "a", "diff": "+b\n"},
            "operation",
            {"status": "failed", "output": "a.py"},
        ),
    ],
)
def test_a_call_of_a_local_tool_has_its_own_item(server, responses, prompt, tool, arguments, field, result):
    kind = tool["type"]
    server.say(written := hermes(kind, json.dumps(arguments)))
    (call,) = respond(responses, tools=[tool]).output
    assert call.type == f"{kind}_call"
    assert getattr(call, field).model_dump().items() >= arguments.items()
    (half,) = respond(responses, tools=[tool], max_output_tokens=len(server.script) - 8).output
    assert (half.type, half.name, half.status) == ("function_call", kind, "incomplete")
    output = {"type": f"{kind}_call_output", "call_id": call.call_id} | result
    in_order(prompt([*HELLO, call, output], tools=[tool]), shown(written), "a.py")
    server.say(json.dumps(arguments))
    choice = (
        {"type": "function", "name": kind} if kind == "local_shell" else {"type": kind}
    )  # it has no form of its own
    assert responses.create(model="m", input="hi", tools=[CLOCK, tool], tool_choice=choice).output[0].type == call.type


def test_a_search_by_the_client_loads_deferred_tools(server, responses, prompt):
    tools = [SEARCH, FUNCTION | {"defer_loading": True}]
    server.say(hermes("tool_search", '{"query": "sky"}'))
    (call,) = respond(responses, tools=tools).output
    assert (call.type, call.execution, call.arguments) == ("tool_search_call", "client", {"query": "sky"})
    assert '"weather"' not in server.prompt
    found = {"type": "tool_search_output", "call_id": call.call_id, "tools": [tools[1], SKY]}
    in_order(prompt([*HELLO, call, found], tools=tools), '"weather"', '"sky__weather"', "sky__weather is now available")
    assert '"weather"' in prompt(tools=[{"type": "tool_search"}, tools[1]])  # nobody would ever load it


def test_items_change_the_tools_and_settings(server, responses, prompt):
    added = {"type": "additional_tools", "role": "developer", "tools": [SKY]}
    assert prompt([added, *HELLO], tools=[CLOCK]) == prompt(tools=[CLOCK, SKY])

    def update(**changes):
        return [*HELLO, {"type": "configuration_update", **changes}]

    change = {"add": [{"definition": FUNCTION}], "remove": [{"type": "namespace", "name": "sky"}]}
    assert prompt(update(tools=change), tools=[SKY, CLOCK]) == prompt(tools=[CLOCK, FUNCTION])
    assert prompt(update(tools={"replace": [{"reference": CLOCK}]}), tools=[SKY, CLOCK]) == prompt(tools=[CLOCK])
    assert prompt(update(reasoning={"effort": "none"})) == prompt(reasoning={"effort": "none"}) != prompt()
    server.say("")
    form = {"type": "json_schema", "name": "n", "schema": {"const": 7}}
    ask = {"input": update(text={"format": form}), "reasoning": {"effort": "none"}}
    assert responses.create(model="m", **ask).output_text.strip() == "7"


def test_allowed_tools_narrow_the_calls_and_not_the_prompt(server, responses):
    server.say('[{"name": "clock", "arguments": {}}]')
    choice = {"type": "allowed_tools", "mode": "required", "tools": [{"type": "namespace", "name": "sky"}]}
    ask = {"tools": [CLOCK, SKY], "tool_choice": choice, "parallel_tool_calls": False, "temperature": 0}
    assert [call.name for call in respond(responses, **ask).output] == ["weather"]
    assert '"clock"' in server.prompt


PAST_ITEMS = [
    ({"type": "web_search_call", "status": "completed", "action": {"type": "search", "query": "owls"}}, "owls"),
    ({"type": "file_search_call", "queries": ["bats"], "results": [{"text": "they fly"}]}, "they fly"),
    ({"type": "code_interpreter_call", "code": "1+1", "outputs": [{"type": "logs", "logs": "two"}]}, "two"),
    ({"type": "image_generation_call", "result": "AAAA", "revised_prompt": "a red fox"}, "a red fox"),
    ({"type": "mcp_list_tools", "server_label": "s", "tools": [{"name": "ask", "input_schema": {}}]}, ""),
    ({"type": "mcp_approval_request", "name": "ask", "arguments": "{}"}, ""),
    ({"type": "mcp_approval_response", "approve": True}, ""),
    ({"type": "mcp_call", "name": "ask", "arguments": '{"q": 1}', "output": "forty-two"}, "forty-two"),
    ({"type": "computer_call", "call_id": "c", "action": {"type": "screenshot"}}, "screenshot"),
    ({"type": "clock_call", "call_id": "d"}, '"clock"'),
    ({"type": "clock_call_output", "call_id": "d", "output": "noon"}, "noon"),
    ({"type": "program", "call_id": "p", "code": "run()"}, "run()"),
    ({"type": "program_output", "call_id": "p", "result": "it ran"}, "it ran"),
    ({"type": "reasoning_deadline", "deadline": "never"}, ""),
    ({"type": "current_time_reminder", "current_time": "dusk"}, "dusk"),
    ({"type": "agent_message", "author": "scout", "content": [{"type": "input_text", "text": "found"}]}, "found"),
    ({"role": "developer", "content": "Be brief."}, "Be brief."),
    ({"role": "assistant", "content": [{"type": "refusal", "refusal": "I will not."}]}, "I will not."),
]


def test_what_another_service_did_stays_in_the_conversation(prompt):
    in_order(
        prompt([*HELLO, *(item | {"id": "1"} for item, _ in PAST_ITEMS), *HELLO]), *(text for _, text in PAST_ITEMS)
    )


def test_every_item_type_of_the_sdk_is_read_or_refused_by_name(responses):
    refused = set()
    for kind in type_names(ResponseInputItemParam) - {"item_reference"}:
        item = {
            "type": kind,
            "content": "a",
            "name": "f",
            "output": "b",
            "action": {},
            "operation": {},
            "arguments": {},
        }
        try:
            responses.input_tokens.count(input=[*HELLO, item])
        except openai.BadRequestError as error:
            refused.add(kind if kind in error.message else error.message)
    assert {kind.partition("_")[0] for kind in refused} == {"compaction", "video"}


def test_text_after_a_call_stays_in_the_calls_turn(prompt):
    call = {"type": "function_call", "call_id": "1", "name": "clock", "arguments": "{}"}
    said, result = (
        {"role": "assistant", "content": "Wait."},
        {"type": "function_call_output", "call_id": "1", "output": ""},
    )
    assert prompt([*HELLO, call, said, result]) == prompt([*HELLO, said, call, result])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_text_file_is_read(prompt, encoding):
    data = "data:text/plain;base64," + base64.b64encode("é, a\r\nb".encode(encoding)).decode()
    part = {"type": "input_file", "filename": "notes.txt", "file_data": data}
    assert "<document>\ntitle: notes.txt\né, a\nb\n</document>" in prompt([{"role": "user", "content": [part]}])


def test_reasoning_comes_back_from_any_of_its_fields(server, responses, prompt, caplog):
    server.say(f"<think>ponder</think>{hermes()}")
    thought, call = respond(responses, tools=[FUNCTION], include=["reasoning.encrypted_content"]).output
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "rain"}
    summary = [{"type": "summary_text", "text": "ponder"}]
    for fields in (
        thought.model_dump(),
        {"encrypted_content": thought.encrypted_content},
        {"encrypted_content": "gAAAA", "summary": summary},
    ):
        assert "ponder" in prompt([*HELLO, {"type": "reasoning"} | fields, call, result])


def test_hidden_reasoning_is_still_counted(server, responses):
    server.say("<think>hm</think>Yes.")
    response = respond(responses, extra_body={"include_reasoning": False})
    assert ([item.type for item in response.output], response.output_text) == (["message"], "Yes.")
    assert response.usage.output_tokens_details.reasoning_tokens == 2
    server.say("No </think> here")
    assert respond(responses).usage.output_tokens_details.reasoning_tokens == 0


@pytest.mark.parametrize("cuts", [None, {3, 9}])
def test_logprobs_are_those_of_the_text_alone(server, responses, cuts):
    server.say(f"<think>t 北</think>\n\nt <to 北京.\n{hermes()}", cuts)
    response = respond(responses, tools=[FUNCTION], include=LOGPROBS, top_logprobs=2)
    (part,) = response.output[1].content
    assert part.text == "t <to 北京."
    assert [bytes(entry.bytes) for entry in part.logprobs] == [
        server.started.intake.tokenizer.piece(token) for token in server.encode(part.text)
    ]
    assert {len(entry.top_logprobs) for entry in part.logprobs} == {2}


def test_logprobs_match_chats_and_end_at_a_stop(server, responses):
    server.say("one two three")
    part = respond(responses, include=LOGPROBS, extra_body={"stop": ["e twx", " three"]}).output[0].content[0]
    assert part.text == "".join(entry.token for entry in part.logprobs) == "one two"
    chat = server.client().chat.completions.create(model="m", messages=HELLO, logprobs=True).choices[0].logprobs.content
    assert [entry.logprob for entry in part.logprobs] == [entry.logprob for entry in chat[: len(part.logprobs)]]


def test_only_the_item_that_was_cut_is_incomplete(server, responses):
    server.say(f"<think>hm</think>Looking.{hermes()}")
    for most, statuses in ((3, "i"), (7, "ci"), (len(server.script) - 9, "cci"), (None, "ccc")):
        response = respond(responses, tools=[FUNCTION], max_output_tokens=most)
        assert "".join(item.status[0] for item in response.output) == statuses
        assert response.status[0] == statuses[-1]
    assert respond(responses, tools=[FUNCTION], extra_body={"stop": "days"}).output[-1].status == "incomplete"


def test_an_unfinished_message_is_continued(server, responses, prompt):
    server.say("One two")
    first = responses.create(model="m", input="hi", max_output_tokens=4)
    server.say("two")
    second = responses.create(model="m", previous_response_id=first.id)
    assert server.prompt.endswith(first.output_text)
    assert f"{first.output_text}two<|im_end|>" in prompt(previous_response_id=second.id)


def test_a_call_is_never_lost_to_a_continuation(prompt):
    call = {"type": "function_call", "call_id": "1", "name": "clock", "arguments": "{}"}
    assert '"clock"' in prompt([*HELLO, call, {"role": "assistant", "content": "So", "status": "incomplete"}])


def test_an_empty_reply_has_an_empty_message(server, responses):
    server.say("")
    assert [item.content[0].text for item in respond(responses).output] == [""]


def test_chats_own_spellings_are_honoured(server, responses, prompt):
    begun = [*HELLO, {"role": "assistant", "content": "So"}]
    assert prompt(begun, extra_body={"continue_final_message": True}).endswith("assistant\nSo")
    assert prompt(reasoning={"enabled": False}) == prompt(reasoning={"effort": "none"}) != prompt()
    prompt(reasoning={"max_tokens": 3})
    assert server.request.params.thinking_token_budget == 3


def test_usage_counts_what_the_cache_gains_and_a_salt_parts_it(server, responses):
    def details(salt, **ask):
        response = responses.create(model="m", input="A long tale. " * 9, extra_body={"cache_salt": salt}, **ask)
        return response.usage.input_tokens_details.cached_tokens, response.usage.input_tokens_details.cache_write_tokens

    server.say("")
    read, written = details("a", prompt_cache_options={"prewarm": True})
    assert read == 0 < written < len(server.request.prompt.tokens) <= written + 16
    assert (details("a"), details("b")) == ((written, 0), (0, written))
    server.say("never said")
    warmed = respond(responses, prompt_cache_options={"prewarm": True})
    assert (warmed.output, warmed.status, warmed.usage.output_tokens) == ([], "completed", 0)


def test_input_tokens_are_those_of_the_request(server, responses):
    ask = {"model": "m", "input": "hi", "instructions": "Be brief.", "tools": [SKY]}
    assert (
        responses.input_tokens.count(**ask).input_tokens
        == responses.create(**ask, max_output_tokens=1).usage.input_tokens
    )


def test_truncation_drops_the_oldest_turns(server, responses, prompt):
    turns = [{"role": role, "content": f"<{n}>" + "~" * 100} for n in range(20) for role in ("user", "assistant")]
    assert refusal(responses, input=[*turns, *HELLO])[0] == "input"
    assert prompt([*turns[:6], *HELLO], truncation="auto") == prompt([*turns[:6], *HELLO])
    text = prompt([*turns, *HELLO], instructions="Be brief.", truncation="auto", max_output_tokens=500)
    first = next(n for n in range(20) if f"<{n}>" in text)
    assert 2048 - 500 - 300 < len(server.request.prompt.tokens) <= 2048 - 500
    assert text == prompt([*turns[2 * first :], *HELLO], instructions="Be brief.")
    assert prompt("~" * 5000 + "end", truncation="auto").count("~end") == 1


def test_truncation_keeps_the_task_of_a_long_tool_loop(server, prompt):
    def step(n):
        call = {"type": "function_call", "call_id": str(n), "name": "clock", "arguments": "{}"}
        return [call, {"type": "function_call_output", "call_id": str(n), "output": f"<{n}>" + "~" * 200}]

    def shown_from(first, **ask):
        items = [{"role": "user", "content": "The task."}, *(item for n in range(first, 12) for item in step(n))]
        return prompt(items, instructions="Be brief.", tools=[CLOCK], max_output_tokens=500, **ask)

    server.say("")
    text = shown_from(0, truncation="auto")
    assert 2048 - 500 - 300 < len(server.request.prompt.tokens) <= 2048 - 500
    assert text == shown_from(next(n for n in range(12) if f"<{n}>" in text))


def file_input(**part):
    return {"input": [{"role": "user", "content": [{"type": "input_file"} | part]}]}


@pytest.mark.parametrize(
    ("ask", "param", "words"),
    [
        ({"tools": [{"type": "functon", "name": "a"}]}, "tools", "'functon'"),
        ({"tools": [WEATHER]}, "tools", "needs a name"),
        ({"tools": [SKY, FUNCTION | {"name": "sky__weather"}]}, "tools", "Rename one"),
        ({"tools": [SKY | {"tools": [CLOCK | {"parameters": 3}]}]}, "tools", "tools[0].tools[0].parameters"),
        ({"tools": HOSTED_TOOLS, "tool_choice": "required"}, "tool_choice", "'web_search'"),
        ({"tools": HOSTED_TOOLS, "tool_choice": {"type": "file_search"}}, "tool_choice", "'file_search'"),
        ({"tools": [SKY], "tool_choice": CLOCK}, "tool_choice", "'clock'"),
        ({"tools": [SKY, SKY | {"name": "sea"}], "tool_choice": FUNCTION}, "tool_choice", "sky__weather, sea__weather"),
        ({"input": []}, "input", "at least one"),
        ({"input": [{"role": "tool", "content": "a"}]}, "input", "function_call_output"),
        (file_input(file_id="f"), "input", "input[0].content[0] needs its content as file_data"),
        (file_input(file_data=base64.b64encode(b"%PDF-1.7").decode()), "input", "PDF"),
        (file_input(file_data="not base64!"), "input", "not base64"),
        ({"context_management": [{"type": "compaction", "compact_threshold": 5}]}, "context_management", "past 5"),
        ({"text": {"format": {"type": "json_schema", "name": "a"}}}, "text", "needs a schema"),
        ({"reasoning": {"mode": "pro"}}, "reasoning", "reasoning.mode"),
        ({"max_output_tokens": -1}, "max_output_tokens", "max_output_tokens must be a whole number, at least 1"),
        ({"max_output_tokens": 9999}, "max_output_tokens", "but max_output_tokens is 9999"),
        ({"top_logprobs": 99}, "top_logprobs", "top_logprobs asks for 99"),
        ({"text": {"format": {"type": "json_schema", "schema": {"type": "x"}}}}, "text", "type must be"),
        ({"extra_body": {"max_tokens": 2}}, "max_tokens", "conflicts"),
        ({"extra_body": {"cache_salt": ""}}, "cache_salt", "length"),
        ({"tools": [FUNCTION], "tool_choice": WEATHER | {"name": None}}, "tool_choice", "needs a name"),
        ({"input": [{"type": "function_call_output", "content": "a"}]}, "input", "needs the field output"),
        ({"input": [{"role": "assistant", "tool_calls": [{}]}]}, "input", "input[0].tool_calls belongs to chat"),
    ],
)
def test_what_cannot_be_done_is_refused_by_name(responses, ask, param, words):
    found, text = refusal(responses, **ask)
    assert found == param
    assert words in text
