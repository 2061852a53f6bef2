"""The child that prepares a service once, and forks a fresh worker whenever one is needed."""

import contextlib
import os
import resource
import signal
import socket
from multiprocessing.connection import Connection
from typing import Any, NoReturn

import psutil

from firstlight.hardware.heap import return_free_memory

HEAVY_SECONDS = 0.05  # a job that took this long may have left much freed memory behind


def _work(service: object, connection: Connection, memory: int) -> NoReturn:
    """The kernel enforces both limits, so they hold inside native code too. The timer counts CPU time alone."""
    status = 1
    try:
        with contextlib.suppress(ValueError):  # a lower limit is in force already
            resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + memory,) * 2)
        while True:
            seconds, method, arguments = connection.recv()
            signal.setitimer(signal.ITIMER_PROF, seconds)
            outcome = getattr(service, method)(*arguments)
            left, _ = signal.setitimer(signal.ITIMER_PROF, 0)
            connection.send((outcome, seconds - left))
            del arguments, outcome
            if seconds - left > HEAVY_SECONDS:
                return_free_memory()
    except MemoryError:
        status = 2
    finally:
        os._exit(status)


def _fork(service: object, control: Connection, memory: int) -> None:
    ours, theirs = socket.socketpair()
    with ours, theirs:
        if (pid := os.fork()) == 0:
            control.close()
            theirs.close()
            _work(service, Connection(ours.detach()), memory)
        control.send(pid)
        with socket.socket(fileno=os.dup(control.fileno())) as link:
            socket.send_fds(link, [b"."], [theirs.fileno()])


def _end(pid: int) -> int:
    """A worker is reaped only here, so until then its pid cannot come to mean another process."""
    os.kill(pid, signal.SIGKILL)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def _build(factory: Any, arguments: tuple[Any, ...]) -> object:
    service = factory(*arguments)
    return_free_memory()
    return service


def main() -> None:
    """It ends, with its workers, when the parent's side of standard input closes."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    control = Connection(0)
    try:
        try:
            service = _build(*control.recv())
        except Exception as error:
            control.send(f"{error!s:.500}")
            return
        control.send(None)
        while True:
            order, value = control.recv()
            if order == "fork":
                _fork(service, control, value)
            else:
                control.send(_end(value))
    finally:
        os.killpg(0, signal.SIGKILL)
