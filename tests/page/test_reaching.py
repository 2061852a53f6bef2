"""The page behind a key, a prefix and a proxy."""

import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
import pytest

from support.browser import expect, obedient

pytestmark = pytest.mark.slow

KEY = "clé-密钥"


@contextmanager
def proxied(server, prefix):
    """A proxy that serves the server under a prefix, which it strips. Its `fault` may be "cut", "down" or "silent"."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            if proxy.fault == "silent":
                return
            if proxy.fault == "down" or not self.path.startswith(prefix):
                self.send_error(502)
                return
            url = server.url + self.path.removeprefix(prefix)
            reply = client.request(self.command, url, content=body)
            self.send_response(reply.status_code)
            for name in ("content-type", "content-security-policy"):
                self.send_header(name, reply.headers.get(name, ""))
            self.end_headers()
            self.wfile.write(reply.content[: len(reply.content) // 2 if proxy.fault == "cut" else None])

        do_POST = do_GET  # noqa: N815

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as proxy, httpx.Client(trust_env=False, timeout=60) as client:
        proxy.fault, proxy.url = None, f"http://127.0.0.1:{proxy.server_port}{prefix}"
        threading.Thread(target=proxy.serve_forever, args=[0.02], daemon=True).start()
        try:
            yield proxy
        finally:
            proxy.shutdown()


@pytest.fixture(scope="module")
def guarded(tiny):
    with obedient(tiny, api_key=KEY, root_path="/llm") as server:
        server.say("Welcome")
        yield server


def give_key(chat, key):
    chat.page.get_by_label("API key").fill(key)
    chat.button("Continue").click()


@pytest.mark.parametrize("path", ["/", "/llm", "/llm/"])
def test_the_key_is_asked_for_once(visit, guarded, path):
    chat = visit(guarded.url + path)
    refusal = chat.page.get_by_text("The server refused that key.")
    expect(chat.page.get_by_label("API key")).to_be_focused()
    expect(refusal).to_be_hidden()
    expect(chat.page.locator("#plan")).to_be_empty()
    give_key(chat, "wrong")
    expect(refusal).to_be_visible()
    give_key(chat, f" {KEY} ")
    expect(chat.box).to_be_focused()
    chat.page.reload()
    chat.ask()
    expect(chat.answer).to_have_text("Welcome")
    assert KEY not in chat.page.evaluate("JSON.stringify(localStorage) + document.cookie + decodeURI(location.href)")


def test_closing_the_question_leaves_a_way_back(visit, guarded):
    chat = visit(guarded.url)
    expect(chat.page.get_by_label("API key")).to_be_focused()
    chat.page.keyboard.press("Escape")
    expect(chat.page.locator("#failure")).to_contain_text("The API key is missing or wrong.")
    chat.button("Try again").click()
    give_key(chat, KEY)
    expect(chat.box).to_be_visible()


@pytest.mark.parametrize("ending", ["", "/"])
def test_behind_a_prefix_of_which_the_server_knows_nothing(visit, actor, ending):
    actor.say("Here")
    with proxied(actor, "/team/model") as proxy:
        chat = visit(proxy.url + ending)
        expect(chat.box).to_be_visible()
        chat.ask()
        expect(chat.answer).to_have_text("Here")


def test_each_way_to_lose_the_server_is_named_and_can_be_retried(visit, actor):
    actor.say("abcdefghijklmnopqrstuvwxyz")
    with proxied(actor, "") as proxy:
        chat = visit(proxy.url)
        expect(chat.box).to_be_visible()
        proxy.fault = "cut"
        chat.ask()
        expect(chat.note).to_have_text("The connection to the server was lost before the reply ended.")
        for proxy.fault, words in (("down", "answered 502 Bad Gateway"), ("silent", "cannot be reached")):
            chat.retry()
            expect(chat.note).to_contain_text(words)
        proxy.fault = None
        chat.retry()
        expect(chat.answer).to_have_text("abcdefghijklmnopqrstuvwxyz")
        expect(chat.note).to_be_hidden()
