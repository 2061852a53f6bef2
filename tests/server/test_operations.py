"""What an operator relies on: the key, TLS, CORS, metrics, traces, limits, leaving clients and shutdown."""

import json
import signal
import socket
import ssl
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from unittest import mock

import httpx
import pytest
import trustme
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from prometheus_client.parser import text_string_to_metric_families

from firstlight.server.address import is_exposed
from firstlight.server.posts import POSTS
from support.chats import CHAT, COMPLETE, HELLO
from support.injection import faulty_environment
from support.scripted import scripted
from support.servers import mock_site, serving, wait_until

KEY = {"Authorization": "Bearer k"}
LONG = {"prompt": "x", "max_tokens": 2000, "ignore_eos": True, "return_token_ids": True}
ENDLESS = LONG | {"n": 64, "stream": True}


def send(server, body):
    """A client that sends a request and reads nothing."""
    connection, content = socket.socket(), json.dumps(body).encode()
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
    connection.connect(("127.0.0.1", httpx.URL(server.url).port))
    head = f"POST {COMPLETE} HTTP/1.1\r\nHost: h\r\nAuthorization: Bearer k\r\nContent-Length: {len(content)}\r\n\r\n"
    connection.sendall(head.encode() + content)
    return connection


@contextmanager
def streaming(server, body):
    with httpx.stream("POST", server.url + COMPLETE, json=body, trust_env=False, timeout=120) as response:
        lines = filter(None, response.iter_lines())
        next(lines)
        yield lines


def test_the_key_guards_every_route_but_three(tiny):
    with scripted(tiny, api_key="k", allowed_origins=["https://app.example"]) as server:
        assert {server.post(path, {}).status_code for path in POSTS} == {401}
        guarded = ["/v1/models", "/v1/models/m", "/load", "/ping", "/other", "/health/", "//health"]
        assert {server.get(path, headers={"Host": "h/health?"}).status_code for path in guarded} == {401}
        assert {server.get(path).status_code for path in ("/health", "/version", "/metrics")} == {200}
        assert {server.get("/load", headers=header).status_code for header in (KEY, {"X-Api-Key": "k"})} == {200}
        for origin, status in (("https://app.example", 200), ("https://other.example", 400)):
            asking = {"Origin": origin, "Access-Control-Request-Method": "POST"}
            assert httpx.options(server.url + CHAT, headers=asking, trust_env=False).status_code == status


@pytest.mark.parametrize(("host", "exposed"), [("127.0.0.1", False), ("::1", False), ("0.0.0.0", True), ("::", True)])
def test_which_addresses_warn_without_a_key(host, exposed):
    assert is_exposed(mock.Mock(family=socket.AF_INET, getsockname=lambda: (host, 1))) is exposed


def test_tls_and_a_log_without_prompts(tiny, tmp_path):
    authority, context = trustme.CA(), ssl.create_default_context()
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(tmp_path / "server.pem")
    authority.configure_trust(context)
    with serving(tiny, "--ssl-certfile", tmp_path / "server.pem", "--uvicorn-log-level", "info") as server:
        assert server.url.startswith("https://")
        assert server.post(COMPLETE, {"prompt": "private words"}, verify=context).status_code == 200
        wait_until(lambda: COMPLETE in server.log)
        assert "private" not in server.log


def test_metrics_and_request_ids(tiny):
    with scripted(tiny) as server:
        server.say("four")
        for _ in range(2):
            reply = server.post(COMPLETE, {"prompt": "x" * 20}, headers={"X-Request-Id": "trace-7"})
        families = text_string_to_metric_families(server.get("/metrics").text)
    assert (reply.json()["id"], reply.headers["x-request-id"]) == ("cmpl-trace-7", "trace-7")
    samples = [sample for family in families for sample in family.samples if sample.labels.get("model_name") == "m"]
    found = {item.name[5:] + item.labels.get("finished_reason", ""): item.value for item in samples}
    expected = {
        "prompt_tokens_total": 40,
        "generation_tokens_total": 10,
        "request_success_totalstop": 2,
        "prefix_cache_hits_total": 16,
        "time_to_first_token_seconds_count": 2,
        "inter_token_latency_seconds_count": 8,
        "num_requests_running": 0,
        "kv_cache_usage_perc": 0,
    }
    assert {name: found[name] for name in expected} == expected


