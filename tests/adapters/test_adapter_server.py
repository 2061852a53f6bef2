"""Adapters through the HTTP APIs."""

import json
import shutil
import sys
from contextlib import contextmanager
from pathlib import Path

import httpx
import pytest

from firstlight.config.resolve import resolve
from firstlight.server.address import listen, url_of
from firstlight.server.serve import serving_in_background
from firstlight.startup.start import start
from support.servers import Server, serving, wait_until

PROMPT = list(range(10, 50))
HELLO = [{"role": "user", "content": "Hello"}]
COMMON = {"served_model_name": "m", "threads": 1}
LOAD, UNLOAD = "/v1/load_lora_adapter", "/v1/unload_lora_adapter"


@contextmanager
def served(settings):
    started, switch = start(settings), sys.getswitchinterval()
    with listen("127.0.0.1", 0) as listener, serving_in_background(started, listener):
        yield Server(url_of(listener))
    sys.setswitchinterval(switch)


@pytest.fixture(scope="module")
def server(tiny, tuned):
    modules = [f"{name}={tuned[name][0].path}" for name in ("plain", "regex")]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("VLLM_ALLOW_RUNTIME_LORA_UPDATING", "True")
        settings = resolve({"model": tiny, "lora_modules": modules, "max_cpu_loras": 2, **COMMON})
    with served(settings) as own:
        yield own


def body(model, tokens=6):
    return {"model": model, "prompt": PROMPT, "max_tokens": tokens, "temperature": 0, "ignore_eos": True}


def answer(server, model, tokens=6):
    reply = server.post("/v1/completions", body(model, tokens) | {"return_token_ids": True}).json()
    assert reply["model"] == model
    return reply["choices"][0]["token_ids"]


def test_each_api_takes_an_adapters_name_as_its_model(server):
    def texts(model):
        common = {"model": model, "temperature": 0}
        chat = server.post("/v1/chat/completions", common | {"messages": HELLO, "max_tokens": 8}).json()
        message = server.post("/v1/messages", common | {"messages": HELLO, "max_tokens": 8}).json()
        response = server.post("/v1/responses", common | {"input": "Hello", "max_output_tokens": 8}).json()
        assert {chat["model"], message["model"], response["model"]} == {model}
        parts = message["content"][0], response["output"][0]["content"][0]
        return {chat["choices"][0]["message"]["content"], *(part["text"] for part in parts)}

    base, adapted = texts("m"), texts("plain")
    assert len(base) == len(adapted) == 1
    assert base != adapted
    assert server.post("/tokenize", {"model": "plain", "prompt": "a"}).status_code == 200


def test_they_are_listed_with_their_parent(server, tuned):
    cards = server.get("/v1/models").json()["data"]
    assert [(card["id"], card["parent"]) for card in cards] == [("m", None), ("plain", "m"), ("regex", "m")]
    assert server.get("/v1/models/regex").json()["root"] == tuned["regex"][0].path
    assert "This server has: m, plain, regex" in server.post("/v1/completions", body("other")).text


def test_anthropics_sdk_reads_the_list(server):
    import anthropic

    client = anthropic.Anthropic(base_url=server.url, api_key="none", _strict_response_validation=True)
    assert [card.display_name for card in client.models.list()] == ["m", "plain", "regex"]
    assert client.models.retrieve("plain").max_input_tokens == 2048


def test_the_metrics_name_those_in_use(server):
    def line():
        return next(own for own in server.get("/metrics").text.splitlines() if own.startswith("vllm:lora_requests"))

    assert 'max_lora="2",running_lora_adapters="",waiting_lora_adapters=""' in line()
    asked = body("regex", 1900) | {"stream": True, "n": 64, "temperature": 1}
    with httpx.stream("POST", f"{server.url}/v1/completions", json=asked, trust_env=False) as reply:
        assert reply.status_code == 200, reply.read()
        wait_until(lambda: 'running_lora_adapters="regex"' in line())
    wait_until(lambda: "regex" not in line())


