"""The two files of `run-batch`. Both are checked before a model loads."""

import contextlib
import io
import json
import os
import re
import shutil
import stat
import sys
import tempfile
import urllib.request
from collections.abc import Iterator
from http.client import HTTPException
from pathlib import Path
from typing import IO, Any, NamedTuple

from firstlight.config import limits
from firstlight.console import listing, log
from firstlight.errors import Cause, FirstlightError, StartError

DOWNLOAD_SECONDS = 60  # of silence
EXAMPLE = '{"custom_id": "1", "method": "POST", "url": "/v1/chat/completions", "body": {...}}'


class Line(NamedTuple):
    number: int
    content: bytes | None  # UTF-8; None if it is past the limit

    def fields(self) -> dict[str, Any]:
        """Read leniently, so that a line with a NaN or a stray byte still has its custom_id. Empty for no object."""
        try:
            found = json.loads((self.content or b"").decode(errors="replace"))
        except (ValueError, RecursionError):
            return {}
        return found if isinstance(found, dict) else {}


def _wrong(message: str, *fixes: str) -> StartError:
    return StartError(Cause.BAD_ARGUMENT, message, *fixes)


def _is_address(name: str) -> bool:
    return name.startswith(("http://", "https://"))


def _no_batch(name: str, first: Line) -> StartError:
    fix = f"write one JSON object on each line: {EXAMPLE}"
    if (content := first.content or b"").startswith(b"["):
        return _wrong(f"The input {name} is a JSON array, not a batch file.", "convert it with `jq -c '.[]'`", fix)
    problem = "has no custom_id, url or body" if first.fields() else "is not a whole JSON object"
    shown = content[:80].decode(errors="replace")
    return _wrong(f"The input {name} is not a batch file. Line {first.number} {problem}: {shown!r}", fix)


def _opens_array(line: Line) -> bool:
    """An array that goes on in the next lines, of which the last may pass for a request."""
    return bool(re.fullmatch(rb"\[(\s*\{.*[^\]])?", line.content or b""))


class BatchInput:
    """A file, a pipe (`-` is standard input) or a download. It is read twice: first to check and count its lines."""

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
            self.count = self._survey(name)
        except (OSError, HTTPException, UnicodeError) as error:
            raise _wrong(f"The input {name} cannot be read: {getattr(error, 'strerror', None) or error}.") from error

    def _survey(self, name: str) -> int:
        """Counts the lines. It refuses a file with no request, and warns of ids that cannot tell results apart."""
        count, has_request, seen, repeats = 0, False, set[int](), list[str]()
        for line in self:
            count, fields = count + 1, line.fields()
            has_request |= bool(fields.keys() & {"custom_id", "url", "body"})
            if fields.get("custom_id") is not None:
                if (key := hash(repr(fields["custom_id"]))) in seen:
                    repeats.append(str(line.number))
                seen.add(key)
        if (first := next(iter(self), None)) and (not has_request or _opens_array(first)):
            raise _no_batch(name, first)
        if repeats:
            advice = "They are answered too, so match the results by their order."
            log.warning("These lines repeat an earlier custom_id: %s. %s", listing(repeats), advice)
        return count

    @staticmethod
    def _open(name: str) -> IO[bytes]:
        if _is_address(name):
            try:
                response: IO[bytes] = urllib.request.urlopen(name, timeout=DOWNLOAD_SECONDS)
            except ValueError as error:  # a malformed address
                raise OSError(error) from error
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
        self.count = 0  # of the lines written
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
            self.count += 1
        except BrokenPipeError:
            raise
        except OSError as error:
            raise FirstlightError(f"The output {self._name} cannot be written: {error.strerror}.") from error

    def _close(self) -> None:
        with contextlib.suppress(OSError):  # `write` has reported it
            self._file.close()
        if self._path and self._is_unused:
            self._path.unlink(missing_ok=True)
