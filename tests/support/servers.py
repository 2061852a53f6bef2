"""Real firstlight processes, on loopback."""

import re
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import httpx
import openai

COMMAND = [sys.executable, "-m", "firstlight"]


def run(*arguments, **options):
    return subprocess.run([*COMMAND, *map(str, arguments)], capture_output=True, text=True, timeout=300, **options)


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
