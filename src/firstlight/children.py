"""Starts and ends firstlight's own child processes."""

import contextlib
import os
import signal
import subprocess
import sys
from typing import Any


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
