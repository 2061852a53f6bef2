"""Runs checks, and the writing of large replies, off the event loop: one at a time, and the smallest first.

Python runs one thread at a time anyway, and each busy thread lengthens the engine's every wait for the GIL.
"""

import asyncio
import contextlib
import contextvars
import heapq
import itertools
import math
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from functools import partial
from typing import Any, TypeVar

from firstlight.errors import RequestError
from firstlight.frontend import turns
from firstlight.hardware.heap import return_free_memory

BYTES_PER_SECOND = 10e6  # for a first guess at a job's time
LOOK_SECONDS = 0.005  # between a job's looks at the queue
# A parsed body can take 50 times its size, so only a few large ones may be in the middle of their work at once.
SMALL_BYTES, LEAST_CHARGE, ALL_CHARGES = 256 << 10, 12 << 20, 48 << 20
Outcome = TypeVar("Outcome")


class _Job(turns.Turn):
    def __init__(self, queue: "_Queue", size: int, seconds: float, work: Callable[[], Any]) -> None:
        self.size, self.used = size, 0.0
        self.charge = 0 if size <= SMALL_BYTES else min(max(size, LEAST_CHARGE), ALL_CHARGES - LEAST_CHARGE)
        self.outcome: asyncio.Future[Any] = asyncio.get_running_loop().create_future()
        self._queue, self._most_seconds, self._work = queue, seconds, work
        self._granted, self._woken = threading.Event(), threading.Event()
        self._thread: threading.Thread | None = None
        self._next_look = 0.0

    @property
    def weight(self) -> float:
        return 0 if self._queue.in_order else max(self.used, self.size / BYTES_PER_SECOND)

    def resume(self) -> None:
        """A job has no thread until its first turn."""
        self._granted.set()
        if self._thread is None:
            self._thread = threading.Thread(target=self._run, name="firstlight-check", daemon=True)
            self._thread.start()

    def abandon(self) -> None:
        self.abandoned = True
        self._granted.set()
        self._woken.set()
        if self._thread is None:
            self._work = lambda: None  # it may stay in the queue for a while, and must not hold its request

    def checkpoint(self) -> None:
        if self.abandoned:
            raise turns.Abandoned
        if (now := time.monotonic()) < self._next_look:
            return
        self._next_look, self.used = now + LOOK_SECONDS, time.thread_time()
        if self.used > self._most_seconds:
            raise RequestError(f"Reading the request took more than the limit of {self._most_seconds:g} seconds.")
        if self._queue.has_lighter_than(self):
            self._await_turn()

    def wait(self, future: "Future[Any]") -> None:
        woken = self._woken = threading.Event()
        future.add_done_callback(lambda _: woken.set())
        with self.aside():
            if not self.abandoned:
                woken.wait()

    @contextlib.contextmanager
    def aside(self) -> Iterator[None]:
        self._queue.leave(self)
        yield
        self._await_turn()

    def _await_turn(self) -> None:
        self._granted.clear()
        self._queue.pause(self)
        if not self.abandoned:
            self._granted.wait()
        if self.abandoned:
            raise turns.Abandoned

    def _run(self) -> None:
        turns.current.turn = self
        try:
            self.settle(self._work(), None)
        except turns.Abandoned:
            pass
        except BaseException as error:  # a panic in a Rust library is no Exception
            self.settle(None, error if isinstance(error, Exception) else RuntimeError(repr(error)))
        finally:
            self._queue.leave(self, has_ended=True)
            if self.size > LEAST_CHARGE:
                return_free_memory()

    def settle(self, result: object, error: Exception | None) -> None:
        def deliver() -> None:
            if not outcome.done():
                outcome.set_exception(error) if error else outcome.set_result(result)

        outcome = self.outcome
        with contextlib.suppress(RuntimeError):  # the loop has closed
            outcome.get_loop().call_soon_threadsafe(deliver)


class _Queue:
    def __init__(self, in_order: bool) -> None:
        self.in_order = in_order
        self._lock = threading.Lock()
        self._unstarted: list[tuple[float, int, _Job]] = []  # a heap
        self._paused: list[_Job] = []
        self._arrivals = itertools.count()
        self._holder: _Job | None = None
        self._charges = 0  # of the jobs that have started

    def add(self, job: _Job) -> None:
        with self._lock:
            heapq.heappush(self._unstarted, (job.weight, next(self._arrivals), job))
        self._grant()

    def pause(self, job: _Job) -> None:
        with self._lock:
            self._paused.append(job)
            self._holder = None if self._holder is job else self._holder
        self._grant()

    def leave(self, job: _Job, has_ended: bool = False) -> None:
        with self._lock:
            self._holder = None if self._holder is job else self._holder
            self._charges -= job.charge * has_ended
        self._grant()

    def has_lighter_than(self, job: _Job) -> bool:
        with self._lock:
            best = self._best()
            return best is not None and 2 * best.weight + LOOK_SECONDS < job.weight

    def _best(self) -> _Job | None:
        while self._unstarted and self._unstarted[0][2].abandoned:
            heapq.heappop(self._unstarted)
        self._paused = [job for job in self._paused if not job.abandoned]
        firsts = [job for _, _, job in self._unstarted[:1] if self._charges + job.charge <= ALL_CHARGES]
        return min([*self._paused, *firsts], key=lambda job: job.weight, default=None)

    def _grant(self) -> None:
        with self._lock:
            while self._holder is None and (job := self._best()):
                if job in self._paused:
                    self._paused.remove(job)
                else:
                    self._charges += heapq.heappop(self._unstarted)[2].charge
                try:
                    job.resume()
                    self._holder = job
                except RuntimeError:
                    self._charges -= job.charge
                    job.settle(None, RequestError("The server can start no more threads. Try again.", status=429))


class Offload:
    """Use it on the event loop's thread. `in_order` suits a batch, whose supply of smaller jobs never ends."""

    def __init__(self, in_order: bool = False) -> None:
        self._queue = _Queue(in_order)
        self._open: set[_Job] = set()

    async def run(self, work: Callable[[], Outcome], size: int, seconds: float = math.inf) -> Outcome:
        """`size` is in bytes, and `seconds` limits its CPU time. Cancelling ends the work at its next checkpoint."""
        in_context = partial(contextvars.copy_context().run, work)  # which says whose request it is
        self._open.add(job := _Job(self._queue, size, seconds, in_context))
        try:
            self._queue.add(job)
            outcome: Outcome = await job.outcome
            return outcome
        finally:
            job.abandon()
            self._open.remove(job)

    def end_all(self, error: Exception) -> None:
        for job in self._open:
            job.settle(None, error)
