"""Sorts jobs by how long they turn out to take, so that a slow one only ever waits behind other slow ones."""

import contextlib
import os
import threading
from collections import OrderedDict, deque
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from dataclasses import dataclass, field
from typing import Any, TypeVar

from firstlight.frontend.sandbox.worker import ForkServer, Worker, WorkerLostError
from firstlight.threads import on_release

Outcome = TypeVar("Outcome")


@dataclass(frozen=True, eq=False)
class Tier:
    """A queue with one worker."""

    seconds: float  # of CPU time, for a job
    memory: int
    slower: "Tier | None" = None  # takes the jobs that pass these limits
    newest_first: bool = False  # so that a burst of slow jobs does not keep a newcomer waiting


@dataclass(eq=False)
class Owner:
    """The jobs of one request. Owners take turns, and all of an owner's jobs are slow once one has been."""

    is_slow: bool = False


@dataclass
class _Job:
    owner: Owner
    work: Callable[[Worker], Any]
    future: "Future[Any]" = field(default_factory=Future)  # it stays pending while it runs, so it can be cancelled


class _Queue:
    def __init__(self, server: ForkServer, tier: Tier, slower: "_Queue | None") -> None:
        self._server, self._tier, self._slower = server, tier, slower
        self._jobs: OrderedDict[Owner, deque[_Job]] = OrderedDict()
        self._changed, self._closed = threading.Condition(), False
        self._worker: Worker | None = None
        threading.Thread(target=self._run, name="firstlight-sandbox", daemon=True).start()

    def put(self, job: _Job) -> None:
        with self._changed:
            self._jobs.setdefault(job.owner, deque()).append(job)
            self._changed.notify()

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify()

    def _next(self) -> _Job | None:
        with self._changed:
            self._changed.wait_for(lambda: self._closed or any(self._jobs.values()))
            while not self._closed:
                owner, jobs = self._jobs.popitem(last=self._tier.newest_first)
                if len(jobs) > 1:
                    self._jobs[owner] = jobs
                if jobs:
                    return jobs.popleft()
            return None

    def _run(self) -> None:
        while job := self._next():
            with contextlib.suppress(InvalidStateError):  # it was cancelled meanwhile
                try:
                    self._perform(job)
                except Exception as error:
                    job.future.set_exception(error)
            del job

    def _perform(self, job: _Job) -> None:
        while not job.future.cancelled():
            if job.owner.is_slow and self._slower:
                self._slower.put(job)
                return
            worker = self._worker = self._worker or Worker(self._server, self._tier.seconds, self._tier.memory)
            worker.is_unwanted = job.future.cancelled
            try:
                job.future.set_result(job.work(worker))
                return
            except WorkerLostError as error:
                self._worker = None
                if job.future.cancelled() or (worker.answers and not error.timed_out):
                    continue  # what earlier jobs left in the worker may be to blame
                if not self._slower:
                    raise
                job.owner.is_slow = True


def _close(server: ForkServer, queues: dict[Tier, _Queue]) -> None:
    for queue in list(queues.values()):
        queue.close()
    server.close()


class Sandbox:
    """Safe on any thread. A job that passes the limits of its slowest tier raises WorkerLostError."""

    def __init__(self, title: str, factory: Callable[..., object], *arguments: Any) -> None:
        self._recipe = title, factory, arguments
        self._lock, self._pid = threading.Lock(), 0

    def submit(self, tier: Tier, owner: Owner, work: Callable[[Worker], Outcome]) -> "Future[Outcome]":
        """Cancelling the future ends the job, even while it runs."""
        with self._lock:
            if self._pid != os.getpid():  # on first use, and in a child that the caller has forked
                self._server, self._queues = ForkServer(*self._recipe), dict[Tier, _Queue]()
                on_release(self, _close, self._server, self._queues)
                self._pid = os.getpid()
            queue = self._queue_of(tier)
        queue.put(job := _Job(owner, work))
        return job.future

    def _queue_of(self, tier: Tier) -> _Queue:
        if tier not in self._queues:
            self._queues[tier] = _Queue(self._server, tier, self._queue_of(tier.slower) if tier.slower else None)
        return self._queues[tier]
