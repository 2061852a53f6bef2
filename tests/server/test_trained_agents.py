"""Agents' tool loops on a model that was trained to call tools. The clients check every reply against their types."""

import asyncio
import json

import anthropic
import openai
import pydantic
import pytest

from support.agents import strict_anthropic, strict_openai
from support.servers import serving

pytestmark = [pytest.mark.slow, pytest.mark.parametrize("stream", [False, True])]

QUESTION = "What is the weather in Lisbon right now?"
PARAMETERS = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = {"name": "get_weather", "description": "The current weather in a city", "parameters": PARAMETERS}
RESULT = '{"celsius": 23}'


@pytest.fixture(scope="module")
def server(granite):
    with serving(granite, "--served-model-name", "m", "--threads", "1", "--max-model-len", "2048") as running:
        yield running


def test_openai_chat(server, stream):
    chat, messages = strict_openai(server).chat.completions, [{"role": "user", "content": QUESTION}]
    ask = {"model": "m", "tools": [{"type": "function", "function": WEATHER}], "temperature": 0, "max_tokens": 80}

    def reply():
        if not stream:
            return chat.create(messages=messages, **ask).choices[0]
        with chat.stream(messages=messages, **ask) as events:
            return events.get_final_completion().choices[0]

    first = reply()
    (call,) = first.message.tool_calls
    assert (call.function.name, json.loads(call.function.arguments)) == ("get_weather", {"city": "Lisbon"})
    messages += [first.message, {"role": "tool", "tool_call_id": call.id, "content": RESULT}]
    last = reply()
    assert (last.finish_reason, "23" in last.message.content) == ("stop", True)


@pytest.mark.parametrize("namespace", [None, "sky"])
def test_openai_responses(server, stream, namespace):
    responses, tools = strict_openai(server).responses, [{"type": "function", **WEATHER}]
    tools = [{"type": "namespace", "name": namespace, "description": "", "tools": tools}] if namespace else tools
    settings = {"model": "m", "tools": [*tools, {"type": "web_search"}], "temperature": 0, "max_output_tokens": 80}

    def reply(**ask):
        if not stream:
            return responses.create(**settings, **ask)
        with responses.stream(**settings, **ask) as events:
            return events.get_final_response()

    first = reply(input=QUESTION)
    (call,) = first.output
    assert (call.namespace, call.name, json.loads(call.arguments)) == (namespace, "get_weather", {"city": "Lisbon"})
    result = {"type": "function_call_output", "call_id": call.call_id, "output": RESULT}
    last = reply(input=[result], previous_response_id=first.id)
    assert (last.status, "23" in last.output_text) == ("completed", True)
    assert last.usage.input_tokens_details.cached_tokens > first.usage.input_tokens - 16


def test_anthropic_tool_runner(server, stream):
    asked = []

    @anthropic.beta_tool
    def get_weather(city: str) -> str:
        """The current weather in a city"""
        asked.append(city)
        return RESULT

    runner = strict_anthropic(server).beta.messages.tool_runner(
        model="m",
        max_tokens=16_000,
        messages=[{"role": "user", "content": QUESTION}],
        tools=[get_weather],
        stream=stream,
        max_iterations=3,
        extra_body={"temperature": 0},
    )
    last = runner.until_done()
    assert (asked, last.stop_reason, "23" in last.content[0].text) == (["Lisbon"], "end_turn", True)


@pytest.mark.parametrize("route", ["chat", "responses", "stored responses"])
def test_openai_agents(server, stream, route, monkeypatch):
    monkeypatch.setenv("OPENAI_AGENTS_DISABLE_TRACING", "1")  # or it would send traces to OpenAI
    import agents

    agents.set_tracing_disabled(True)
    asked = []

    @agents.function_tool
    def get_weather(city: str) -> str:
        """The current weather in a city"""
        asked.append(city)
        return RESULT

    async def run():
        async with strict_openai(server, kind=openai.AsyncOpenAI) as client:
            model = (agents.OpenAIChatCompletionsModel if route == "chat" else agents.OpenAIResponsesModel)("m", client)
            settings = agents.ModelSettings(temperature=0, max_tokens=80)
            agent = agents.Agent("Forecaster", model=model, tools=[get_weather], model_settings=settings)
            options = {"max_turns": 3, "auto_previous_response_id": route == "stored responses"}
            if not stream:
                return await agents.Runner.run(agent, QUESTION, **options)
            result = agents.Runner.run_streamed(agent, QUESTION, **options)
            assert "run_item_stream_event" in {event.type async for event in result.stream_events()}
            return result

    result = asyncio.run(run())
    assert (asked, "23" in result.final_output) == (["Lisbon"], True)


@pytest.mark.parametrize("route", ["chat", "responses"])
def test_an_agent_with_tools_and_an_output_type(server, stream, route, monkeypatch):
    monkeypatch.setenv("OPENAI_AGENTS_DISABLE_TRACING", "1")
    import agents

    agents.set_tracing_disabled(True)

    class Weather(pydantic.BaseModel):
        city: str
        celsius: float

    @agents.function_tool
    def get_weather(city: str) -> str:
        """The current weather in a city"""
        return RESULT

    async def run():
        async with strict_openai(server, kind=openai.AsyncOpenAI) as client:
            model = (agents.OpenAIChatCompletionsModel if route == "chat" else agents.OpenAIResponsesModel)("m", client)
            options = {"tools": [get_weather], "model_settings": agents.ModelSettings(temperature=0, max_tokens=80)}
            agent = agents.Agent("Forecaster", model=model, output_type=Weather, **options)
            if not stream:
                return await agents.Runner.run(agent, QUESTION, max_turns=3)
            result = agents.Runner.run_streamed(agent, QUESTION, max_turns=3)
            assert [event async for event in result.stream_events()]
            return result

    assert asyncio.run(run()).final_output == Weather(city="Lisbon", celsius=23)
