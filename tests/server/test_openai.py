"""The official client against a real server and a real model."""

import openai
import pytest

from support.servers import serving

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


@pytest.fixture(scope="module")
def server(smol):
    with serving(smol, "--served-model-name", "m", "alias", "--max-model-len", "512") as running:
        yield running


@pytest.fixture(scope="module")
def client(server):
    return server.client()


def test_it_listens_on_loopback_and_describes_itself(server, client):
    assert server.url.startswith("http://127.0.0.1:")
    assert [(model.id, model.max_model_len) for model in client.models.list()] == [("m", 512), ("alias", 512)]
    assert (server.get("/health").status_code, server.get("/health").content) == (200, b"")
    assert set(server.get("/version").json()) == {"version"}


def test_chat_streamed_and_not(client):
    ask = {"model": "alias", "messages": QUESTION, "temperature": 0, "logprobs": True, "top_logprobs": 2}
    whole = client.chat.completions.create(**ask)
    *chunks, last = client.chat.completions.create(**ask, stream=True, stream_options={"include_usage": True})
    choice, pieces = whole.choices[0], [chunk.choices[0] for chunk in chunks]
    assert "Paris" in choice.message.content
    assert (whole.model, choice.finish_reason, len(choice.logprobs.content)) == (
        "m",
        "stop",
        whole.usage.completion_tokens,
    )
    assert (pieces[0].delta.role, pieces[0].delta.content) == ("assistant", "")
    assert "".join(piece.delta.content or "" for piece in pieces) == choice.message.content
    assert [entry for piece in pieces[1:] for entry in piece.logprobs.content] == choice.logprobs.content
    assert [piece.finish_reason for piece in pieces if piece.finish_reason] == ["stop"]
    assert (last.choices, last.usage.total_tokens) == ([], whole.usage.total_tokens)
    assert last.usage.prompt_tokens_details.cached_tokens == 32


def test_prompt_batches_count_each_prompt_once(client):
    reply = client.completions.create(
        model="m", prompt=["One, two,", "a"], n=2, seed=1, extra_body={"ignore_eos": True}
    )
    assert [choice.index for choice in reply.choices] == [0, 1, 2, 3]
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (5, 64)


@pytest.mark.parametrize("max_tokens", [0, 2])
def test_scoring_with_echo(client, max_tokens):
    ask = {"model": "m", "echo": True, "logprobs": 1, "max_tokens": max_tokens, "temperature": 0}
    choice = client.completions.create(**ask, prompt="One, two, three", extra_body={"return_token_ids": True}).choices[
        0
    ]
    scores = choice.logprobs
    assert "".join(scores.tokens) == choice.text
    assert len(scores.tokens) == len(choice.prompt_token_ids) + len(choice.token_ids) == 5 + max_tokens
    assert (scores.token_logprobs[0], scores.top_logprobs[0], scores.text_offset[:3]) == (None, None, [0, 3, 4])
    assert all(
        top[token] == value
        for token, value, top in list(zip(scores.tokens, scores.token_logprobs, scores.top_logprobs, strict=True))[1:]
    )
    by_ids = client.completions.create(**ask, prompt=choice.prompt_token_ids).choices[0]
    assert (by_ids.text, by_ids.logprobs) == (choice.text, scores)


def test_prompt_logprobs(server):
    choice = server.post("/v1/completions", {"prompt": [1, 2, 3], "prompt_logprobs": 1}).json()["choices"][0]
    assert choice["prompt_logprobs"][0] is None
    assert set(choice["prompt_logprobs"][2]["3"]) == {"logprob", "rank", "decoded_token"}


def test_a_stop_string_is_cut(client):
    choice = client.completions.create(model="m", prompt="1, 2, 3, 4,", temperature=0, stop=[", 7"]).choices[0]
    assert (choice.text, choice.finish_reason, choice.stop_reason) == (" 5, 6", "stop", ", 7")


def test_errors_reach_the_client_as_its_own_types(client):
    with pytest.raises(openai.NotFoundError, match="m, alias"):
        client.chat.completions.create(model="other", messages=QUESTION)
    with pytest.raises(openai.BadRequestError, match="maximum context length is 512 tokens"):
        client.completions.create(model="m", prompt=[5] * 600, stream=True)


def test_the_api_key(tiny):
    with serving(tiny, "--api-key", "first-secret", "second-secret") as server:
        with pytest.raises(openai.AuthenticationError):
            server.client("wrong").models.list()
        assert server.client("second-secret").models.list().data
        assert server.get("/health").status_code == 200
        assert "secret" not in server.log
