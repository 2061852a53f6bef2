"""What replies hold, as vLLM's clients and the openai SDK's strict types expect it."""

import json
import threading
from unittest import mock

import openai
import pytest
from prometheus_client.parser import text_string_to_metric_families

from firstlight.engine.core import Engine
from firstlight.server import endpoint
from support import checkpoints
from support.chats import CHAT, COMPLETE, HELLO, WEATHER, answer, hermes
from support.kernels import quick_only
from support.reply_formats import FAMILIES
from support.scripted import scripted

BATCH = f"{CHAT}/batch"
CONTINUOUS = {"include_usage": True, "continuous_usage_stats": True}


def choice(server, **body):
    response = server.post(COMPLETE, {"prompt": "x", "max_tokens": 1} | body)
    assert response.status_code == 200, response.text
    return response.json()["choices"][0]


@pytest.mark.parametrize("stream", [False, True])
def test_chat_passes_strict_validation_and_takes_its_own_message_back(actor, stream):
    client = openai.OpenAI(base_url=f"{actor.url}/v1", api_key="none", _strict_response_validation=True)
    actor.say("<think>hm</think>Looking." + hermes())
    options = {"stream": True, "stream_options": CONTINUOUS} if stream else {}
    reply = client.chat.completions.create(
        model="m", messages=HELLO, tools=[WEATHER], temperature=0, logprobs=True, top_logprobs=2, **options
    )
    last = list(reply)[-1] if stream else reply
    assert last.usage.completion_tokens_details.reasoning_tokens == 2
    if not stream:
        assert (
            actor.post(
                CHAT, {"messages": [*HELLO, reply.choices[0].message.model_dump(), *HELLO], "max_tokens": 1}
            ).status_code
            == 200
        )
        assert client.completions.create(model="m", prompt="x", logprobs=1, max_tokens=2).usage.completion_tokens == 2


def test_what_was_not_asked_for_is_null(actor):
    text, chat = choice(actor), actor.post(CHAT, {"messages": HELLO, "max_tokens": 1}).json()
    assert [text[name] for name in ("prompt_logprobs", "token_ids", "prompt_token_ids", "logprobs")] == [None] * 4
    assert [chat[name] for name in ("prompt_logprobs", "prompt_token_ids", "prompt_text", "service_tier")] == [None] * 4
    assert (chat["choices"][0]["token_ids"], chat["choices"][0]["message"]["refusal"]) == (None, None)


def test_continuous_usage_counts_each_choice_from_zero(actor):
    actor.say("abc")
    *chunks, last = actor.events(
        CHAT, {"messages": HELLO, "n": 2, "stream_options": CONTINUOUS, "return_token_ids": True}
    )
    counts = [0, 0]
    for chunk in chunks:
        (piece,) = chunk["choices"]
        counts[piece["index"]] += len(piece.get("token_ids") or ())
        assert chunk["usage"]["completion_tokens"] == counts[piece["index"]]
    assert (chunks[0]["usage"]["completion_tokens"], last["usage"]["completion_tokens"]) == (0, 8)


def test_each_map_of_logprobs_starts_with_the_token_at_its_place(actor):
    actor.say("q")
    logprobs = choice(actor, prompt="words", echo=True, logprobs=2, return_tokens_as_token_ids=True)["logprobs"]
    assert [next(iter(top)) for top in logprobs["top_logprobs"][1:]] == logprobs["tokens"][1:]
    assert any(len(top) == 3 for top in logprobs["top_logprobs"][1:])


def test_listed_tokens_come_beside_the_sampled_one(actor):
    actor.say([70])
    fields = {"logprob_token_ids": [200, 100], "return_tokens_as_token_ids": True, "max_tokens": 1}
    text = choice(actor, logprobs=1, **fields)["logprobs"]["top_logprobs"][0]
    chat = actor.post(CHAT, {"messages": HELLO, "logprobs": True} | fields).json()["choices"][0]["logprobs"]["content"][
        0
    ]
    assert list(text) == [top["token"] for top in chat["top_logprobs"]] == [f"token_id:{own}" for own in (70, 200, 100)]
    assert actor.post(COMPLETE, {"prompt": "x"} | fields).json()["error"]["param"] == "logprob_token_ids"


