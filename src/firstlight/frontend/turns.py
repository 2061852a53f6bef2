"""How work whose cost a client chooses gives way to others, and ends when its client leaves.

The server runs such work in turns (server/offload.py). Anywhere else, these calls do nothing.
"""

import contextlib
import threading
from concurrent import futures
from contextlib import AbstractContextManager
from typing import Any, TypeVar

Outcome = TypeVar("Outcome")


class Abandoned(BaseException):
    """Nobody waits for this work any more. It is no Exception, so that no handler of bad input catches it."""


class Turn:
    """That of work which has the process to itself."""

    abandoned = False

    def checkpoint(self) -> None:
        """Raises if the work has to end, and may block while others run."""

    def aside(self) -> AbstractContextManager[None]:
        """Lets others run while this work waits for something outside the process."""
        return contextlib.nullcontext()

    def wait(self, future: "futures.Future[Any]") -> None:
        futures.wait([future])


class _Local(threading.local):
    turn = Turn()


current = _Local()


def checkpoint() -> None:
    """Call it in every loop whose length a client chooses."""
    current.turn.checkpoint()


def wait_for(future: "futures.Future[Outcome]") -> Outcome:
    """The future is cancelled if the wait ends early."""
    try:
        current.turn.wait(future)
        return future.result()
    finally:
        future.cancel()