def test_a_trace_continues_the_callers(tiny):
    exports, trace = [], "0af7651916cd43dd8448eb211c80319c"
    with (
        mock_site(lambda _, body: exports.append(body) or (200, {}, b"")) as (url, _),
        scripted(tiny, otlp_traces_endpoint=f"{url}/v1/traces") as server,
    ):
        server.post(COMPLETE, {"prompt": "private"}, headers={"traceparent": f"00-{trace}-b7ad6b7169203331-01"})
    (span,) = ExportTraceServiceRequest.FromString(exports[0]).resource_spans[0].scope_spans[0].spans
    assert span.trace_id.hex() == trace
    assert {item.key: item.value.int_value for item in span.attributes}["gen_ai.usage.prompt_tokens"] == 7
    assert b"private" not in exports[0]


@pytest.mark.parametrize("stream", [False, True])
def test_leaving_frees_running_and_queued_work_and_a_full_queue_gets_429(tiny, stream):
    with scripted(tiny, api_key="k", max_num_seqs=1, max_num_queued_reqs=2) as server:
        engine, steps = server.engine, threading.Semaphore(3)
        collect = engine.workers.collect
        engine.workers.collect = lambda: steps.acquire(timeout=1) * 0 or collect()
        clients = [send(server, LONG | {"stream": stream}) for _ in range(2)]
        wait_until(lambda: server.get("/load", headers=KEY).json()["server_load"] == 2)
        refused = server.post(COMPLETE, LONG, headers=KEY)
        assert (refused.status_code, refused.headers["retry-after"]) == (429, "1")
        for client in clients:
            client.close()
        wait_until(lambda: server.get("/load", headers=KEY).json()["server_load"] == 0)
        generated = engine.stats.generation_tokens
        steps.release(100)
        wait_until(lambda: not engine.busy)
        assert engine.stats.generation_tokens <= generated + 1
        assert (engine.stats.finished["abort"], engine.scheduler.usage) == (2, 0)


def test_a_client_that_reads_nothing_holds_nobody_up(actor):
    finished = actor.engine.stats.finished["length"]
    with send(actor, LONG | {"max_tokens": 500, "n": 24, "logprobs": 20, "stream": True}):
        wait_until(lambda: actor.engine.stats.finished["length"] == finished + 24)
        assert actor.post(CHAT, {"messages": HELLO, "max_tokens": 2}).status_code == 200
        assert actor.get("/load").json()["server_load"] == 1


def test_sigterm_lets_a_stream_finish(tiny):
    with serving(tiny, "--shutdown-timeout", 100) as server, streaming(server, LONG | {"stream": True}) as lines:
        server.process.send_signal(signal.SIGTERM)
        assert '"finish_reason":"length"' in list(lines)[-2]
        assert server.process.wait(60) == 0


def test_sigterm_ends_what_is_left_at_the_deadline(tiny):
    with (
        serving(tiny, "--shutdown-timeout", 0.2) as server,
        send(server, ENDLESS),
        streaming(server, ENDLESS) as lines,
    ):
        server.process.send_signal(signal.SIGTERM)
        assert "shutting down" in list(lines)[-2]
        assert server.process.wait(60) == 0
        assert "Traceback" not in server.log


def test_a_dead_engine_fails_every_request_and_the_process(tiny, tmp_path):
    environment = faulty_environment(tmp_path, "embed", ["cpu.plain"], "dies on token 329")
    with (
        serving(tiny, "--kernels", "cpu.plain", env=environment) as server,
        streaming(server, ENDLESS | {"allowed_token_ids": [9]}) as lines,
        ThreadPoolExecutor(1) as pool,
    ):
        fatal = pool.submit(server.post, COMPLETE, {"prompt": [329]})
        assert "InternalServerError" in list(lines)[-2]
        assert (fatal.result().status_code, server.process.wait(60)) == (500, 1)
        assert "The engine stopped. ZeroDivisionError" in server.log
