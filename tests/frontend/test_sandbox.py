"""The fork server is replaced when it is lost, however late that is noticed."""

import signal
import threading

import pytest

from firstlight.errors import RequestError
from firstlight.frontend.sandbox.worker import ForkServer, Worker


def answer_of(server):
    return Worker(server, 5, 64 << 20).call("upper")


def test_a_fork_server_that_dies_while_it_is_asked_is_replaced():
    server = ForkServer("Shouting", str, ("hello",))
    assert answer_of(server) == "HELLO"
    first = server._process
    first.send_signal(signal.SIGSTOP)  # alive when it is asked, and it never answers
    threading.Timer(0.2, first.kill).start()
    assert answer_of(server) == "HELLO"
    assert first.returncode == -signal.SIGKILL
    server.close()


def test_a_fork_server_that_cannot_start_is_an_error_that_says_so():
    server = ForkServer("Shouting", signal.raise_signal, (signal.SIGKILL,))
    with pytest.raises(RequestError, match="Shouting cannot be used now"):
        answer_of(server)
    server.close()
