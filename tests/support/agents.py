"""The official clients with strict validation, and a look at the prompts that their requests become."""

import contextlib
from unittest import mock

import anthropic
import openai

from support.scripted import scripted

STRICT = {"max_retries": 0, "_strict_response_validation": True}


def strict_openai(server, key="none", kind=openai.OpenAI):
    return kind(base_url=f"{server.url}/v1", api_key=key, **STRICT)


def strict_anthropic(server):
    return anthropic.Anthropic(base_url=server.url, api_key="none", **STRICT)


@contextlib.contextmanager
def watched(folder, **settings):
    """A scripted server whose `request` is the last that it made for the engine, and `prompt` that one's text."""
    with scripted(folder, **{"max_model_len": 2048} | settings) as server:
        make = server.started.intake.request

        def noting(*arguments, **options):
            server.request = make(*arguments, **options)
            server.prompt = server.started.intake.tokenizer.decode(server.request.prompt.tokens)
            return server.request

        with mock.patch.object(server.started.intake, "request", noting):
            yield server


def in_order(text, *parts):
    at = 0
    for part in parts:
        assert part in text[at:], f"{part!r} is missing from {text[at:]!r}"
        at = text.index(part, at) + len(part)


def _comparable(item):
    return item.model_dump(exclude={"id", "call_id"})


def respond(responses, **ask):
    """A response, after checking that its stream builds the same one, event by event."""
    ask = {"model": "m", "input": "hi"} | ask
    whole, events = responses.create(**ask), list(responses.create(**ask, stream=True))
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert (events[0].type, events[-1].type) == ("response.created", f"response.{whole.status}")
    output = events[-1].response.output
    assert list(map(_comparable, output)) == list(map(_comparable, whole.output))
    assert [event.item for event in events if event.type == "response.output_item.done"] == output
    added = [event.item for event in events if event.type == "response.output_item.added"]
    assert [(item.id, item.type) for item in added] == [(item.id, item.type) for item in output]
    for item in output:
        deltas = [event for event in events if event.type.endswith(".delta") and event.item_id == item.id]
        if item.type in ("message", "reasoning", "custom_tool_call") or deltas:
            text = item.content[0].text if hasattr(item, "content") else getattr(item, "input", None) or item.arguments
            assert "".join(event.delta for event in deltas) == text
        if item.type == "message":
            streamed = [entry.token for event in deltas for entry in event.logprobs]
            assert streamed == [entry.token for entry in item.content[0].logprobs]
    return whole


def message(messages, /, **ask):
    """A message, after checking that its stream builds the same one."""
    ask = {"model": "m", "max_tokens": 200, "messages": [{"role": "user", "content": "hi"}]} | ask
    whole = messages.create(**ask)
    with messages.stream(**ask) as stream:
        streamed = stream.get_final_message()
    differs = {"id", "signature", "parsed_output"}
    first, second = ([part.model_dump(exclude=differs) for part in own.content] for own in (whole, streamed))
    assert (first, whole.stop_reason, whole.stop_sequence) == (second, streamed.stop_reason, streamed.stop_sequence)
    assert whole.usage.output_tokens_details == streamed.usage.output_tokens_details
    return whole


def shown(call):
    """A call as the tiny model's template writes it."""
    return call.replace("\n", "")
