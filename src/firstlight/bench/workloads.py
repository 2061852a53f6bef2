"""Workloads, and the figures that each gives."""

import statistics
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import pairwise

from firstlight.bench.client import Client, Timing


@dataclass(frozen=True)
class Workload:
    name: str
    users: int
    prompt_tokens: int
    new_tokens: int


USUAL = (Workload("decode", 1, 16, 128), Workload("prefill", 1, 1024, 1), Workload("batch", 16, 128, 128))


def _milliseconds(seconds: list[float], share: float) -> float:
    return sorted(seconds)[min(len(seconds) - 1, int(share * len(seconds)))] * 1000


def _figures(timings: list[Timing]) -> dict[str, float]:
    began = min(timing.sent for timing in timings)
    waits = [timing.arrivals[0] - timing.sent for timing in timings]
    prefilled, ended = (max(timing.arrivals[at] for timing in timings) - began for at in (0, -1))
    figures = {
        "time_to_first_token_ms": _milliseconds(waits, 0.5),
        "time_to_first_token_p99_ms": _milliseconds(waits, 0.99),
        "prompt_tokens_per_second": sum(timing.prompt_tokens for timing in timings) / prefilled,
        "output_tokens_per_second": sum(timing.new_tokens for timing in timings) / ended,
        "output_tokens": sum(timing.new_tokens for timing in timings),
    }
    # Over each whole reply, since one chunk may bring several tokens.
    paces = [(item.arrivals[-1] - item.arrivals[0]) / (item.new_tokens - 1) for item in timings if item.new_tokens > 1]
    gaps = [later - earlier for timing in timings for earlier, later in pairwise(timing.arrivals)]
    if paces and gaps:
        figures["time_between_tokens_ms"] = _milliseconds(paces, 0.5)
        figures["time_between_tokens_p99_ms"] = _milliseconds(gaps, 0.99)
    return figures


def measure(client: Client, model: str, workload: Workload, rounds: int) -> dict[str, float]:
    """The median of each figure over the rounds."""

    def one(_: int) -> Timing:
        return client.complete(model, workload.prompt_tokens, workload.new_tokens)

    with ThreadPoolExecutor(workload.users) as users:
        results = [_figures(list(users.map(one, range(workload.users)))) for _ in range(rounds)]
    return {name: statistics.median(item[name] for item in results if name in item) for name in results[0]}
