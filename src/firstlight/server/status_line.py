"""One line of statistics every ten seconds, and only while there is something to report."""

import asyncio
import time

from firstlight.console import log
from firstlight.engine.core import Engine

INTERVAL_SECONDS = 10


def _totals(engines: list[Engine]) -> tuple[int, int]:
    return sum(item.stats.prompt_tokens for item in engines), sum(item.stats.generation_tokens for item in engines)


async def report_statistics(engines: list[Engine]) -> None:
    before, then = _totals(engines), time.monotonic()
    while True:
        await asyncio.sleep(INTERVAL_SECONDS)
        totals, now, schedulers = _totals(engines), time.monotonic(), [engine.scheduler for engine in engines]
        if totals != before or any(engine.busy for engine in engines):
            log.info(
                "%.0f prompt and %.1f output tokens/s; %d running, %d waiting; cache %.0f%% used; %.0f%% prefix hits",
                *((total - earlier) / (now - then) for total, earlier in zip(totals, before, strict=True)),
                sum(len(item.running) for item in schedulers),
                sum(engine.waiting for engine in engines),
                100 * sum(item.usage for item in schedulers) / len(schedulers),
                100
                * sum(item.prefix_hits for item in schedulers)
                / max(1, sum(item.prefix_queries for item in schedulers)),
            )
        before, then = totals, now
