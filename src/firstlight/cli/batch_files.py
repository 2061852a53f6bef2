"""The two files of `run-batch`. Both are checked before a model loads."""

import contextlib
import io
import json
import os
import shutil
import stat
import sys
import tempfile
import urllib.request
from collections.abc import Iterator
from http.client import HTTPException
from pathlib import Path
from typing import IO, NamedTuple

from firstlight.config import limits
from firstlight.errors import Cause, FirstlightError, StartError

DOWNLOAD_SECONDS = 60  # of silence
EXAMPLE = '{"custom_id": "1", "method": "POST", "url": "/v1/chat/completions", "body": {...}}'


class Line(NamedTuple):
    number: int
    content: bytes | None  # UTF-8; None if it is past the limit


def _wrong(message: str, *fixes: str) -> StartError:
    return StartError(Cause.BAD_ARGUMENT, message, *fixes)


def _is_address(name: str) -> bool:
    return name.startswith(("http://", "https://"))


def _is_request(content: bytes | None) -> bool:
    try:
        fields = json.loads(content or b"")
    except (ValueError, RecursionError):
        return False
    return isinstance(fields, dict) and bool(fields.keys() & {"custom_id", "url", "body"})


class BatchInput:
    """A file, a pipe (`-` is standard input) or a download. It is read twice: first to count its lines."""

    def __init__(self, name: str, scratch: str | None, stack: contextlib.ExitStack) -> None:
        try:
            file = stack.enter_context(self._open(name))
            self.identity = None if _is_address(name) else os.fstat(file.fileno())
            if not (self.identity and stat.S_ISREG(self.identity.st_mode)):
                stream, file = file, stack.enter_context(tempfile.TemporaryFile(dir=scratch))  # noqa: SIM115
                shutil.copyfileobj(stream, file)
                if missing := getattr(stream, "length", 0):
                    raise OSError(f"the download ended {missing:,} bytes early")
            file.seek(0)
            # Bytes that are no text stay as they are, and fail their own line.
            self._text = io.TextIOWrapper(file, json.detect_encoding(file.read(4)), "surrogateescape")
            self.count = sum(1 for _ in self)
        except (OSError, HTTPException, ValueError) as error:
            raise _wrong(f"The input {name} cannot be read: {getattr(error, 'strerror', None) or error}.") from error
        first = next(iter(self), None)
        if first and ((first.content or b"").strip() == b"[" or not any(_is_request(line.content) for line in self)):
            raise _wrong(f"The input {name} is not a batch file.", f"write one JSON object on each line: {EXAMPLE}")

    @staticmethod
    def _open(name: str) -> IO[bytes]:
        if _is_address(name):
            response: IO[bytes] = urllib.request.urlopen(name, timeout=DOWNLOAD_SECONDS)
            return response
        return os.fdopen(os.dup(sys.stdin.fileno()), "rb") if name == "-" else Path(name).expanduser().open("rb")

    def __iter__(self) -> Iterator[Line]:
        """The lines that are not blank."""
        self._text.seek(0)
        for number, text in enumerate(iter(lambda: self._text.readline(limits.BODY_BYTES + 1), ""), 1):
            if len(text) > limits.BODY_BYTES:
                while text and not text.endswith("\n"):
                    text = self._text.readline(limits.BODY_BYTES)
                yield Line(number, None)
            elif text := text.strip().lstrip("\ufeff"):  # files that were joined each bring their mark
                yield Line(number, text.encode(errors="surrogateescape"))


class BatchOutput:
    """What a file holds stays until `begin`, so a start that fails destroys nothing, and leaves nothing."""

    def __init__(self, name: str, source: BatchInput, stack: contextlib.ExitStack) -> None:
        if _is_address(name):
            raise _wrong("The output must be a file: firstlight uploads nothing.", "write a file, then upload that")
        self._name, self._path = name, None if name == "-" else Path(name).expanduser()
        try:
            self._is_unused = self._path is not None and not os.path.lexists(self._path)
            file = self._path.open("ab") if self._path else os.fdopen(os.dup(sys.stdout.fileno()), "wb")
        except OSError as error:
            raise _wrong(f"The output {name} cannot be written: {error.strerror}.") from error
        self._file, identity = file, os.fstat(file.fileno())
        stack.callback(self._close)
        self._is_regular = stat.S_ISREG(identity.st_mode)
        if self._is_regular and source.identity and os.path.samestat(identity, source.identity):
            raise _wrong(f"The output {name} is the input file.", "name another file with -o")

    def begin(self) -> None:
        self._is_unused = False
        if self._path and self._is_regular:
            self._file.truncate(0)

    def write(self, line: bytes) -> None:
        try:
            self._file.write(line + b"\n")
            self._file.flush()
        except BrokenPipeError:
            raise
        except OSError as error:
            raise FirstlightError(f"The output {self._name} cannot be written: {error.strerror}.") from error

    def _close(self) -> None:
        with contextlib.suppress(OSError):  # `write` has reported it
            self._file.close()
        if self._path and self._is_unused:
            self._path.unlink(missing_ok=True)