@pytest.mark.parametrize("prompt", ["abcdef", "ab" + "c" * 200_000 + "ef"], ids=["short", "long"])
def test_either_side_of_a_prompt_can_be_cut(actor, prompt):
    actor.say("")
    for content in (prompt, actor.encode(prompt[:3] + prompt[-3:])):
        cut = {"prompt": content, "truncate_prompt_tokens": 2, "echo": True}
        assert [choice(actor, **cut, truncation_side=side)["text"] for side in ("right", "left", None)] == [
            "ab",
            "ef",
            "ef",
        ]


def test_a_request_id_comes_from_the_header_or_else_the_body(actor):
    body = {"messages": HELLO, "max_tokens": 1, "request_id": "é 1"}
    own, led = actor.post(CHAT, body), actor.post(CHAT, body, headers={"X-Request-Id": "led"})
    assert (own.json()["id"], own.headers["x-request-id"], led.json()["id"]) == (
        "chatcmpl-é 1",
        "%C3%A9%201",
        "chatcmpl-led",
    )


def test_a_batch_answers_each_conversation_as_it_would_alone(actor):
    actor.say("", end="")
    shared, conversations = (
        {"max_tokens": 4, "temperature": 0, "logprobs": True},
        [[{"role": "user", "content": text}] for text in ("a", "b" * 40, "c")],
    )
    alone = [actor.post(CHAT, shared | {"messages": messages}).json() for messages in conversations]
    batch = actor.post(BATCH, shared | {"messages": conversations}).json()
    for index, (found, expected) in enumerate(zip(batch["choices"], alone, strict=True)):
        assert found.items() >= (expected["choices"][0] | {"index": index}).items()
    assert batch["usage"]["total_tokens"] == sum(reply["usage"]["total_tokens"] for reply in alone)
    for fields in ({"messages": HELLO}, {"messages": []}, {"messages": [[]]}, {"n": 2}, {"stream": True}):
        assert actor.post(BATCH, {"messages": conversations} | fields).json()["error"]["param"] == next(iter(fields))


def test_beams_come_best_first_and_honour_stop_strings(actor):
    actor.say("", end="")
    body = {
        "prompt": ["x", "y"],
        "use_beam_search": True,
        "n": 3,
        "temperature": 0,
        "max_tokens": 4,
        "logprobs": 0,
        "allowed_token_ids": [70, 71],
    }
    choices = actor.post(COMPLETE, body).json()["choices"]
    for beams in (choices[:3], choices[3:]):
        totals = [sum(beam["logprobs"]["token_logprobs"]) for beam in beams]
        assert (len({beam["text"] for beam in beams}), totals) == (3, sorted(totals, reverse=True))
    assert sorted(chunk["choices"][0]["text"] for chunk in actor.events(COMPLETE, body)) == sorted(
        beam["text"] for beam in choices
    )
    assert [beam["text"] for beam in actor.post(COMPLETE, body | {"n": 1, "best_of": 3}).json()["choices"]] == [
        beam["text"] for beam in choices[::3]
    ]
    stopped = actor.post(COMPLETE, body | {"prompt": "x", "stop": ["d", "ee"]}).json()["choices"]
    assert sorted((beam["text"], beam["stop_reason"]) for beam in stopped) == [("", "d"), ("", "ee"), ("e", "d")]
    assert len(actor.post(COMPLETE, body | {"prompt": "x", "max_tokens": 1}).json()["choices"]) == 2


def test_a_silent_stream_is_kept_alive(actor):
    actor.say("a")
    released, step = threading.Event(), Engine.step
    with (
        mock.patch.object(endpoint, "KEEP_ALIVE_SECONDS", 0.01),
        mock.patch.object(Engine, "step", lambda engine: released.wait(60) and step(engine)),
        actor.client().completions.with_streaming_response.create(model="m", prompt="x", stream=True) as response,
    ):
        lines = filter(None, response.iter_lines())
        assert next(lines) == ": keep-alive"
        released.set()
        chunks = [json.loads(line[6:]) for line in lines if line.startswith("data: {")]
    assert "".join(chunk["choices"][0]["text"] for chunk in chunks) == "a"


