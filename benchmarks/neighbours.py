"""Measures what one costly request does to the others, on a server of its own.

    python benchmarks/neighbours.py table [MODEL] [--only REGEX] [--seconds 4]
    python benchmarks/neighbours.py prompt MODEL

`table` sends each request of costly.py, a large picture and a trickle beside a stream, with newcomers arriving all
along. A client that has no answer after --seconds leaves. Without a model, it writes a small one with random weights.
`prompt` reads 3,000 tokens alone, and then beside a stream. The exit status is 1 if a target is missed.
"""

import argparse
import contextlib
import http.client
import itertools
import json
import random
import re
import socket
import statistics
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from pathlib import Path

import costly
import psutil
from launching import Launched, firstlight_command, launched
from random_model import write_small

CONTEXT = 4096
MOST = {"Longest pause (s)": 1, "Newcomer (s)": 3, "Memory (MB)": 1000, "Work after its end (s)": 1}
STREAM = {"prompt": "Once", "max_tokens": CONTEXT - 16, "ignore_eos": True, "stream": True, "return_token_ids": True}
NEWCOMERS = [{"prompt": "Hello", "max_tokens": 8, "ignore_eos": True} | own for own in ({}, {"guided_regex": "[a-z]+"})]


def post(port: int, path: str, body: costly.Json | bytes, seconds: float = 120) -> int:
    """The status, or 0 if the client left first."""
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=seconds)) as link:
        try:
            link.request("POST", path, body if isinstance(body, bytes) else json.dumps(body))
            response = link.getresponse()
            while response.read(1 << 20):
                pass
        except TimeoutError:
            return 0
        return response.status


def trickle(port: int, seconds: float) -> int:
    with socket.create_connection(("127.0.0.1", port)) as link:
        link.sendall(b"POST /v1/completions HTTP/1.1\r\nX-Slow: ")
        for _ in range(int(seconds * 5)):
            link.sendall(b"a")
            time.sleep(0.2)
    return 0


@contextlib.contextmanager
def streaming(port: int) -> Iterator[list[float]]:
    """Yields the times at which a neighbour's tokens arrive."""

    def read() -> None:
        while not done.is_set():
            with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as link:
                link.request("POST", costly.COMPLETIONS, json.dumps(STREAM))
                for line in itertools.takewhile(lambda _: not done.is_set(), link.getresponse()):
                    times.extend([time.monotonic()] * line.startswith(b"data: {"))

    times, done = list[float](), threading.Event()
    (reader := threading.Thread(target=read, daemon=True)).start()
    while len(times) < 10:
        time.sleep(0.01)
    yield times
    times.append(time.monotonic())
    done.set()
    reader.join()


def gaps(times: list[float]) -> list[float]:
    return [later - earlier for earlier, later in itertools.pairwise(times)]


def usage(server: Launched) -> tuple[float, float]:
    """Of the server and its children: resident megabytes, with shared pages counted in each, and CPU seconds."""
    memory = seconds = 0.0
    for process in [server.process, *server.process.children(recursive=True)]:
        with contextlib.suppress(psutil.Error):
            memory, seconds = memory + process.memory_info().rss / 1e6, seconds + sum(process.cpu_times()[:4])
    return memory, seconds


def seconds_until_idle(server: Launched, since: float) -> float:
    while True:
        began, before = time.monotonic(), usage(server)[1]
        time.sleep(0.2)
        if usage(server)[1] - before < 0.03:
            return max(0, began - since)


def beside(server: Launched, path: str, content: bytes, seconds: float) -> tuple[int, list[float]]:
    statuses, waits, memory = list[int](), list[float](), [0.0]

    def send() -> None:
        statuses.append(post(server.port, path, content, seconds) if content else trickle(server.port, seconds))
        left.append(time.monotonic())

    def arrive() -> None:
        for body in itertools.cycle(NEWCOMERS):
            began = time.monotonic()
            if post(server.port, costly.COMPLETIONS, body) != 200:
                waits.append(float("inf"))
            waits.append(time.monotonic() - began)
            if statuses:
                return
            time.sleep(0.1)

    left = list[float]()
    with streaming(server.port) as times:
        threads = [threading.Thread(target=job) for job in (send, arrive)]
        for thread in threads:
            thread.start()
        while any(thread.is_alive() for thread in threads):
            memory.append(usage(server)[0])
            time.sleep(0.05)
    return statuses[0], [max(gaps(times)), max(waits), max(memory), seconds_until_idle(server, left[0])]


def table(command: str, config: costly.Json, only: str, seconds: float) -> bool:
    kinds = costly.kinds(config.get("text_config", config)["vocab_size"], CONTEXT)
    kinds |= {"A picture of 79 million pixels": lambda: costly.picture(8900)} if "vision_config" in config else {}
    kinds["Headers, a byte at a time"] = lambda: ("", {})
    print(f"| Request | Answer | {' | '.join(MOST)} |\n|{'---|' * (2 + len(MOST))}")
    passed = True
    for name in (name for name in kinds if re.search(only, name)):
        path, body = kinds[name]()
        patience = 20 * seconds if name == costly.LARGE_REPLY else seconds  # its cost comes at the end
        with launched(command) as server:  # afresh, since the prefix cache keeps what earlier streams wrote
            status, figures = beside(server, path, json.dumps(body).encode() if body else b"", patience)
        met = status < 500 and all(figure < most for figure, most in zip(figures, MOST.values(), strict=True))
        cells = [name, str(status or "left"), *(f"{figure:.{2 * (figure < 20)}f}" for figure in figures)]
        print(f"| {' | '.join(cells)} |{'' if met else ' MISSED'}", flush=True)
        passed &= met
    return passed


def prompt(server: Launched) -> bool:
    def read() -> float:
        began = time.monotonic()
        post(server.port, costly.COMPLETIONS, {"prompt": random.choices(range(3, 500), k=3000), "max_tokens": 1})
        return time.monotonic() - began

    stretches, slowdowns = [], []
    for _ in range(3):
        alone = read()
        with streaming(server.port) as times:
            time.sleep(1)
            before, shared = len(times), read()
        usual, during = statistics.median(gaps(times[:before])), gaps(times[before:])
        stretches.append(statistics.quantiles(during, n=20)[-1] / usual)
        slowdowns.append(shared / alone)
        print(f"alone {alone:.2f} s, beside a stream {shared:.2f} s; usual gap {usual * 1000:.0f} ms")
    stretch, slowdown = statistics.median(stretches), statistics.median(slowdowns)
    print(f"95% of gaps are within {stretch:.1f} times the usual one. The prompt takes {slowdown:.2f} times as long.")
    return stretch <= 10 and slowdown <= 1.5


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("what", choices=["table", "prompt"])
    parser.add_argument("model", nargs="?", help="for the table, a folder")
    parser.add_argument("--only", default="")
    parser.add_argument("--seconds", type=float, default=4)
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        model = given.model or write_small(Path(folder))
        command = firstlight_command(str(model), "--max-model-len", str(CONTEXT))
        if given.what == "table":
            config = json.loads(Path(model, "config.json").read_text())
            return int(not table(command, config, given.only, given.seconds))
        with launched(command) as server:
            return int(not prompt(server))


if __name__ == "__main__":
    sys.exit(main())
