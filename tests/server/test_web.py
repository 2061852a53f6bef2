"""The page's files, /about and /openapi.json, with no browser. tests/page/ has the page at work."""

import functools
import re
from urllib.parse import urljoin

import jsonschema
import pytest

from firstlight.config.chatting import STEADY
from firstlight.server.app import build_routes
from firstlight.server.posts import POSTS
from firstlight.server.service import Service
from firstlight.server.web.files import FILES
from firstlight.server.web.reply_shapes import SHAPES
from firstlight.startup.report import plan_table
from support import retrieval
from support.chats import CHAT, HELLO
from support.scripted import scripted

KEY, TOKEN = "key-of-the-test", "hf_token_of_the_test"
WITH_KEY = {"Authorization": f"Bearer {KEY}"}
POOLING_BODIES = {
    **{path: {"input": ["heron"]} for path in ["/v1/embeddings", "/classify"]},
    **{path: {"queries": "heron", "documents": ["tide"]} for path in ["/score", "/v1/score"]},
    **{path: {"query": "heron", "documents": ["tide"]} for path in ["/rerank", "/v1/rerank", "/v2/rerank"]},
}


@pytest.fixture(scope="module")
def server(tiny):
    with scripted(tiny, api_key=KEY, hf_token=TOKEN, root_path="/llm", max_model_len=512) as running:
        yield running


@pytest.fixture(scope="module")
def described(server):
    return server.get("/openapi.json", headers=WITH_KEY).json()


def operations(described):
    return {(path, method): item for path, methods in described["paths"].items() for method, item in methods.items()}


@pytest.mark.parametrize("prefix", ["", "/llm"])
def test_all_that_the_page_loads_is_served_without_the_key(server, prefix):
    waiting, seen = [f"{prefix}/"], set()
    while waiting:
        seen.add(path := waiting.pop())
        reply = server.get(path)
        kind = {"js": "text/javascript", "css": "text/css", "svg": "image/svg+xml"}.get(
            path.split(".")[-1], "text/html"
        )
        assert (reply.status_code, reply.headers["content-type"].split(";")[0]) == (200, kind), path
        named = re.findall(r'(?:<link [^>]*href=|src=|^import .* from )"([^"]+)"', reply.text, re.M)
        waiting += {urljoin(path, name) for name in named} - seen - set(waiting)
    assert seen == {prefix + path for path in FILES}


def test_nothing_else_is(server):
    others = ["/about", "/openapi.json", "/page/", "/page/other.js", "/page/%2e%2e/about.py", "/page/main.js/", "//"]
    assert {server.get(path).status_code for path in others} == {401}
    assert server.get("/page/%2e%2e/about.py", headers=WITH_KEY).status_code == 404


def test_the_page_may_reach_only_its_server_and_make_no_html(server):
    headers = server.get("/").headers
    policy = {name: values for name, *values in map(str.split, headers["content-security-policy"].split(";"))}
    assert (policy["default-src"], policy["require-trusted-types-for"]) == (["'none'"], ["'script'"])
    sources = {value for values in policy.values() for value in values if not value.startswith("'sha256-")}
    assert sources == {"'none'", "'self'", "'script'", "data:"}
    assert [name for name, values in policy.items() if "data:" in values] == ["img-src"]
    assert (headers["x-content-type-options"], headers["referrer-policy"]) == ("nosniff", "no-referrer")
    for file in FILES.values():  # some browsers have no Trusted Types
        assert not re.search(r"(inner|outer|Adjacent)HTML|document\.write|DOMParser", file.read_text("utf-8")), file


def test_a_file_is_sent_again_only_if_it_changed(server):
    tag = server.get("/page/main.js").headers["etag"]
    assert server.get("/page/main.js", headers={"If-None-Match": f"W/{tag}"}).status_code == 304
    assert server.get("/page/api.js", headers={"If-None-Match": tag}).status_code == 200


def test_about_has_the_plan_of_the_start_and_no_secret(server):
    reply = server.get("/about", headers=WITH_KEY)
    about, logged = reply.json(), plan_table(server.started.plan).splitlines()[1:]
    assert [" ".join(row).split() for row in about["plan"]] == [line.split() for line in logged]
    expected = {"model": "m", "context": 512, "max_pictures": 0, "reasons": True, "use": None, "defaults": STEADY}
    assert {name: about[name] for name in expected} == expected
    assert KEY not in reply.text
    assert TOKEN not in reply.text


