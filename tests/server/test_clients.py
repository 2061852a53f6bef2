"""The official clients' higher-level calls: Anthropic's messages, the Responses API, and parsed replies."""

import json
import threading
from unittest import mock

import anthropic
import openai
import pydantic
import pytest
from openai.types.responses import ResponseErrorEvent, ResponseFailedEvent

from firstlight.engine.generation import Generation
from firstlight.errors import EngineError
from firstlight.server import endpoint
from firstlight.server.responses.reply import Responses
from support.agents import strict_anthropic, strict_openai
from support.chats import ARGUMENTS, HELLO, WEATHER, WEATHER_SCHEMA, hermes

SCRIPT = f"<think>hm</think>Looking.{hermes()}"
FORECAST = {"city": "北京", "days": 2}


class Forecast(pydantic.BaseModel):
    city: str
    days: int


@pytest.fixture(scope="module")
def claude(actor):
    return strict_anthropic(actor)


def test_anthropic_tool_round_trip(actor, claude):
    ask = {"model": "m", "max_tokens": 200, "system": "Be brief.", "messages": HELLO}
    ask["tools"] = [{"name": "weather", "input_schema": WEATHER_SCHEMA}]
    actor.say(SCRIPT)
    whole = claude.messages.create(**ask)
    with claude.messages.stream(**ask) as stream:
        streamed = stream.get_final_message()
    for message in (whole, streamed):
        thinking, text, call = message.content
        assert (thinking.thinking, text.text, call.name, call.input) == ("hm", "Looking.", "weather", FORECAST)
        assert (message.stop_reason, message.usage.output_tokens) == ("tool_use", len(actor.script))
    counted = claude.messages.count_tokens(**{key: value for key, value in ask.items() if key != "max_tokens"})
    usage = streamed.usage
    assert (
        counted.input_tokens == usage.input_tokens + usage.cache_read_input_tokens + usage.cache_creation_input_tokens
    )

    result = {"type": "tool_result", "tool_use_id": call.id, "content": "rain"}
    history = [*HELLO, {"role": "assistant", "content": whole.content}, {"role": "user", "content": [result]}]
    actor.say("It rains. Bye")
    reply = claude.messages.create(**ask | {"messages": history, "stop_sequences": [" Bye"]})
    assert (reply.content[0].text, reply.stop_reason, reply.stop_sequence) == ("It rains.", "stop_sequence", " Bye")


def test_anthropic_limits_and_errors(actor, claude):
    actor.say("a long reply")
    assert claude.messages.create(model="m", max_tokens=3, messages=HELLO).stop_reason == "max_tokens"
    with pytest.raises(anthropic.NotFoundError) as refusal:
        claude.messages.create(model="other", max_tokens=3, messages=HELLO)
    assert refusal.value.body["error"]["type"] == "not_found_error"


def test_responses_tool_round_trip(actor):
    responses = strict_openai(actor).responses
    ask = {"model": "m", "input": "hi", "tools": [{"type": "function", **WEATHER["function"]}]}
    actor.say(SCRIPT)
    whole = responses.create(**ask)
    with responses.stream(**ask) as stream:
        numbers = [event.sequence_number for event in stream]
        streamed = stream.get_final_response()
    assert numbers == list(range(len(numbers)))
    for response in (whole, streamed):
        reasoning, _, call = response.output
        assert (reasoning.content[0].text, response.output_text, call.arguments) == ("hm", "Looking.", ARGUMENTS)
        assert (response.status, response.usage.output_tokens_details.reasoning_tokens) == ("completed", 2)

    result = {"type": "function_call_output", "call_id": call.call_id, "output": "rain"}
    actor.say("It rains.")
    cut = responses.create(**ask | {"input": [*HELLO, *whole.output, result], "max_output_tokens": 2})
    assert (cut.output_text, cut.status, cut.incomplete_details.reason) == ("It", "incomplete", "max_output_tokens")


def test_replies_parse_into_a_class(actor, claude):
    actor.say(ARGUMENTS)
    client, expected = actor.client(), Forecast(**FORECAST)
    chat = client.chat.completions.parse(model="m", messages=HELLO, response_format=Forecast)
    assert chat.choices[0].message.parsed == expected
    assert client.responses.parse(model="m", input="hi", text_format=Forecast).output_parsed == expected
    message = claude.messages.parse(model="m", max_tokens=99, messages=HELLO, output_format=Forecast)
    assert message.parsed_output == expected


def test_openai_collects_streamed_calls(actor):
    actor.say(hermes() + hermes())
    tool = openai.pydantic_function_tool(Forecast, name="weather")
    with actor.client().chat.completions.stream(model="m", messages=HELLO, tools=[tool]) as stream:
        calls = stream.get_final_completion().choices[0].message.tool_calls
    assert [call.function.parsed_arguments for call in calls] == [Forecast(**FORECAST)] * 2


def test_streams_speak_while_a_prompt_is_read(actor, monkeypatch):
    spoken, draw = threading.Event(), Generation._draw

    def held(*arguments):
        assert spoken.wait(60)
        return draw(*arguments)

    monkeypatch.setattr(endpoint, "KEEP_ALIVE_SECONDS", 0.01)
    monkeypatch.setattr(Generation, "_draw", held)
    actor.say("Yes.")
    with strict_openai(actor).responses.stream(model="m", input="hi") as stream:
        early = [next(stream).type for _ in range(3)]
        spoken.set()
        assert early == ["response.created", "response.in_progress", "response.in_progress"]
        assert stream.get_final_response().output_text == "Yes."
    spoken.clear()
    with strict_anthropic(actor).messages.with_streaming_response.create(
        model="m", max_tokens=9, messages=HELLO, stream=True
    ) as response:
        first = next(lines := response.iter_lines())
        spoken.set()
        assert (first, "event: message_stop" in list(lines)) == ("event: ping", True)


def test_a_response_that_fails_in_its_stream_says_so_for_codex_too(actor, monkeypatch):
    monkeypatch.setattr(Responses, "whole", mock.Mock(side_effect=EngineError("No luck.")))
    actor.say("Yes.")
    lines = actor.post("/v1/responses", {"input": "hi", "stream": True}).text.splitlines()
    *_, error, failed = (json.loads(line[6:]) for line in lines if line.startswith("data: "))
    assert ResponseErrorEvent.model_validate(error).message == "No luck."
    assert ResponseFailedEvent.model_validate(failed).response.error.message == "No luck."


def test_the_tool_runner_goes_on_without_a_thread(actor):
    @anthropic.beta_tool
    def weather(city: str, days: int) -> str:
        """A forecast."""
        actor.say("It rains.")
        return "rain"

    actor.say(hermes())
    runner = strict_anthropic(actor).beta.messages.tool_runner(
        model="m", max_tokens=99, messages=HELLO, tools=[weather]
    )
    first, last = runner
    counts = [
        own.input_tokens + own.cache_read_input_tokens + own.cache_creation_input_tokens
        for own in (first.usage, last.usage)
    ]
    assert (last.content[0].text, counts[1] > counts[0] + len(ARGUMENTS)) == ("It rains.", True)
