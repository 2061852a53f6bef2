"""Real firstlight processes, on loopback."""

import re
import signal
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import httpx

COMMAND = [sys.executable, "-m", "firstlight"]


def run(*arguments, **options):
    return subprocess.run([*COMMAND, *map(str, arguments)], capture_output=True, text=True, timeout=300, **options)


def obey_ctrl_c():
    """For `preexec_fn`. A shell has its background jobs ignore Ctrl-C, and their children inherit that."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "waited too long"
        time.sleep(0.02)
    return result


@dataclass
class Server:
    url: str
    process: subprocess.Popen = None
    log_path: Path = None

    @property
    def log(self):
        return self.log_path.read_text()

    def client(self, key="none"):
        import openai  # the GPU check runs without it

        return openai.OpenAI(base_url=f"{self.url}/v1", api_key=key, max_retries=0)

    def get(self, path, **options):
        return httpx.get(self.url + path, trust_env=False, timeout=60, **options)

    def post(self, path, body=None, **options):
        return httpx.post(self.url + path, json=body, trust_env=False, timeout=120, **options)


@contextmanager
def serving(*arguments, command=(*COMMAND, "serve"), **options):
    with tempfile.NamedTemporaryFile("w") as log:
        process = subprocess.Popen([*command, *map(str, arguments), "--port", "0"], stdout=log, stderr=log, **options)
        server = Server("", process, Path(log.name))
        try:
            wait_until(lambda: "Serving at" in server.log or process.poll() is not None)
            assert process.poll() is None, server.log
            server.url = re.search(r"Serving at (\S+)", server.log)[1]
            yield server
        finally:
            process.kill()
            process.wait()


@contextmanager
def mock_site(answer):
    """A loopback site. `answer(path)` gives status, headers and body. Yields its URL and the paths it was asked for."""
    asked = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            self.received = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            status, headers, body = answer(self.path) if self.command != "POST" else answer(self.path, self.received)
            self.send_response(status)
            for name, value in ({"Content-Length": len(body)} | headers).items():
                self.send_header(name, str(value))
            self.end_headers()
            with suppress(ConnectionError):
                self.wfile.write(b"" if self.command == "HEAD" else body)

        do_HEAD = do_POST = do_GET  # noqa: N815

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as site:
        threading.Thread(target=site.serve_forever, args=[0.02], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{site.server_port}", asked
        finally:
            site.shutdown()
