"""Starts a server from a command line, on loopback, and ends it again."""

import contextlib
import os
import shlex
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import psutil

from firstlight.bench.client import Client
from firstlight.children import end_group
from firstlight.errors import EngineError

NAME = "m"
START_SECONDS = 900


@dataclass(frozen=True)
class Launched:
    client: Client
    port: int
    process: psutil.Process
    seconds: float  # from the launch to the first token

    def memory_mib(self) -> float:
        return sum(item.memory_full_info().pss for item in [self.process, *self.process.children(True)]) / 2**20


def firstlight_command(model: str, *flags: str) -> str:
    words = [sys.executable, "-m", "firstlight", "serve", model, "--served-model-name", NAME, *flags]
    return shlex.join(words) + " --port {port}"


def _first_token(client: Client) -> object:
    return client.complete(NAME, 4, 1)


@contextlib.contextmanager
def launched(command: str, ask: Callable[[Client], object] = _first_token) -> Iterator[Launched]:
    """The command must serve a model named m on 127.0.0.1:{port}. It is ready once `ask` raises no EngineError."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    words = [os.path.expanduser(word) for word in shlex.split(command.replace("{port}", str(port)))]
    with tempfile.TemporaryFile("w+") as log:
        client, began = Client(f"127.0.0.1:{port}", None), time.perf_counter()
        process = subprocess.Popen(words, stdout=log, stderr=log, start_new_session=True)
        try:
            while True:
                with contextlib.suppress(EngineError):
                    ask(client)
                    break
                if process.poll() is not None or time.perf_counter() - began > START_SECONDS:
                    log.seek(0)
                    raise SystemExit(f"{log.read()[-2000:]}\nThis did not start: {command}")
                time.sleep(0.05)
            yield Launched(client, port, psutil.Process(process.pid), time.perf_counter() - began)
        finally:
            end_group(process)
