"""Starts and ends firstlight's own child processes."""

import contextlib
import os
import signal
import subprocess
import sys
from typing import Any

IMPORT_SECONDS = 300  # for a child to import PyTorch, which can take minutes from a cold network disk
_WATCHER = """
import contextlib, signal, sys
sys.stdin.read()
for handle in sys.argv[1:]:
    with contextlib.suppress(OSError):
        signal.pidfd_send_signal(int(handle), signal.SIGKILL)
"""
_watchers: list["subprocess.Popen[bytes]"] = []


def python_command(module: str) -> list[str]:
    """Runs a module's `main` with this process's import path. The caller's script is never imported again."""
    bootstrap = f"import sys; sys.path[:] = sys.argv[1:]; from {module} import main; main()"
    return [sys.executable, "-c", bootstrap, *(path or os.getcwd() for path in sys.path)]


def end_group(process: "subprocess.Popen[Any]") -> None:
    """Kill a child that leads its own session, with anything that it started."""
    if process.returncode is None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)
    process.wait()


def describe_exit(status: int) -> str:
    if status >= 0:
        return f"exited with status {status}"
    return f"was killed by {signal.Signals(-status).name}"


def descendants() -> set[int]:
    import psutil  # late, since a model on one device runs without it

    return {child.pid for child in psutil.Process().children(recursive=True)}


def end_with_this_process(pids: set[int]) -> None:
    """Leaves a watcher that kills these descendants once this process is gone, however it went."""
    handles = []
    for pid in pids:
        with contextlib.suppress(OSError):
            handles.append(os.pidfd_open(pid))  # unlike a pid, it can never come to mean another process
    command = [sys.executable, "-I", "-S", "-c", _WATCHER, *map(str, handles)]
    _watchers.append(subprocess.Popen(command, stdin=subprocess.PIPE, pass_fds=handles, start_new_session=True))
    for handle in handles:
        os.close(handle)
