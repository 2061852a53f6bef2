"""A rank in a child process on this machine. The child ends when its parent does, however that happens."""

import contextlib
import ctypes
import os
import signal
import subprocess
import tempfile
import threading
from collections.abc import Callable
from concurrent.futures import Future
from multiprocessing.connection import Connection, Pipe
from typing import Any

from firstlight.children import describe_exit, end_group, python_command
from firstlight.hardware.network import LOOPBACK
from firstlight.threads import Lane
from firstlight.workers.base import RankLostError
from firstlight.workers.rank import Rank

PIPES_VARIABLE = "FIRSTLIGHT_RANK_PIPES"
SET_PARENT_DEATH_SIGNAL = 1


class ProcessHandle:
    address, node = LOOPBACK, "this machine"

    def __init__(self) -> None:
        (self._calls, own_calls), (self._pulses, own_pulses) = Pipe(), Pipe()
        self._call_lane, self._pulse_lane = Lane("firstlight-rank"), Lane("firstlight-rank")
        self._output = tempfile.TemporaryFile()  # noqa: SIM115
        pipes = own_calls.fileno(), own_pulses.fileno()
        variables = {PIPES_VARIABLE: " ".join(map(str, pipes)), "OPENBLAS_NUM_THREADS": "1"}
        options: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stdout": self._output, "stderr": self._output}
        options |= {"pass_fds": pipes, "env": os.environ | variables, "start_new_session": True}
        # From the lane's thread, because the child's death signal follows the thread that started it.
        with own_calls, own_pulses:
            starting = self._call_lane.submit(lambda: subprocess.Popen(python_command(__name__), **options))
            self._process: subprocess.Popen[bytes] = starting.result()

    def call(self, method: str, *arguments: Any) -> "Future[Any]":
        return self._call_lane.submit(lambda: self._ask(self._calls, (method, arguments)))

    def pulse(self) -> "Future[int]":
        return self._pulse_lane.submit(lambda: self._ask(self._pulses, ()))

    def close(self) -> None:
        end_group(self._process)
        for lane, closing in ((self._call_lane, self._calls.close), (self._pulse_lane, self._pulses.close)):
            lane.submit(closing)
            lane.close()

    def _ask(self, connection: Connection, message: Any) -> Any:
        try:
            connection.send(message)
            return connection.recv()
        except (EOFError, OSError):
            status, output = self._process.wait(), self._output.fileno()
        ending = os.pread(output, 4096, max(0, os.fstat(output).st_size - 4096)).decode(errors="replace")
        said = ending.strip().rpartition("\n")[2][:300]
        hint = ", as when the system runs out of memory" if status == -signal.SIGKILL else said and f", after: {said}"
        raise RankLostError(describe_exit(status) + hint)


def _answer(connection: Connection, reply: Callable[..., Any]) -> None:
    with contextlib.suppress(EOFError, OSError):
        while True:
            connection.send(reply(*connection.recv()))
    os._exit(0)


def main() -> None:
    with contextlib.suppress(AttributeError):  # Linux alone has it; elsewhere the closed pipes end the child
        ctypes.CDLL(None).prctl(SET_PARENT_DEATH_SIGNAL, signal.SIGKILL)
    calls, pulses = (Connection(int(number)) for number in os.environ.pop(PIPES_VARIABLE).split())
    for connection in (calls, pulses):
        os.set_inheritable(connection.fileno(), False)
    rank = Rank()
    threading.Thread(target=_answer, args=(pulses, rank.pulse), daemon=True).start()
    _answer(calls, rank.perform)
