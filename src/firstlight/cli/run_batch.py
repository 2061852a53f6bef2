"""firstlight run-batch"""

import asyncio
import contextlib
import dataclasses
import sys
from collections.abc import Callable

from firstlight.cli.batch_files import BatchInput, BatchOutput
from firstlight.cli.batch_runner import BatchRunner
from firstlight.cli.own_flags import parse_with_own
from firstlight.config import values
from firstlight.config.resolve import parse_value
from firstlight.console import log, progress, start_logging
from firstlight.engine.async_engine import AsyncEngine
from firstlight.errors import Cause, StartError
from firstlight.server.offload import Offload
from firstlight.server.preflight import check_extras, check_text
from firstlight.server.service import Service
from firstlight.startup.start import Started, start

USAGE = "firstlight run-batch -i INPUT.jsonl -o OUTPUT.jsonl --model MODEL [flags]"
FLAGS = {
    "input-file FILE": "Also -i. A request on each line. It may be an http or https address, or - for standard input.",
    "output-file FILE": "Also -o. A result on each line, in the input's order; - is standard output.",
    "max-inflight N": "The most lines to answer at once; by default twice --max-num-seqs for each replica.",
    "output-tmp-dir FOLDER": "Where a piped or downloaded input is kept meanwhile.",
    "enable-metrics": "Refused: only `firstlight serve` has /metrics.",
}
SHORTS = {"-i": "--input-file", "-o": "--output-file"}


async def _answer_all(started: Started, source: BatchInput, write: Callable[[bytes], None], most: int) -> int:
    """Returns how many lines failed."""
    # The runner bounds what is open, so the queue need refuse nothing.
    settings = started.plan.settings
    settings = dataclasses.replace(settings, max_num_queued_reqs=sys.maxsize, max_num_queued_tokens=sys.maxsize)
    service = Service(settings, started.intake, AsyncEngine(started.engines, settings, lambda: None), started.adapters)
    service.offload = Offload(in_order=True)
    runner = BatchRunner(service, most)
    try:
        with progress("Running batch", source.count, "req") as advance:
            await runner.run(source, write, advance)
    finally:
        service.close()
    return runner.failed


def run(arguments: list[str]) -> int:
    settings, given = parse_with_own(USAGE, arguments, FLAGS, SHORTS)
    start_logging(settings.log_level)
    for short, flag in SHORTS.items():
        if not given.get(flag[2:]):
            raise StartError(Cause.BAD_ARGUMENT, f"{short} ({flag}) is missing.", f"write it as: {USAGE}")
    if given.get("enable-metrics"):
        message = "--enable-metrics is not supported. A batch opens no port, and shows its progress on stderr."
        raise StartError(Cause.BAD_ARGUMENT, message, "drop --enable-metrics")
    usual = 2 * settings.max_num_seqs * settings.data_parallel_size
    most = parse_value("max-inflight", values.whole(), given.get("max-inflight", usual))
    check_text(settings)
    check_extras(settings)
    with contextlib.ExitStack() as stack:
        source = BatchInput(given["input-file"], given.get("output-tmp-dir"), stack)
        output = BatchOutput(given["output-file"], source, stack)
        started = start(settings) if source.count else None
        output.begin()
        try:
            failed = asyncio.run(_answer_all(started, source, output.write, most)) if started else 0
        finally:
            if output.count < source.count:
                log.warning("The output has the results of the first %d of %d requests.", output.count, source.count)
    where = ' Each of those has its cause under "error".' if failed else ""
    log.info(f"{source.count - failed:,} of {source.count:,} requests were answered, and {failed:,} failed.{where}")
    return 0
