"""What firstlight tells the person who runs it: notices, progress and sizes."""

import logging
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

log = logging.getLogger("firstlight")
# All but tab and newline; the marks that reverse a line's direction; and halves of a character.
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


class _StderrHandler(logging.Handler):
    """Looks up sys.stderr on each record, because notebooks and test runners replace it."""

    def emit(self, record: logging.LogRecord) -> None:
        prefix = "" if record.levelno == logging.INFO else f"{record.levelname.lower()}: "
        print(prefix + self.format(record), file=sys.stderr, flush=True)


class OnceLog:
    """Warnings that requests cause. Each is logged once, and only so many are, since clients choose their words."""

    def __init__(self, most: int = 100) -> None:
        self._most, self._logged = most, set[str]()

    def warn(self, message: str) -> None:
        if message not in self._logged and len(self._logged) < self._most:
            self._logged.add(message)
            log.warning("%s This is logged once.", message)


def start_logging(level: str) -> None:
    """Print to stderr, unless the program has set up logging of its own."""
    log.setLevel(level.upper())
    if not log.hasHandlers():
        log.addHandler(_StderrHandler())
        log.propagate = False


def print_plainly_if_uncaught(error: Exception) -> None:
    """If this very error ends the program, print its message in place of a traceback."""
    usual = sys.excepthook

    def hook(kind: type[BaseException], uncaught: BaseException, trace: Any) -> None:
        if getattr(uncaught, "prints_plainly", False):
            print(uncaught, file=sys.stderr)
        else:
            usual(kind, uncaught, trace)

    vars(error)["prints_plainly"] = True
    if getattr(usual, "__module__", None) != __name__:
        sys.excepthook = hook


@contextmanager
def progress(title: str, total: int, unit: str, delay: float = 0) -> Iterator[Callable[[int], Any]]:
    """Show a bar once `delay` seconds have passed, and yield the function that advances it."""
    from tqdm import tqdm

    interval = 0.1 if sys.stderr.isatty() else 5
    with tqdm(desc=title, total=total, unit=unit, unit_scale=unit == "B", delay=delay, mininterval=interval) as bar:
        yield bar.update


def inert(text: str) -> str:
    """Someone else's text, with the characters that a terminal would obey spelled out. Carriage returns are dropped."""
    return _CONTROLS.sub(lambda found: "" if found[0] == "\r" else found[0].encode("unicode_escape").decode(), text)


def size_text(count: float) -> str:
    for unit, scale in (("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if abs(count) >= scale:
            return f"{count / scale:,.2f} {unit}" if unit == "GiB" else f"{count / scale:,.0f} {unit}"
    return f"{count:.0f} bytes"


def listing(names: list[str], limit: int = 4) -> str:
    """The first few names, and how many more there are."""
    more = f" and {len(names) - limit:,} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + more


def table(rows: Sequence[Sequence[str]], indent: int = 0) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)) for row in rows)
    return "\n".join(" " * indent + line.rstrip() for line in lines)
