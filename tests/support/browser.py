"""The chat page, as a visitor works it."""

import threading
from contextlib import contextmanager
from unittest import mock
from urllib.parse import urlsplit

from support.scripted import scripted

FLAGS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--no-first-run",
    "--disable-quic",
]
PHONE = {"viewport": {"width": 360, "height": 740}, "is_mobile": True, "has_touch": True}


def obedient(folder, **settings):
    """A scripted server whose page sends no repetition penalty, which would take the script's place."""
    return scripted(folder, generation_config="vllm", **settings)


def expect(subject):
    from playwright import sync_api

    return sync_api.expect(subject)


class Visit:
    def __init__(self, page, url):
        self.page, self.faults, self.sent = page, [], []
        self._origin = "{}://{}/".format(*urlsplit(url))
        self.box, self.turn = page.get_by_label("Message"), page.locator("article").last
        self.answer, self.note = self.turn.locator(".answer"), self.turn.locator(".note")
        page.set_default_timeout(60_000)
        page.on("pageerror", lambda error: self.faults.append(error.message))
        page.on("dialog", lambda dialog: (self.faults.append(f"dialog: {dialog.message}"), dialog.dismiss()))
        page.on("console", self._on_console)
        page.on("request", self._on_request)
        page.goto(url, wait_until="commit")

    def _on_console(self, message):
        if "Content Security Policy" in message.text or "Trusted" in message.text:
            self.faults.append(message.text)

    def _on_request(self, request):
        if not request.url.startswith((self._origin, "data:")):
            self.faults.append(f"request to {request.url}")
        if request.method == "POST":
            self.sent.append(request.post_data_json)

    def button(self, name):
        return self.page.get_by_role("button", name=name, exact=True)

    def send(self, text):
        self.box.fill(text)
        self.button("Send").click()
        expect(self.box).to_have_value("")

    def wait(self):
        expect(self.turn).to_have_attribute("aria-busy", "false")

    def ask(self, text="Hello"):
        self.send(text)
        self.wait()

    def retry(self):
        self.button("Retry").click()
        self.wait()


@contextmanager
def held_after(server, steps):
    """Keeps the engine from going on after so many steps, until the block ends."""
    step, released, taken = server.engine.step, threading.Event(), []

    def limited():
        taken.append(None)
        if len(taken) > steps:
            released.wait()
        return step()

    with mock.patch.object(server.engine, "step", limited):
        try:
            yield
        finally:
            released.set()