@pytest.mark.parametrize("name", quick_only(["xml", "gemma", "harmony"], "harmony"))
def test_a_thinking_budget_ends_the_reasoning_in_each_format(tiny, tmp_path, name):
    family = FAMILIES[name]
    with scripted(family.write(checkpoints.copy(tiny, tmp_path / name))) as server:
        before, after = family.thought.split("hm")
        closer, rest = (
            len(server.encode(before + "abc" + after.lstrip())),
            family.before_answer + '"ok"' + family.special[2],
        )
        script = server.encode(before + "abc" + after.lstrip() + rest)
        place = len(server.encode(before + "abc"))
        assert place < closer
        server.say([*script[:place], *server.encode("d"), *script[place + 1 :]])  # it would reason on
        budget = {"thinking_token_budget": 3 + len(before.partition("<|channel>")[2]), "max_tokens": 80}
        expected = {"reasoning": "abc", "content": '"ok"', "calls": [], "finish": "stop"}
        assert answer(server, **budget) == answer(server, **budget, guided_json={"type": "string"}) == expected
        assert answer(server, max_tokens=place + 1)["reasoning"] == "abcd"
        usage = server.post(CHAT, {"messages": HELLO} | budget).json()["usage"]
        assert usage["completion_tokens_details"]["reasoning_tokens"] == budget["thinking_token_budget"]


def test_a_thinking_budget_lets_a_character_end_needs_an_answer_and_spares_a_plain_reply(actor):
    actor.say("<think>北?ok")
    assert answer(actor, thinking_token_budget=1) == {"reasoning": "北", "content": "ok", "calls": [], "finish": "stop"}
    actor.say([*actor.encode("<think>a? "), 2, *actor.encode("k<|im_end|>")])  # it would end with no answer
    assert answer(actor, thinking_token_budget=1)["content"].endswith("k")
    actor.say("No <think>need")
    assert answer(actor, thinking_token_budget=0)["content"] == "No <think>need"


@pytest.fixture(scope="module")
def prefixed(tiny):
    with scripted(
        tiny,
        root_path="/llm",
        api_key="k",
        max_logprobs=-1,
        max_num_queued_reqs=4,
        scheduling_policy="priority",
        enable_per_request_metrics=True,
        enable_tokenizer_info_endpoint=True,
    ) as server:
        yield server


def test_routes_answer_with_and_without_the_root_path(prefixed):
    for prefix in ("", "/llm"):
        assert prefixed.get(f"{prefix}/health").status_code == 200
        assert prefixed.get(f"{prefix}/v1/models").status_code == 401
        assert prefixed.get(f"{prefix}/v1/models", headers={"X-Api-Key": "k"}).status_code == 200
    assert prefixed.get("/llmx/health", headers={"X-Api-Key": "k"}).status_code == 404


@pytest.mark.slow
@pytest.mark.parametrize("given", ["/v1", "/tokenize", "/page", "llm/", "/"])
def test_a_root_path_like_a_route_or_with_odd_slashes(tiny, given):
    with scripted(tiny, root_path=given, api_key="k") as server:
        for prefix in ("", f"/{given.strip('/')}".rstrip("/")):
            for path in ("/", "/page/main.js", "/health"):
                assert server.get(prefix + path).status_code == 200, prefix + path
            assert server.get(f"{prefix}/v1/models").status_code == 401
            assert server.get(f"{prefix}/v1/models", headers={"X-Api-Key": "k"}).status_code == 200
            assert server.post(f"{prefix}/tokenize", {"prompt": "a"}, headers={"X-Api-Key": "k"}).json()["count"] == 1


def test_minus_one_asks_for_the_whole_vocabulary_where_that_is_allowed(actor, prefixed):
    body = {"messages": HELLO, "max_tokens": 1, "logprobs": True, "top_logprobs": -1, "prompt_logprobs": -1}
    reply = prefixed.post(CHAT, body, headers={"X-Api-Key": "k"}).json()
    assert len(reply["choices"][0]["logprobs"]["content"][0]["top_logprobs"]) == len(reply["prompt_logprobs"][1]) == 331
    assert "--max-logprobs" in actor.post(CHAT, body).json()["error"]["message"]


