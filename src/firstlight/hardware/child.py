"""Asks questions in child processes, where a crash or a hang is only an answer."""

import contextlib
import json
import os
import selectors
import signal
import subprocess
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

FACTS_PREFIX = "firstlight-facts "
_KEPT_BYTES = 2**20
# `-c` puts the working folder on the path, where a source checkout would hide the installed package.
# A crash must leave no core file there.
_PREAMBLE = """import sys; sys.path[:] = [entry for entry in sys.path if entry]
import resource; resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
"""


@dataclass(frozen=True)
class Failure:
    kind: Literal["error", "crash", "timeout"]
    detail: str  # the exception, the signal's name or the time limit

    def __str__(self) -> str:
        return {"error": "", "crash": "killed by ", "timeout": "no answer in "}[self.kind] + self.detail


@dataclass(frozen=True)
class Answer:
    facts: dict[str, Any]  # all that the probe told before it ended
    failure: Failure | None


def _read_output(child: subprocess.Popen[bytes], deadline: float) -> bytes:
    """Read until the child ends or says that it is done; its own children may keep the pipe open for longer."""
    assert child.stdout is not None
    output = b""
    with selectors.DefaultSelector() as selector:
        selector.register(child.stdout, selectors.EVENT_READ)
        while time.monotonic() < deadline and b'"done": true}\n' not in output:
            ended = child.poll() is not None
            if selector.select(0 if ended else 0.1):
                if not (chunk := os.read(child.stdout.fileno(), 2**16)):
                    with contextlib.suppress(subprocess.TimeoutExpired):
                        child.wait(max(0, deadline - time.monotonic()))
                    break
                output = output[-_KEPT_BYTES:] + chunk
            elif ended:
                break
    return output


def run_tool(command: Sequence[str], seconds: float = 5) -> tuple[str, Failure | None]:
    """What a program prints on both streams, and how it failed."""
    try:
        child = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env={**os.environ, "PYTHONDONTWRITEBYTECODE": "1"},
            start_new_session=True,
        )
    except (OSError, ValueError) as error:
        return "", Failure("error", str(error))
    try:
        output = _read_output(child, time.monotonic() + seconds).decode(errors="replace")
        status = child.poll()
    finally:
        with contextlib.suppress(OSError):
            os.killpg(child.pid, signal.SIGKILL)
        with contextlib.suppress(subprocess.TimeoutExpired):  # a process stuck in a driver cannot be killed
            child.wait(1)
        if child.stdout:
            child.stdout.close()
    return output, _failure(status, output, seconds)


def _failure(status: int | None, output: str, seconds: float) -> Failure | None:
    if status is None:
        return Failure("timeout", f"{seconds:g} seconds")
    if status < 0:
        return Failure("crash", {s.value: s.name for s in signal.Signals}.get(-status, f"signal {-status}"))
    said = [line for line in output.splitlines() if line.strip() and not line.startswith(FACTS_PREFIX)]
    return Failure("error", said[-1][:500] if said else f"exit status {status}") if status else None


def run_probe(name: str, python: Sequence[str], arguments: Sequence[str], seconds: float) -> Answer:
    """Run a script of `hardware.probes` with `python`, which is an interpreter and its flags."""
    source = (Path(__file__).parent / "probes" / f"{name}.py").read_text()
    output, failure = run_tool([*python, "-B", "-c", _PREAMBLE + source, *arguments], seconds)
    facts: dict[str, Any] = {}
    for line in output.splitlines():
        if line.startswith(FACTS_PREFIX):
            with contextlib.suppress(ValueError, TypeError):
                facts.update(json.loads(line.removeprefix(FACTS_PREFIX)))
    return Answer(facts, None if facts.get("done") else failure or Failure("error", "it ended without an answer"))
