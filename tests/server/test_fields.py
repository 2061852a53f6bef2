"""No field that changes the answer is ignored: each is honoured, is refused by name, or has no bearing."""

import dataclasses
import functools
import json
from unittest import mock

import httpx
import pytest
from openai.types import completion_create_params
from openai.types.chat import completion_create_params as chat_create_params
from tokenizers import Tokenizer, processors

from firstlight import SamplingParams
from firstlight.console import OnceLog, log
from firstlight.engine.async_engine import OutputStream
from firstlight.server import parsing
from firstlight.server.openai import chat
from support import checkpoints
from support.chats import CHAT, COMPLETE, HELLO
from support.fields import (
    CHAT_FIELDS,
    COMPLETION_FIELDS,
    HONOURED,
    NO_BEARING,
    REFUSED,
    SAMPLING_KEYWORDS,
    SAYS_A,
    TEXT,
    THINKS_ON,
)
from support.scripted import scripted

FIELDS = {
    CHAT: CHAT_FIELDS | set(chat_create_params.CompletionCreateParamsStreaming.__annotations__),
    COMPLETE: COMPLETION_FIELDS | set(completion_create_params.CompletionCreateParamsStreaming.__annotations__),
}
BASE = {"prompt": "long enough to fill a block", "messages": HELLO, "max_tokens": 5, "temperature": 0}


@pytest.fixture(scope="module")
def client(tiny, tmp_path_factory):
    """Its tokenizer adds a first token, and its template shows documents."""
    folder = checkpoints.copy(tiny, tmp_path_factory.mktemp("fields") / "model")
    checkpoints.write_tokenizer(folder, template="{{ documents }}" + checkpoints.TEMPLATE)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.post_processor = processors.TemplateProcessing("<|endoftext|> $A", None, [("<|endoftext|>", 0)])
    tokenizer.save(str(folder / "tokenizer.json"))
    with (
        scripted(folder, max_model_len=1024, threads=1) as server,
        httpx.Client(base_url=server.url, trust_env=False) as client,
    ):
        yield client


def post(client, path, beside=(), **fields):
    beside = {name: value for name, value in (BASE | dict(beside)).items() if name in FIELDS[path]}
    return client.post(path, json=beside | fields, timeout=60)


def reply(client, path, beside=(), **fields):
    """All that a reply says, but for what differs between any two."""
    response = post(client, path, beside, **fields)
    assert response.status_code == 200, response.text
    if response.text.startswith("data:"):
        chunks = [json.loads(line[6:]) for line in response.text.splitlines() if line.startswith("data: {")]
        return sorted({str(chunk.get("usage")) for chunk in chunks})
    found = response.json()
    for call in (call for choice in found["choices"] for call in choice.get("message", {}).get("tool_calls", ())):
        del call["id"]
    return found | {"created": 0, "id": "mine" in found["id"]}


@functools.cache
def usual_reply(client, path, beside):
    _, usual, again = (reply(client, path, json.loads(beside)) for _ in range(3))  # the first fills the prefix cache
    assert usual == again
    return usual


def cases(table):
    return [(path, name) for path, names in FIELDS.items() for name in sorted(names & set(table))]


def test_every_field_has_one_verdict():
    tested_below = ["stream_interval", "sampling_seed"]
    assert sorted([*HONOURED, *REFUSED, *NO_BEARING, *tested_below]) == sorted(FIELDS[CHAT] | FIELDS[COMPLETE])


@pytest.mark.parametrize(("path", "name"), cases(HONOURED))
def test_an_honoured_field_changes_the_reply(client, path, name):
    value, beside = HONOURED[name]
    without = usual_reply(client, path, json.dumps(beside))
    assert reply(client, path, beside, **{name: value() if callable(value) else value}) != without


@pytest.mark.parametrize(("path", "name"), cases(REFUSED))
def test_a_refused_field_is_named_unless_it_asks_for_nothing(client, path, name):
    value, neutral = REFUSED[name]
    refusal = post(client, path, **{name: value})
    assert (refusal.status_code, refusal.json()["error"]["param"]) == (404 if name == "model" else 400, name)
    assert post(client, path, **{name: neutral}).status_code == 200


@pytest.mark.parametrize("path", FIELDS)
def test_fields_without_bearing_pass_in_silence_and_an_unknown_one_is_logged_once(client, path):
    fields = {name: NO_BEARING[name] for name in FIELDS[path] & set(NO_BEARING)}
    reply(client, path)
    with mock.patch.object(parsing, "_once", OnceLog()), mock.patch.object(log, "warning") as warn:
        assert reply(client, path, **fields) == reply(client, path) == reply(client, path, **dict.fromkeys(REFUSED))
        warn.assert_not_called()
        for _ in range(2):
            reply(client, path, temprature=1)
    assert [call.args[1] for call in warn.call_args_list] == [
        "A request had the field 'temprature', which has no effect."
    ]


@pytest.mark.parametrize("path", FIELDS)
def test_a_stream_interval_groups_all_tokens_but_the_first(client, path):
    sizes, put = [], OutputStream.put

    def noted(outputs, delta):
        sizes.append(len(delta.tokens))
        put(outputs, delta)

    with mock.patch.object(OutputStream, "put", noted):
        reply(client, path, stream=True, stream_interval=3, max_tokens=9, ignore_eos=True)
    assert sizes == [1, 3, 3, 2]


