"""A model that was trained to call tools, through the official client."""

import json

import openai

from support.servers import serving

PARAMETERS = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = {"name": "get_weather", "description": "The current weather in a city", "parameters": PARAMETERS}


def test_granite_completes_a_tool_loop(granite):
    messages = [{"role": "user", "content": "What is the weather in Lisbon right now?"}]
    options = {"model": "m", "tools": [{"type": "function", "function": WEATHER}], "temperature": 0, "max_tokens": 80}
    with serving(granite, "--served-model-name", "m") as server:
        chat = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none").chat.completions
        first = chat.create(messages=messages, **options).choices[0]
        (call,) = first.message.tool_calls
        assert (first.finish_reason, call.function.name) == ("tool_calls", "get_weather")
        assert json.loads(call.function.arguments) == {"city": "Lisbon"}
        messages += [first.message, {"role": "tool", "tool_call_id": call.id, "content": '{"celsius": 23}'}]
        chunks = list(chat.create(messages=messages, stream=True, **options))
    assert "23" in "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
    assert chunks[-1].choices[0].finish_reason == "stop"
