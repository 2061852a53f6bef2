"""Races a server's /v1/embeddings, over HTTP, against sentence-transformers on PyTorch in this process.

python benchmarks/embeddings.py [MODEL ...]
"""

import json
import os
import re
import sys
import time
import urllib.request
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from launching import firstlight_command, launched

from firstlight.bench.client import Client

MODELS = ["sentence-transformers/all-MiniLM-L6-v2", "intfloat/e5-small-v2"]
TEXTS, ROUNDS = 1000, 3
SENDERS = {"one request": (TEXTS, 1), "32 texts a request": (32, 1), "16 clients, a text each": (1, 16)}


def mixed_texts() -> list[str]:
    """Runs of the manual's words: from a few, like queries, to 170, like passages."""
    manual = " ".join(page.read_text() for page in sorted((Path(__file__).parents[1] / "docs").glob("*.md")))
    words, random = re.findall(r"[A-Za-z]+[,.]?", manual), np.random.default_rng(0)
    lengths = np.clip(random.lognormal(3.5, 0.9, TEXTS), 2, 170).astype(int)
    return [" ".join(words[(first := random.integers(len(words) - length)) : first + length]) for length in lengths]


def embed(url: str, texts: list[str], size: int, clients: int) -> np.ndarray:
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def ask(first: int) -> list[list[float]]:
        body = json.dumps({"input": texts[first : first + size], "truncate_prompt_tokens": -1}).encode()
        with opener.open(f"{url}/v1/embeddings", body) as reply:
            return [item["embedding"] for item in json.load(reply)["data"]]

    with ThreadPoolExecutor(clients) as pool:
        return np.concatenate(list(pool.map(ask, range(0, len(texts), size))))


def race(name: str, texts: list[str]) -> None:
    from sentence_transformers import SentenceTransformer

    peer = SentenceTransformer(name, device="cpu")
    with launched(firstlight_command(name), Client.models) as server:
        runs: dict[str, Callable[[], np.ndarray]] = {"sentence-transformers": lambda: peer.encode(texts)}
        runs |= {title: lambda own=own: embed(server.client.url, texts, *own) for title, own in SENDERS.items()}
        seconds, vectors = {title: list[float]() for title in runs}, {}
        for title, run in list(runs.items()) * ROUNDS:  # in turns, so that a drift of the machine touches all alike
            began, found = time.perf_counter(), run()
            seconds[title].append(time.perf_counter() - began)
            vectors[title] = found / np.linalg.norm(found, axis=1, keepdims=True)
            time.sleep(0.3)  # for idle threads to stop spinning
    tokens = sum(map(len, peer.tokenizer(texts, truncation=True)["input_ids"]))
    print(f"{name}: {len(texts):,} texts, {tokens:,} tokens; the best of {ROUNDS} rounds")
    for title, own in seconds.items():
        lead = min(seconds["sentence-transformers"]) / min(own)
        cosine = (vectors[title] * vectors["sentence-transformers"]).sum(axis=1).min()
        print(f"  {title:26}{len(texts) / min(own):7.1f} texts/s {lead:6.2f}x   least cosine {cosine:.5f}")


if __name__ == "__main__":
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    for model in sys.argv[1:] or MODELS:
        race(model, mixed_texts())