def test_loading_replacing_and_unloading(server, tuned, tmp_path):
    plain, regex, named = answer(server, "plain"), answer(server, "regex"), {"lora_name": "org/new"}
    folder = shutil.copytree(tuned["plain"][0].path, tmp_path / "new")
    asked = named | {"lora_path": str(folder)}
    assert server.post(LOAD, asked).text == "Success: LoRA adapter 'org/new' added successfully."
    assert answer(server, "org/new") == plain != regex
    shutil.copytree(tuned["regex"][0].path, folder, dirs_exist_ok=True)
    assert "already been loaded" in server.post(LOAD, asked).json()["error"]["message"]
    assert server.post(LOAD, asked | {"load_inplace": True}).status_code == 200
    assert answer(server, "org/new") == regex
    (folder / "adapter_config.json").write_text("{")
    assert server.post(LOAD, asked | {"load_inplace": True}).status_code == 400
    assert answer(server, "org/new") == regex  # as it was
    assert answer(server, "plain") == plain  # which is read again, as only two stay in memory
    assert server.post(UNLOAD, named).text == "Success: LoRA adapter 'org/new' removed successfully."
    assert [server.post(*call).status_code for call in [(UNLOAD, named), ("/v1/completions", body("org/new"))]] == [
        404
    ] * 2


def test_a_stream_outlives_its_adapter(server, tuned):
    assert server.post(LOAD, {"lora_name": "brief", "lora_path": tuned["one layer"][0].path}).status_code == 200
    expected, asked = answer(server, "brief", 150), body("brief", 150) | {"stream": True, "return_token_ids": True}
    with httpx.stream("POST", f"{server.url}/v1/completions", json=asked, trust_env=False) as reply:
        assert server.post(UNLOAD, {"lora_name": "brief"}).status_code == 200
        chunks = [json.loads(line[6:]) for line in reply.iter_lines() if line.startswith("data: {")]
    assert [token for chunk in chunks for token in chunk["choices"][0]["token_ids"]] == expected


@pytest.mark.parametrize(
    ("fields", "status", "words"),
    [
        ({"lora_name": "m", "lora_path": "/absent"}, 400, "the model's own name"),
        ({"lora_name": "a", "lora_path": "/absent/adapter"}, 404, "There is no folder"),
        ({"lora_name": "a", "lora_path": "/" + "a" * 3000 + "/b"}, 404, "There is no folder"),
        ({"lora_name": "a", "lora_path": "/a\0b"}, 400, "lora_path"),
        ({"lora_name": "", "lora_path": "/absent"}, 400, "lora_name"),
        ({"lora_name": "a"}, 400, "lora_path"),
    ],
)
def test_a_wrong_load_is_explained(server, fields, status, words):
    reply = server.post(LOAD, fields)
    assert (reply.status_code, words in reply.json()["error"]["message"]) == (status, True)


def test_without_the_switch_nothing_is_loaded(tiny, tuned):
    with served(resolve({"model": tiny, "enable_lora": True, **COMMON})) as server:
        for path in (LOAD, UNLOAD):
            reply = server.post(path, {"lora_name": "a", "lora_path": tuned["plain"][0].path})
            assert (reply.status_code, "VLLM_ALLOW_RUNTIME_LORA_UPDATING" in reply.text) == (404, True)


@pytest.mark.slow
def test_a_hub_id(server, tiny, tuned, tmp_path):
    from start.test_downloads import environment, mirror

    files = {path.name: path.read_bytes() for path in Path(tuned["plain"][0].path).iterdir()} | {"optimizer.pt": b"."}
    with mirror(files) as (url, asked):
        variables = environment(tmp_path, HF_ENDPOINT=url, VLLM_ALLOW_RUNTIME_LORA_UPDATING="1")
        with serving(tiny, "--lora-modules", "plain=owner/sql", "--threads", 1, env=variables) as other:
            assert answer(other, "plain") == answer(server, "plain")
            assert other.post(LOAD, {"lora_name": "b", "lora_path": "owner/absent"}).status_code == 404
    assert not any("optimizer" in path for path in asked)