def test_every_route_is_described(server, described):
    started = server.started
    routes = build_routes(Service(started.plan.settings, started.intake, None), started.plan)
    served = {(route.path_format, method.lower()) for route in routes for method in route.methods - {"HEAD"}}
    found = operations(described)
    assert set(found) == {(path, method) for path, method in served if not path.startswith("/page/")}
    assert [name for name, item in found.items() if not item.get("summary", "").endswith(".")] == []
    assert len({item["operationId"] for item in found.values()}) == len(found)
    assert all("requestBody" in found[path, "post"] for path in POSTS)
    for (path, _), item in found.items():
        assert [parameter["name"] for parameter in item.get("parameters", [])] == re.findall(r"{(\w+)}", path)


def test_the_description_of_the_key_and_of_each_reply_is_true(server, described):
    assert described["security"]
    for (path, method), item in operations(described).items():
        status = (server.get if method == "get" else server.post)(path).status_code
        assert status == (200 if item.get("security") == [] else 401), path
        if method == "get" and "{" not in path:
            kind = server.get(path, headers=WITH_KEY).headers.get("content-type")
            assert list(item["responses"]["200"].get("content", [])) == ([kind.split(";")[0]] if kind else []), path
    streams = {path for (path, _), item in operations(described).items() if "event-stream" in str(item["responses"])}
    assert streams >= {CHAT, "/v1/completions", "/v1/messages", "/v1/responses"}
    assert not streams & {"/detokenize", "/v1/messages/count_tokens"}


def test_the_described_schemas_fit_real_requests_and_errors(server, described):
    def validator(holder):
        schema = holder["content"]["application/json"]["schema"]
        return jsonschema.Draft202012Validator(schema | {"components": described["components"]})

    chat = validator(described["paths"][CHAT]["post"]["requestBody"])
    error = validator(described["components"]["responses"]["Error"])
    good = {"messages": HELLO, "max_tokens": 1}
    for body in (good, {}, good | {"temperature": "hot"}):
        reply = server.post(CHAT, body, headers=WITH_KEY)
        assert chat.is_valid(body) == reply.is_success == (body is good) != error.is_valid(reply.json())
    error.validate(server.post("/v1/messages", {}, headers=WITH_KEY).json())
    error.validate(server.get("/load").json())


def check_reply(server, described, route, body=None, **parameters):
    """The reply fits its schema, which an empty object does not."""
    method, path = route.split()
    send = server.get if method == "GET" else functools.partial(server.post, body=body)
    reply = send(path.format(**parameters), headers=WITH_KEY).json()
    schema = described["paths"][path][method.lower()]["responses"]["200"]["content"]["application/json"]["schema"]
    jsonschema.validate(reply, schema)
    assert not jsonschema.Draft202012Validator(schema).is_valid({})
    return reply


def test_the_described_schemas_fit_real_replies(server, described):
    check = functools.partial(check_reply, server, described)
    server.say('<think>a</think>b<tool_call>\n{"name": "f", "arguments": {}}\n</tool_call>')
    tool = {"type": "function", "name": "f", "parameters": {"type": "object"}}
    chat = {"messages": HELLO, "tools": [{"type": "function", "function": tool}], "logprobs": True}
    message = {"messages": HELLO, "max_tokens": 99, "tools": [{"name": "f", "input_schema": {"type": "object"}}]}
    bodies = {
        "/v1/completions": {"prompt": "a", "return_token_ids": True},
        CHAT: chat,
        f"{CHAT}/batch": {"messages": [HELLO]},
        **{path: {"input": "a", "tools": [tool]} for path in ["/v1/responses", "/v1/responses/input_tokens"]},
        **dict.fromkeys(["/v1/messages", "/v1/messages/count_tokens"], message),
        "/tokenize": {"prompt": "a", "return_token_strs": True},
        "/detokenize": {"tokens": [70]},
    }
    replies = {path: check(f"POST {path}", body) for path, body in bodies.items()}
    assert replies[CHAT]["choices"][0]["message"]["tool_calls"]
    assert {f"POST {path}" for path in [*bodies, *POOLING_BODIES]} == {route for route in SHAPES if "POST" in route}
    for route in (route for route in SHAPES if "GET" in route):
        check(route, name="m", response_id=replies["/v1/responses"]["id"])


@pytest.mark.slow
def test_the_described_schemas_fit_the_replies_of_models_that_pool(described, tmp_path):
    for write, paths in (
        (retrieval.write_embedder, set(POOLING_BODIES) - {"/classify"}),
        (lambda folder: retrieval.write_classifier(folder, "bird", "plant"), {"/classify"}),
    ):
        with scripted(write(tmp_path / str(len(paths)))) as server:
            for path in paths:
                check_reply(server, described, f"POST {path}", POOLING_BODIES[path])
