"""The parent's side of the fork server and its workers."""

import contextlib
import os
import signal
import socket
import subprocess
import threading
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

from firstlight.children import end_group, python_command
from firstlight.errors import RequestError

POLL_SECONDS = 0.1
BROKEN_LINK = (EOFError, OSError, IndexError)  # the last when no descriptor arrives
QUIET_LIBRARIES = {"OPENBLAS_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false", "RUST_BACKTRACE": "0"}


class WorkerLostError(Exception):
    """Its text completes "It ...", as in "took more than 5 seconds"."""

    def __init__(self, reason: str, timed_out: bool = False) -> None:
        super().__init__(reason)
        self.timed_out = timed_out


class ForkServer:
    """`factory(*arguments)` builds the service in the child, on first use and again if that child is lost."""

    def __init__(self, title: str, factory: Callable[..., object], arguments: tuple[Any, ...]) -> None:
        self._title, self._recipe = title, (factory, arguments)
        self._lock = threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None
        self._workers: set[int] = set()
        self._closed = False

    def fork(self, memory: int) -> tuple[int, Connection]:
        with self._lock:
            if self._process:
                # Only asking tells: a process that was just killed still looks alive.
                with contextlib.suppress(*BROKEN_LINK):
                    return self._ask_for_worker(memory)
                end_group(self._process)
            try:
                self._start()
                return self._ask_for_worker(memory)
            except BROKEN_LINK as error:
                message = f"{self._title} cannot be used now: no process could be started. Try again shortly."
                raise RequestError(message, status=429) from error

    def end(self, pid: int) -> int:
        """Returns the worker's exit status."""
        with self._lock:
            try:
                if pid in self._workers:
                    self._workers.remove(pid)
                    self._control.send(("end", pid))
                    return int(self._control.recv())
            except (EOFError, OSError):
                pass
            return -signal.SIGKILL

    def close(self) -> None:
        self._closed = True
        if self._process:
            end_group(self._process)

    def _ask_for_worker(self, memory: int) -> tuple[int, Connection]:
        self._control.send(("fork", memory))
        self._workers.add(pid := self._control.recv())
        with socket.socket(fileno=os.dup(self._control.fileno())) as link:
            return pid, Connection(socket.recv_fds(link, 1, 1)[1][0])

    def _start(self) -> None:
        if self._closed:
            raise EOFError
        ours, theirs = socket.socketpair()
        with theirs:
            self._control, self._workers = Connection(ours.detach()), set()
            self._process = subprocess.Popen(
                python_command("firstlight.frontend.sandbox.forkserver"),
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                env=os.environ | QUIET_LIBRARIES,
                start_new_session=True,
            )
        self._control.send(self._recipe)
        if problem := self._control.recv():
            end_group(self._process)
            raise RequestError(f"{self._title} cannot be used here: {problem}")


class Worker:
    """One forked process. A call may take `seconds` of CPU time, and the process may grow by `memory` bytes."""

    def __init__(self, server: ForkServer, seconds: float, memory: int) -> None:
        self._server, self._seconds, self._memory = server, seconds, memory
        self._pid, self._connection = server.fork(memory)
        self.is_unwanted: Callable[[], bool] = lambda: False
        self.answers = 0
        self.last_seconds = 0.0  # of CPU time, that the last call took

    def call(self, method: str, *arguments: Any) -> Any:
        try:
            self._connection.send((self._seconds, method, arguments))
            while not self._connection.poll(POLL_SECONDS):
                if self.is_unwanted():
                    raise EOFError
            outcome, self.last_seconds = self._connection.recv()
        except (EOFError, OSError):
            raise self._explained(self.end()) from None
        self.answers += 1
        return outcome

    def end(self) -> int:
        self._connection.close()
        return self._server.end(self._pid)

    def _explained(self, status: int) -> WorkerLostError:
        if status == -signal.SIGPROF:
            return WorkerLostError(f"took more than the limit of {self._seconds:g} seconds", timed_out=True)
        if status in (2, -signal.SIGABRT):  # Rust aborts when an allocation fails
            return WorkerLostError(f"needed more than the limit of {self._memory >> 20} MiB")
        if status == -signal.SIGSEGV:
            return WorkerLostError(
                "crashed the library that reads it, as one that is nested or chained too deeply does"
            )
        return WorkerLostError("ended the process that reads it")
