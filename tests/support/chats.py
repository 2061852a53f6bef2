"""Chat requests, and their replies in one shape whether they were streamed or not."""

CHAT, COMPLETE = "/v1/chat/completions", "/v1/completions"
HELLO = [{"role": "user", "content": "hi"}]
WEATHER_SCHEMA = {
    "type": "object",
    "properties": {
        "city": {"type": "string", "maxLength": 12},
        "days": {"type": "integer", "minimum": 1, "maximum": 9},
    },
    "required": ["city", "days"],
    "additionalProperties": False,
}
WEATHER = {"type": "function", "function": {"name": "weather", "parameters": WEATHER_SCHEMA}}
CLOCK = {"type": "function", "function": {"name": "clock"}}
ARGUMENTS = '{"city": "北京", "days": 2}'


def hermes(name="weather", arguments=ARGUMENTS):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'


def _joined(parts, finishes):
    calls = {}
    for part in parts:
        for place, call in enumerate(part.get("tool_calls") or []):
            entry = calls.setdefault(call.get("index", place), {"ids": [], "names": [], "arguments": ""})
            entry["ids"] += [call["id"]] if "id" in call else []
            entry["names"] += [call["function"]["name"]] if "name" in call["function"] else []
            entry["arguments"] += call["function"]["arguments"]
    assert list(calls) == list(range(len(calls)))
    assert all(len(call["ids"]) == len(call["names"]) == 1 for call in calls.values())
    assert len({call["ids"][0] for call in calls.values()}) == len(calls)
    (finish,) = filter(None, finishes)
    texts = {key: "".join(part.get(key) or "" for part in parts) for key in ("content", "reasoning")}
    return texts | {"calls": [(call["names"][0], call["arguments"]) for call in calls.values()], "finish": finish}


def answer(server, **body):
    """The reply to a chat request, after checking that its stream says the same."""
    body = {"messages": HELLO, "seed": 1} | body
    response = server.post(CHAT, body)
    assert response.status_code == 200, response.text
    (whole,), pieces = response.json()["choices"], [chunk["choices"][0] for chunk in server.events(CHAT, body)]
    found = _joined([whole["message"]], [whole["finish_reason"]])
    assert _joined([piece["delta"] for piece in pieces], [piece["finish_reason"] for piece in pieces]) == found
    return found


def completion(server, **body):
    body = {"prompt": "x", "seed": 1, "max_tokens": 100} | body
    (whole,) = server.post(COMPLETE, body).json()["choices"]
    pieces = [chunk["choices"][0] for chunk in server.events(COMPLETE, body)]
    assert "".join(piece["text"] for piece in pieces) == whole["text"]
    assert [piece["finish_reason"] for piece in pieces if piece["finish_reason"]] == [whole["finish_reason"]]
    return whole["text"], whole["finish_reason"]