@pytest.mark.parametrize(
    ("foreign", "own"),
    [
        ({"repeat_penalty": 1.7, "n_predict": 9, "max_tokens": None}, {"repetition_penalty": 1.7, "max_tokens": 9}),
        (
            {"options": {"top_k": 3, "seed": 4, "temperature": 2}, "temperature": None},
            {"top_k": 3, "seed": 4, "temperature": 2},
        ),
        ({"n_predict": -1, "grammar": "", "seed": -1, "repeat_last_n": -1}, {}),
        ({"sampling_seed": 4, "temperature": 2}, {"seed": 4, "temperature": 2}),
        ({"format": "json"}, {"response_format": {"type": "json_object"}}),
        ({"max_tokens": 4, "n_predict": 4}, {"max_tokens": 4}),
    ],
)
@pytest.mark.parametrize("path", FIELDS)
def test_another_servers_spelling_means_the_same(client, path, foreign, own):
    reply(client, path)
    assert reply(client, path, **foreign) == reply(client, path, **own)


@pytest.mark.parametrize(
    ("foreign", "own"),
    [
        ({"reasoning": {"enable": False}}, {"enable_thinking": False}),
        ({"reasoning": {"reasoning_effort": "none"}}, {"reasoning_effort": "none"}),
        ({"think": "none"}, {"reasoning_effort": "none"}),
        ({"reasoning": {"max_tokens": 1}} | THINKS_ON, {"thinking_token_budget": 1} | THINKS_ON),
        ({"thinking": {"budget_tokens": 1}} | THINKS_ON, {"thinking_token_budget": 1} | THINKS_ON),
        ({"reasoning": {"exclude": True}} | THINKS_ON, {"include_reasoning": False} | THINKS_ON),
        ({"thinking": {"display": "omitted"}} | THINKS_ON, {"include_reasoning": False} | THINKS_ON),
    ],
)
def test_each_way_to_set_reasoning_means_the_same(client, foreign, own):
    def outcome(fields):
        found = reply(client, CHAT, fields | SAYS_A | TEXT)
        return found["prompt_text"], found["choices"]

    assert outcome(foreign) == outcome(own) != outcome(THINKS_ON if "messages" in own else {})


def test_an_unknown_setting_of_reasoning_is_logged(client):
    with mock.patch.object(parsing, "_once", OnceLog()), mock.patch.object(log, "warning") as warn:
        reply(client, CHAT, reasoning={"efort": "low", "exclude": False})
    assert [call.args[1] for call in warn.call_args_list] == [
        "A request had the field 'reasoning.efort', which has no effect."
    ]


@pytest.mark.slow
def test_documents_that_the_template_leaves_out_are_logged(client, actor):
    body = {"messages": HELLO, "max_tokens": 1, "documents": [{"text": "The sky is blue."}]}
    with mock.patch.object(chat, "_once", OnceLog()), mock.patch.object(log, "warning") as warn:
        client.post(CHAT, json=body)
        warn.assert_not_called()
        actor.post(CHAT, body)
    assert "does not show" in warn.call_args.args[1]


def test_n_predict_of_minus_one_fills_the_context(client):
    found = reply(client, COMPLETE, prompt="x" * 990, max_tokens=None, n_predict=-1, ignore_eos=True)
    assert found["usage"]["total_tokens"] == 1024


@pytest.mark.parametrize(
    ("path", "fields", "param"),
    [
        (COMPLETE, {"n_predict": 3}, "n_predict"),
        (COMPLETE, {"options": {"mirostat": 2}}, "mirostat"),
        (COMPLETE, {"options": 3}, "options"),
        (COMPLETE, {"tools": [{}]}, "tools"),
        (COMPLETE, {"request_id": "a\nb"}, "request_id"),
        (CHAT, {"think": False, "chat_template_kwargs": {"enable_thinking": True}}, "think"),
        (CHAT, {"reasoning": {"enabled": "no"}}, "reasoning"),
        (CHAT, {"cache_prompt": "false"}, "cache_prompt"),
        (CHAT, {"thinking": {"type": "deep"}}, "thinking"),
        ("/tokenize", {"messages": HELLO, "mm_processor_kwargs": {"a": 1}}, "mm_processor_kwargs"),
    ],
)
def test_fields_that_clash_or_are_out_of_place(client, path, fields, param):
    base = {"prompt": "x"} if path == COMPLETE else {"messages": HELLO}
    assert client.post(path, json=base | {"max_tokens": 5} | fields).json()["error"]["param"] == param


@pytest.mark.parametrize(
    "name",
    [
        "add_generation_prompt",
        "continue_final_message",
        "add_special_tokens",
        "chat_template_kwargs",
        "tools",
        "documents",
        "think",
    ],
)
def test_tokenize_gives_the_tokens_of_a_chat_with_the_same_fields(client, name):
    value, beside = HONOURED[name]
    fields = {"messages": beside.get("messages", HELLO), name: value}
    expected = reply(client, CHAT, **fields, return_token_ids=True)["prompt_token_ids"]
    assert client.post("/tokenize", json=fields).json()["tokens"] == expected
    assert client.post("/tokenize", json={"messages": fields["messages"]}).json()["tokens"] != expected


def test_sampling_params_takes_every_keyword_of_vllms():
    defaults = dataclasses.asdict(SamplingParams())
    assert SamplingParams(**{name: defaults[name] for name in SAMPLING_KEYWORDS}) == SamplingParams()
    assert SamplingParams.from_optional(**dict.fromkeys(SAMPLING_KEYWORDS)) == SamplingParams(max_tokens=None)
    for name, value in (("watermarking", True), ("prompt_logprob_token_ids", [[1]]), ("prompt_logprob_start", 1)):
        with pytest.raises(ValueError, match=f"{name} is not supported"):
            SamplingParams(**{name: value})