def test_metrics_of_requests_sources_and_rejections(prefixed):
    def read():
        samples = [
            item for family in text_string_to_metric_families(prefixed.get("/metrics").text) for item in family.samples
        ]
        return {
            item.name[5:] + item.labels.get("reason", item.labels.get("source", "")): item.value for item in samples
        }

    prefixed.say("four")
    before = read()
    for n in (1, 3, 5):
        prefixed.post(COMPLETE, {"prompt": "z" * 20, "n": n, "max_tokens": 9}, headers={"X-Api-Key": "k"})
    expected = {
        "request_params_n_sum": 4,
        "request_params_n_count": 2,
        "request_params_max_tokens_sum": 36,
        "request_max_num_generation_tokens_sum": 10,
        "request_num_preemptions_count": 4,
        "request_prefill_kv_computed_tokens_sum": 32,
        "prompt_tokens_cached_total": 48,
        "prompt_tokens_by_source_totallocal_compute": 32,
        "iteration_tokens_total_sum": 32 + 20,
        "admission_rejections_totalmax_num_queued_reqs": 1,
        "num_requests_waiting_by_reasoncapacity": 0,
    }
    after = read()
    assert {name: after[name] - before[name] for name in expected} == expected


def test_metrics_give_the_size_of_the_cache(actor):
    families = {family.name: family for family in text_string_to_metric_families(actor.get("/metrics").text)}
    labels = families["vllm:cache_config_info"].samples[0].labels
    tokens = int(labels["block_size"]) * int(labels["num_gpu_blocks"])
    assert (int(labels["kv_cache_size_tokens"]), float(labels["kv_cache_max_concurrency"])) == (tokens, tokens / 1024)


def test_a_reply_has_its_timings_where_the_server_is_asked_to_add_them(actor, prefixed):
    prefixed.say("four")
    client, body = prefixed.client("k"), {"model": "m", "prompt": "x"}
    *chunks, last = client.completions.create(**body, stream=True, stream_options={"include_usage": True})
    for timings in (client.completions.create(**body).metrics, last.metrics):
        assert min(timings.values()) > 0
        assert timings["generation_time_ms"] == pytest.approx(4 * timings["mean_itl_ms"])
        milliseconds = timings["time_to_first_token_ms"] + timings["generation_time_ms"]
        assert timings["tokens_per_second"] == pytest.approx(5000 / milliseconds)
    assert not any("metrics" in chunk.model_extra for chunk in chunks)
    assert actor.post(COMPLETE, body).json()["metrics"] is None
    *_, last = client.completions.create(**body, max_tokens=1, stream=True, stream_options={"include_usage": True})
    assert "mean_itl_ms" not in last.metrics
    assert client.completions.create(**body, max_tokens=1).metrics["mean_itl_ms"] is None


def test_a_priority_in_the_header_overrules_the_bodys(actor, prefixed):
    body, headers = {"prompt": "x", "max_tokens": 1}, {"X-Api-Key": "k", "X-Vllm-Priority": "-3"}
    with mock.patch.object(Engine, "add", autospec=True, side_effect=Engine.add) as add:
        prefixed.post(COMPLETE, body | {"priority": 5}, headers=headers)
        actor.post(COMPLETE, body, headers=headers)  # which serves in order of arrival
    assert [call.args[1].priority for call in add.call_args_list] == [-3, 0]
    refusal = prefixed.post(COMPLETE, body, headers=headers | {"X-Vllm-Priority": "high"})
    assert refusal.json()["error"]["param"] == "priority"


def test_tokenizer_info_is_served_on_request(actor, prefixed):
    found = prefixed.get("/tokenizer_info", headers={"X-Api-Key": "k"}).json()
    assert (found["eos_token"], found["chat_template"]) == ("<|im_end|>", checkpoints.TEMPLATE)
    assert actor.get("/tokenizer_info").status_code == 404
