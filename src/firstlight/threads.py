"""Work on other threads, which never keeps Python from exiting."""

import os
import queue
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

Outcome = TypeVar("Outcome")
_Jobs = queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None]


def on_release(owner: object, release: Callable[..., object], *arguments: Any) -> "weakref.finalize[[], Any]":
    """Like weakref.finalize, but not in a forked child: threads and child processes stay with the parent."""
    pid = os.getpid()
    return weakref.finalize(owner, lambda: os.getpid() == pid and release(*arguments))


def _run(jobs: _Jobs) -> None:
    for job, future in iter(jobs.get, None):
        try:
            future.set_result(job())
        except Exception as error:
            future.set_exception(error)
        del job, future  # an idle thread must not keep their owner alive


class Lane:
    """Runs jobs in order on one thread. A job is queued whole or not at all, whenever Ctrl-C comes."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._start()

    def submit(self, job: Callable[[], Outcome]) -> "Future[Outcome]":
        if self._pid != os.getpid():
            self._start()
        future: Future[Outcome] = Future()
        self._jobs.put((job, future))
        return future

    def close(self) -> None:
        self._jobs.put(None)

    def _start(self) -> None:
        self._jobs: _Jobs = queue.SimpleQueue()
        threading.Thread(target=_run, args=[self._jobs], name=self._name, daemon=True).start()
        on_release(self, self._jobs.put, None).atexit = False
        self._pid = os.getpid()
