"""What firstlight tells the person who runs it: notices, progress and sizes."""

import logging
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

log = logging.getLogger("firstlight")


class _StderrHandler(logging.Handler):
    """Looks up sys.stderr on each record, because notebooks and test runners replace it."""

    def emit(self, record: logging.LogRecord) -> None:
        prefix = "" if record.levelno == logging.INFO else f"{record.levelname.lower()}: "
        print(prefix + self.format(record), file=sys.stderr, flush=True)


def start_logging(level: str) -> None:
    """Print to stderr, unless the program has set up logging of its own."""
    log.setLevel(level.upper())
    if not log.hasHandlers():
        log.addHandler(_StderrHandler())
        log.propagate = False


@contextmanager
def progress(title: str, total: int, unit: str, delay: float = 0) -> Iterator[Callable[[int], Any]]:
    """Show a bar once `delay` seconds have passed, and yield the function that advances it."""
    from tqdm import tqdm

    interval = 0.1 if sys.stderr.isatty() else 5
    with tqdm(desc=title, total=total, unit=unit, unit_scale=unit == "B", delay=delay, mininterval=interval) as bar:
        yield bar.update


def size_text(count: float) -> str:
    for unit, scale in (("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if abs(count) >= scale:
            return f"{count / scale:,.2f} {unit}" if unit == "GiB" else f"{count / scale:,.0f} {unit}"
    return f"{count:.0f} bytes"


def listing(names: list[str], limit: int = 4) -> str:
    """The first few names, and how many more there are."""
    more = f" and {len(names) - limit:,} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + more
