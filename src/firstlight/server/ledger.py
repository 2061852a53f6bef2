"""Counts the bytes that all connections together hold."""

import contextlib
from collections.abc import Callable, Iterator

from firstlight.errors import RequestError


class Ledger:
    def __init__(self, most: int, refusal: str) -> None:
        self._most, self._refusal, self._held = most, refusal, 0

    @contextlib.contextmanager
    def account(self) -> Iterator[Callable[[int], None]]:
        """Yields a function that adds bytes, or raises a 429. They count until the block ends."""
        own = 0

        def add(size: int) -> None:
            nonlocal own
            if self._held + size > self._most:
                raise RequestError(f"{self._refusal} Try again shortly.", status=429)
            self._held, own = self._held + size, own + size

        try:
            yield add
        finally:
            self._held -= own
