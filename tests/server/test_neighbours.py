"""Costly requests are refused or contained. benchmarks/neighbours.py has the times."""

import contextlib
import json
import os
import signal
import socket
from urllib.parse import urlsplit

import httpx
import psutil
import pytest

from firstlight.config import limits
from support import checkpoints
from support.ranks import all_end
from support.servers import run, serving, wait_until

ROUTE, CHAT = "/v1/completions", "/v1/chat/completions"
LETTERS = {"prompt": "x", "guided_regex": "[a-z]{900}", "max_tokens": 900, "seed": 0}
LINKS = {f"d{at}": {"type": "array", "items": {"$ref": f"#/$defs/d{at + 1}"}} for at in range(3500)} | {"d3500": {}}
CHAIN = {"type": "object", "properties": {"a": {"$ref": "#/$defs/d0"}}, "$defs": LINKS}
RULES = "start: R0\n" + "".join(f"R{at}: R{at + 1}\n" for at in range(15_000)) + 'R15000: "a"'
SLOW = {"prompt": "x", "guided_regex": "((a{1000}){1000}){1000}"}


@pytest.fixture(scope="module")
def server(tiny):
    with serving(tiny, "--shutdown-timeout", 2) as server:
        yield server


def descendants(server):
    return psutil.Process(server.process.pid).children(recursive=True)


def workers(server):
    return [item for item in descendants(server) if item.ppid() != server.process.pid]


def connect(server, content=b""):
    link = socket.create_connection(("127.0.0.1", urlsplit(server.url).port), timeout=60)
    link.sendall(content)
    return link


def sent(server, body):
    content = json.dumps(body).encode()
    return connect(server, f"POST {ROUTE} HTTP/1.1\r\nContent-Length: {len(content)}\r\n\r\n".encode() + content)


def slow_worker(server):
    """Only a worker of the last tier gets this far."""
    with contextlib.suppress(psutil.Error):
        return next(
            (item for item in workers(server) if item.status() == "running" and item.cpu_times().user > 0.6), None
        )


@pytest.mark.parametrize(
    "body",
    [
        {"guided_json": CHAIN},
        {"guided_grammar": RULES},
        {"tools": [{"type": "function", "function": {"name": "f", "parameters": CHAIN}}]},
    ],
    ids=["schema", "grammar", "tool"],
)
def test_a_grammar_that_crashes_the_library_costs_only_its_own_request(server, body):
    forced = {"tool_choice": "required"} if "tools" in body else {}
    chat = {"messages": [{"role": "user", "content": "x"}], "truncate_prompt_tokens": 9}
    response = server.post(CHAT, chat | body | forced)
    assert (response.status_code, "cannot be enforced" in response.text) == (400, True), response.text
    assert len(server.post(ROUTE, LETTERS | {"max_tokens": 5}).json()["choices"][0]["text"]) >= 5


@pytest.mark.parametrize("victims", [pytest.param(workers, marks=pytest.mark.slow), descendants])
def test_a_stream_outlives_the_process_that_makes_its_masks(server, victims):
    expected = server.post(ROUTE, LETTERS).json()["choices"][0]["text"]
    with httpx.stream("POST", server.url + ROUTE, json=LETTERS | {"stream": True}, trust_env=False) as response:
        lines = filter(None, response.iter_lines())
        chunks = [next(lines)]
        for process in victims(server):
            process.kill()
        chunks += list(lines)[:-1]
    assert "".join(json.loads(chunk[6:])["choices"][0]["text"] for chunk in chunks) == expected


def test_a_slow_grammar_blocks_no_other_and_ends_with_its_client(tiny):
    with serving(tiny) as server:
        with sent(server, SLOW):
            worker = wait_until(lambda: slow_worker(server))
            worker.suspend()  # so that it can neither finish nor reach its limit
            assert server.post(ROUTE, LETTERS | {"max_tokens": 5}).status_code == 200
        wait_until(lambda: not worker.is_running())


@pytest.mark.parametrize("blow", [signal.SIGTERM, signal.SIGKILL])
def test_a_check_that_never_ends_does_not_outlast_the_server(tiny, blow):
    with serving(tiny, "--shutdown-timeout", 1) as server, sent(server, SLOW) as link:
        wait_until(lambda: slow_worker(server)).suspend()
        children = descendants(server)
        server.process.send_signal(blow)
        assert server.process.wait(60) == (0 if blow == signal.SIGTERM else -blow)
        assert blow == signal.SIGKILL or link.recv(100).startswith(b"HTTP/1.1 503")
        assert all_end(children)


