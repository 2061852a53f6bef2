"""Loads a server of its own on loopback with good, bad, costly and abandoned requests, and checks what it promises.

    python benchmarks/soak.py [--seconds 600] [--clients 1000]

The number of clients rises to its peak and falls again, in two waves. The exit status is 1 on any 5xx, lost or wrong
reply or leaked block, or if memory grows from the first wave's end to the second's.
"""

import argparse
import asyncio
import contextlib
import itertools
import json
import random
import re
import resource
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import Any

import costly
from launching import Launched, firstlight_command, launched
from random_model import SMALL, TEMPLATE, write_model

# Small, so that the server is what is under load; and a cache that is too small, so that it must preempt.
MODEL = SMALL | {"vocab_size": 512, "num_hidden_layers": 2, "hidden_size": 128, "intermediate_size": 256}
MODEL["vision_config"] = SMALL["vision_config"] | {"depth": 1, "out_hidden_size": 128}
CONTEXT = 1024
FLAGS = ("--max-model-len", str(CONTEXT), "--kv-cache-memory-bytes", "16M", "--max-num-queued-reqs", "3000")
REPLY_SECONDS = 120
GROWTH_ALLOWED = 1.05
BAD = (b"{", b'{"prompt": [99999999]}', b'{"prompt": "x", "guided_regex": "("}', b'{"prompt": "%s"}' % (b"x" * 50000))
FAULTS = ("5xx", "lost", "wrong")


def good_request(dice: random.Random) -> tuple[str, dict[str, Any], int]:
    """A route, a body, and the tokens that the reply must hold."""
    text = f"shared opening {dice.randrange(20)} " * dice.randrange(1, 12) + str(dice.random())
    body = {"max_tokens": dice.randrange(1, 80), "ignore_eos": True, "n": dice.choice([1, 1, 1, 3])}
    body |= dice.choice([{}, {"top_p": 0.9, "presence_penalty": 1}, {"guided_regex": "[a-z]{200}"}])
    body |= dice.choice([{}, {"stream": True, "stream_options": {"include_usage": True}}])
    if dice.random() < 0.5:
        return "/v1/completions", body | {"prompt": text, "logprobs": 2}, body["max_tokens"] * body["n"]
    chat = body | {"messages": [{"role": "user", "content": text}]}
    return "/v1/chat/completions", chat, body["max_tokens"] * body["n"]


async def exchange(port: int, path: str, content: bytes | None = None, leave_after: float | None = None) -> bytes:
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    try:
        head = f"{'GET' if content is None else 'POST'} {path} HTTP/1.1\r\nHost: h\r\nConnection: close\r\n"
        writer.write(f"{head}Content-Length: {len(content or b'')}\r\n\r\n".encode() + (content or b""))
        if leave_after is None:
            return await asyncio.wait_for(reader.read(), REPLY_SECONDS)
        await asyncio.sleep(leave_after)
        return b""
    finally:
        writer.transport.abort()


async def one_request(port: int, dice: random.Random) -> str:
    (path, body, tokens), roll = good_request(dice), dice.random()
    if roll < 0.15:
        await exchange(port, path, json.dumps(body | {"max_tokens": 700}).encode(), leave_after=dice.random())
        return "abandoned"
    is_bad = roll < 0.3
    reply = await (
        exchange(port, "/v1/completions", dice.choice(BAD))
        if is_bad
        else exchange(port, path, json.dumps(body).encode())
    )
    status = int(reply[9:12] or 0)
    if status == 0 or status >= 500 or b"InternalServerError" in reply:
        return "5xx" if status else "lost"
    if is_bad:
        return "refused" if status == 400 else "wrong"
    if status == 429:
        await asyncio.sleep(1)
        return "queue full"
    whole = f'"completion_tokens":{tokens},'.encode() in reply and (b"[DONE]" in reply) == ("stream" in body)
    return "answered" if status == 200 and whole else "wrong"


async def costly_request(port: int, path: str, content: bytes, patience: float) -> str:
    try:
        reply = await asyncio.wait_for(exchange(port, path, content), patience)
    except asyncio.TimeoutError:
        return "costly, abandoned"
    return {b"200": "costly, answered", b"400": "costly, refused", b"429": "queue full"}.get(reply[9:12], "5xx")


async def trickle(port: int, opening: bytes) -> str:
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    writer.write(opening)
    try:
        for _ in range(REPLY_SECONDS):
            with contextlib.suppress(asyncio.TimeoutError):
                return "trickle, cut off" if b" 408 " in await asyncio.wait_for(reader.readline(), 1) else "wrong"
            writer.write(b"a")
        return "lost"
    finally:
        writer.transport.abort()


async def wave(port: int, clients: int, seconds: float, outcomes: Counter[str]) -> None:
    async def costly_client() -> None:
        kinds = [*costly.kinds(MODEL["vocab_size"], CONTEXT).values(), lambda: costly.picture(900)]
        for make in itertools.takewhile(lambda _: time.monotonic() < end, itertools.cycle(kinds)):
            path, body = await asyncio.to_thread(make)
            content = await asyncio.to_thread(lambda body=body: json.dumps(body).encode())
            outcomes[await costly_request(port, path, content, seconds / len(kinds) / 1.5)] += 1

    async def slow_client(opening: bytes) -> None:
        while time.monotonic() < end - 20:
            outcomes[await trickle(port, b"POST /v1/completions HTTP/1.1\r\n" + opening)] += 1

    async def client(number: int) -> None:
        dice, margin = random.Random(f"{number} {seed}"), 0.4 * seconds * number / clients
        await asyncio.sleep(margin)
        while time.monotonic() < end - margin:
            try:
                outcomes[await one_request(port, dice)] += 1
            except (OSError, asyncio.TimeoutError):
                outcomes["lost"] += 1

    end, seed = time.monotonic() + seconds, outcomes.total()
    slow = map(slow_client, [b"X: ", b"Content-Length: 9999\r\n\r\n"])
    await asyncio.gather(*map(client, range(clients)), costly_client(), *slow)


async def soak(server: Launched, clients: int, seconds: float) -> bool:
    outcomes, memory = Counter[str](), []
    for _ in range(2):
        await wave(server.port, clients, seconds / 2, outcomes)
        await asyncio.sleep(3)
        memory.append(server.memory_mib())
    page = (await exchange(server.port, "/metrics")).decode()
    metrics = {name: float(value) for name, value in re.findall(r"^vllm:(\w+)\S* (\S+)$", page, re.MULTILINE)}
    left = {name: metrics[name] for name in ("kv_cache_usage_perc", "num_requests_running", "num_requests_waiting")}
    print(*(f"{name}: {outcomes[name]:,}" for name in dict.fromkeys([*outcomes, *FAULTS])), sep="\n")
    print(f"preemptions: {metrics['num_preemptions_total']:,.0f}\nleft at the end: {left}")
    print(f"memory after each wave: {memory[0]:.0f} and {memory[1]:.0f} MiB")
    faults = any(outcomes[name] for name in FAULTS) or any(left.values())
    return outcomes["answered"] > 0 and not faults and memory[1] <= memory[0] * GROWTH_ALLOWED


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--clients", type=int, default=1000)
    given = parser.parse_args()
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    with tempfile.TemporaryDirectory() as folder:
        write_model(MODEL, Path(folder))
        with launched(firstlight_command(folder, "--chat-template", TEMPLATE, "--threads", "1", *FLAGS)) as server:
            passed = asyncio.run(soak(server, given.clients, given.seconds))
    print("passed" if passed else "FAILED")
    return int(not passed)


if __name__ == "__main__":
    sys.exit(main())
