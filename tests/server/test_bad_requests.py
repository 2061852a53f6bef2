"""A bad request gets a 4xx that names its field, before any stream opens, and harms no other."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from firstlight.config import limits
from firstlight.errors import RequestError
from firstlight.server.openai.protocol import ChatBody, CompletionBody
from firstlight.server.parsing import decode
from firstlight.server.posts import POSTS
from support.chats import CHAT, COMPLETE, HELLO, WEATHER
from support.fields import HONOURED

NEIGHBOUR = {"prompt": "good", "max_tokens": 60, "temperature": 0, "ignore_eos": True, "logprobs": 0}
BAD_FIELDS = [
    *(({name: [token]}, name) for name in ("prompt", "allowed_token_ids", "stop_token_ids") for token in (-1, 10**8)),
    ({"logit_bias": {"99999999": 1}}, "logit_bias"),
    ({"logit_bias": {"word": 1}}, "logit_bias"),
    ({"prompt": ""}, "prompt"),
    ({"prompt": []}, "prompt"),
    ({"prompt": "x" * 1024}, "prompt"),
    ({"prompt": ["x"] * 20, "n": 128}, "prompt"),
    ({"max_tokens": 0}, "max_tokens"),
    ({"max_tokens": 10**30}, "max_tokens"),
    ({"max_completion_tokens": 10**30}, "max_completion_tokens"),
    ({"temperature": 3}, "temperature"),
    ({"temperature": "nan"}, "temperature"),
    ({"top_p": 0}, "top_p"),
    ({"n": limits.CHOICES + 1}, "n"),
    ({"logprobs": 21}, "logprobs"),
    ({"stop": ["a"] * (limits.STOP_STRINGS + 1)}, "stop"),
    ({"structured_outputs": {"regex": "("}}, "structured_outputs"),
    ({"guided_json": {"type": "nonsense"}}, "structured_outputs"),
    ({"guided_json": {"description": "x" * limits.GRAMMAR_BYTES}}, "structured_outputs"),
    ({"guided_grammar": "root ::= missing"}, "structured_outputs"),
    ({"guided_regex": "a", "guided_choice": ["a"]}, "structured_outputs"),
    ({"use_beam_search": True, "min_tokens": 2}, "min_tokens"),
    ({"messages": []}, "messages"),
    ({"messages": [{"role": "user", "content": 5}]}, "messages"),
    ({"messages": HELLO, "tool_choice": "required"}, "tool_choice"),
    ({"messages": HELLO, "tools": [WEATHER], "tool_choice": {"function": {"name": "other"}}}, "tool_choice"),
]
BAD_BODIES = [
    b"",
    b"[]",
    b'{"prompt": "x", "temperature": NaN}',
    b'{"messages": [{"role": "user", "content": "\\udc00"}]}',
    b'{"prompt": "\xff"}',
    b'{"prompt": "x", "user": ' + b"[" * 101 + b"]" * 101 + b"}",
    b"[" * 100_000,
]
VALUES = st.recursive(
    st.sampled_from([None, True, -1, 0, 1, 2, 0.5, 1e39, 1e-50, 2**31, 2**64, -(2**70), "", "a", "\0", "auto", "inf"]),
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.dictionaries(st.sampled_from(["type", "role", "content", "function", "name", "json", "1"]), inner)
    ),
    max_leaves=4,
)
FIELDS = sorted(
    {*ChatBody.__struct_fields__, *CompletionBody.__struct_fields__, *HONOURED, "input", "system", "tokens"}
)


def beside_a_neighbour(server, path, **options):
    alone = server.post(COMPLETE, NEIGHBOUR).json()["choices"]
    with ThreadPoolExecutor(1) as pool:
        neighbour = pool.submit(server.post, COMPLETE, NEIGHBOUR)
        response = server.post(path, **options)
        assert neighbour.result().json()["choices"] == alone
    return response


@pytest.mark.parametrize(("fields", "param"), BAD_FIELDS, ids=lambda value: str(value)[:50])
def test_a_bad_field(actor, fields, param):
    path, base = (CHAT, {}) if "messages" in fields else (COMPLETE, {"prompt": "x"})
    response = beside_a_neighbour(actor, path, body=base | fields | {"stream": True})
    assert (response.status_code, response.json()["error"]["param"]) == (400, param)


@pytest.mark.parametrize("content", BAD_BODIES, ids=lambda value: str(value)[:50])
def test_a_bad_body(actor, content):
    assert beside_a_neighbour(actor, "/invocations", content=content).status_code == 400


@settings(max_examples=250)
@given(path=st.sampled_from(list(POSTS)), fields=st.dictionaries(st.sampled_from(FIELDS), VALUES, max_size=3))
def test_no_field_of_any_route_gives_a_5xx(actor, path, fields):
    base = {"prompt": "x", "messages": HELLO, "input": "x", "tokens": [5], "max_tokens": 2, "max_output_tokens": 2}
    response = actor.post(path, base | fields)
    assert response.status_code < 500, response.text
    assert "InternalServerError" not in response.text


@pytest.mark.parametrize("text", ["cut \ud83d", "\ud83d and a good many more words", "\ude00 and more"])
def test_half_an_emoji_is_named(text):
    with pytest.raises(RequestError, match="emoji is cut in two"):
        decode(json.dumps({"prompt": text}).encode())
    with pytest.raises(RequestError, match="truncated"):
        decode(json.dumps({"prompt": "\U0001f600"}).encode()[:-1])


def test_a_long_prompt_is_refused_with_both_numbers_unless_a_cut_is_asked_for(actor):
    body = {"messages": [{"role": "user", "content": "x" * 1100}], "max_tokens": 1}
    message = actor.post(CHAT, body).json()["error"]["message"]
    assert "1024" in message
    assert "1119" in message
    assert actor.post(CHAT, body | {"truncate_prompt_tokens": 7}).json()["usage"]["prompt_tokens"] == 7


def test_a_refusal_gives_its_limits_in_full(actor):
    for fields, limit in (({"logit_bias": {"999": 1}}, "vocabulary of 331"), ({"seed": -(2**70)}, str(-(2**63)))):
        assert limit in actor.post(COMPLETE, {"prompt": "x"} | fields).json()["error"]["message"]


def test_huge_prompts_with_and_without_a_cut(actor):
    bodies = [{"prompt": "word " * 10**6, "max_tokens": 1, "truncate_prompt_tokens": keep} for keep in (None, 9) * 3]
    with ThreadPoolExecutor(6) as pool:
        replies = pool.map(lambda body: actor.post(COMPLETE, body), bodies)
        assert actor.get("/health").status_code == 200
        assert [reply.status_code for reply in replies] == [400, 200] * 3


def test_a_body_over_the_limit(actor):
    content = json.dumps({"prompt": "x" * limits.BODY_BYTES}).encode()
    assert actor.post(COMPLETE, content=content).status_code == 413
    assert actor.post(COMPLETE, content=iter([content])).status_code == 413  # with no Content-Length


def test_a_tiny_temperature_is_greedy(actor):
    tiny, zero = (actor.post(COMPLETE, NEIGHBOUR | {"temperature": value}).json() for value in (0.00001, 0))
    assert tiny["choices"] == zero["choices"]


@pytest.mark.parametrize(
    ("path", "status", "advice"),
    [
        ("/v2/other", 404, "/openapi.json lists the routes."),
        (COMPLETE, 405, "This route takes POST."),
        ("/chat/completions", 404, "Add /v1 to the client's base URL."),
        ("/v1/v1/messages", 404, "Take /v1 off the client's base URL"),
    ],
)
def test_unknown_routes_and_methods(actor, path, status, advice):
    error = actor.get(path).json()["error"]
    assert error["code"] == status
    assert advice in error["message"]