@pytest.mark.parametrize(
    ("route", "body", "words"),
    [
        (CHAT, {"messages": [{"role": "user", "content": ""}] * 50_001}, "50,001 messages"),
        (ROUTE, {"prompt": [5] * 1000, "n": 128, "echo": True, "logprobs": 20}, "logprobs in its reply"),
        (ROUTE, {"prompt": "x", "n": 128, "logprobs": 20, "ignore_eos": True, "max_tokens": 900}, "logprobs in its"),
        (
            CHAT,
            {"messages": [{"role": "assistant", "content": "a " * 300_000}], "echo": True, "n": 128}
            | {"truncate_prompt_tokens": 9},
            "bytes to echo",
        ),
        ("/tokenize", {"prompt": "1 " * 5_000_000}, "counts up to 500,000 tokens"),
        ("/detokenize", {"tokens": [5] * 500_001}, "500,001 tokens"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_limits(server, route, body, words):
    response = server.post(route, body)
    assert (response.status_code, words in response.text) == (400, True), response.text[:300]


def test_logprobs_that_cannot_be_foreseen_are_counted_as_they_come(actor, monkeypatch):
    monkeypatch.setattr(limits, "LOGPROBS", 100)
    actor.say("a long reply " * 5)
    body = {"prompt": "x", "logprobs": 5, "max_tokens": 99}
    assert "more than 100 logprobs" in actor.post(ROUTE, body).text
    assert actor.post(ROUTE, body | {"max_tokens": 16}).status_code == 200


def test_a_large_reply_is_the_sum_of_small_ones(server):
    body = {"prompt": [7] * 300, "echo": True, "logprobs": 20, "max_tokens": 2, "seed": 0}
    many = server.post(ROUTE, body | {"n": 4}).json()["choices"]
    streamed = json.loads(server.post(ROUTE, body | {"stream": True, "max_tokens": 1}).text[6:].split("\n")[0])
    assert many[3] | {"index": 0} == server.post(ROUTE, body | {"seed": 3}).json()["choices"][0]
    assert streamed["choices"][0]["logprobs"]["top_logprobs"] == many[0]["logprobs"]["top_logprobs"][:301]


@pytest.mark.parametrize(
    ("opening", "status"),
    [
        (b"POST /v1/completions HTTP/1.1\r\nX: ", b"408"),
        (b"GET /health HTTP/1.1\r\n\r\nGET /health HTTP/1.1\r\nX: ", b"408"),
        (b"POST /v1/completions HTTP/1.1\r\nContent-Length: 9000000\r\n\r\n", b"408"),
        (b"GET /health HTTP/1.1\r\nContent-Length: 9000000\r\n\r\n", b"200"),
        (b"GET /health HTTP/1.1\r\nX: " + b"a" * 300_000, b"431"),
    ],
    ids=["headers", "the next request's", "body", "unread body", "large headers"],
)
def test_a_trickle_loses_its_connection(actor, monkeypatch, opening, status):
    monkeypatch.setattr(limits, "HEADER_SECONDS", 0.3 if len(opening) < 1000 else 60)
    monkeypatch.setattr(limits, "BODY_SECONDS", 0.3)
    received = bytearray()

    def is_closed():
        try:
            received.extend(piece := link.recv(9000))
        except BlockingIOError:
            with contextlib.suppress(ConnectionError):
                link.send(b"a")
            return False
        except ConnectionError:
            return True
        return not piece

    with connect(actor, opening) as link:
        link.setblocking(False)
        wait_until(is_closed, 50)
    assert received.rpartition(b"HTTP/1.1 ")[2].startswith(status)


def test_endless_trailers_lose_their_connection(actor):
    opening = b"POST /v1/completions HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n0\r\n"
    with connect(actor, opening) as link, pytest.raises(ConnectionError):
        link.sendall(b"a: b\r\n" * 5_000_000)


def test_a_client_that_reads_nothing_loses_its_connection(actor, monkeypatch):
    monkeypatch.setattr(limits, "UNREAD_SECONDS", 0.2)
    body = {
        "prompt": [7] * 900,
        "n": 30,
        "echo": True,
        "logprobs": 20,
        "max_tokens": 1,
        "return_tokens_as_token_ids": True,
    }
    with sent(actor, body) as link:
        link.recv(1)
        ends = {item.raddr for item in psutil.Process().net_connections()}
        assert link.getsockname() in ends
        wait_until(lambda: link.getsockname() not in {item.raddr for item in psutil.Process().net_connections()})


@pytest.mark.parametrize("flag", ["--served-model-name", "--api-key", "--root-path", "--allowed-origins"])
def test_a_flag_that_no_reply_could_hold_is_refused(tiny, flag):
    result = run("serve", tiny, "--port", 0, flag, os.fsdecode(b"/caf\xe9"))
    assert (result.returncode, f"{flag} is not valid" in result.stderr) == (2, True), result.stderr


def test_a_folder_whose_name_is_not_utf_8(tiny, tmp_path):
    with serving(checkpoints.copy(tiny, tmp_path / os.fsdecode(b"caf\xe9"))) as server:
        name = server.get("/v1/models").json()["data"][0]["id"]
        assert server.post(ROUTE, {"prompt": "x", "model": name}).json()["model"] == str(tmp_path / "caf?")
        assert server.get("/metrics").status_code == 200
