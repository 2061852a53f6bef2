"""SmolLM2-135M was never trained to call tools, and its template has no place for them. It does a loop on each API."""

import json

import anthropic
import openai
import pytest

from support.servers import serving

pytestmark = pytest.mark.slow
QUESTION = {"role": "user", "content": "What is the weather in Lisbon right now?"}
PARAMETERS = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = {"name": "get_weather", "description": "Get the current weather in a city"}
RESULT = '{"celsius": 23, "sky": "rain"}'


@pytest.fixture(scope="module")
def url(smol):
    with serving(smol, "--served-model-name", "m", "--override-generation-config", '{"temperature": 0}') as server:
        yield server.url


def test_chat(url):
    chat = openai.OpenAI(base_url=f"{url}/v1", api_key="none").chat.completions
    options = {"model": "m", "tools": [{"type": "function", "function": WEATHER | {"parameters": PARAMETERS}}]}
    first = chat.create(messages=[QUESTION], **options).choices[0]
    (call,) = first.message.tool_calls
    assert (first.finish_reason, json.loads(call.function.arguments)) == ("tool_calls", {"city": "Lisbon"})
    messages = [QUESTION, first.message, {"role": "tool", "tool_call_id": call.id, "content": RESULT}]
    chunks = [chunk.choices[0] for chunk in chat.create(messages=messages, stream=True, **options)]
    assert ("rain" in "".join(own.delta.content or "" for own in chunks), chunks[-1].finish_reason) == (True, "stop")
    assert not chat.create(messages=[{"role": "user", "content": "Hi"}], **options).choices[0].message.tool_calls


def test_responses(url):
    responses = openai.OpenAI(base_url=f"{url}/v1", api_key="none").responses
    options = {"model": "m", "tools": [WEATHER | {"type": "function", "parameters": PARAMETERS}]}
    (call,) = list(responses.create(input=[QUESTION], stream=True, **options))[-1].response.output
    assert (call.name, json.loads(call.arguments)) == ("get_weather", {"city": "Lisbon"})
    result = {"type": "function_call_output", "call_id": call.call_id, "output": RESULT}
    assert "rain" in responses.create(input=[QUESTION, call, result], **options).output_text


def test_messages(url):
    messages = anthropic.Anthropic(base_url=url, api_key="none").messages
    options = {"model": "m", "max_tokens": 60, "tools": [WEATHER | {"input_schema": PARAMETERS}]}
    with messages.stream(messages=[QUESTION], **options) as stream:
        (call,) = stream.get_final_message().content
    assert (call.name, call.input) == ("get_weather", {"city": "Lisbon"})
    use = {"type": "tool_use", "id": call.id, "name": call.name, "input": call.input}
    result = {"type": "tool_result", "tool_use_id": call.id, "content": RESULT}
    turns = [QUESTION, {"role": "assistant", "content": [use]}, {"role": "user", "content": [result]}]
    last = messages.create(messages=turns, **options)
    assert ("rain" in last.content[0].text, last.stop_reason) == (True, "end_turn")
