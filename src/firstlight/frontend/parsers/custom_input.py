"""Takes a custom tool's text out of the JSON arguments in which the model writes it."""

import re

from firstlight.frontend.parsers.syntax import unquoted

_OPENING = re.compile(r'\s*\{\s*"[^"]*"\s*:\s*"')
# Whole characters. The first half of a surrogate pair waits for the second.
_WHOLE = re.compile(r'(?:[^"\\]+|\\["\\/bfnrt]|\\u[dD][89abAB]..\\u[0-9a-fA-F]{4}|\\u(?![dD][89abAB])[0-9a-fA-F]{4})*')
LONGEST_ESCAPE = 12


class CustomInput:
    """A grammar holds the arguments to one string, unless the model strays into a spelling that it does not cover."""

    def __init__(self) -> None:
        self._held, self._is_open, self._is_done = "", False, False

    def feed(self, arguments: str) -> str:
        if self._is_done:
            return ""
        self._held += arguments
        if not self._is_open and (opening := _OPENING.match(self._held)):
            self._held, self._is_open = self._held[opening.end() :], True
        parts = []
        while self._is_open and self._held and not self._is_done:
            whole = found[0] if (found := _WHOLE.match(self._held)) else ""
            self._held, self._is_done = self._held[len(whole) :], self._held.startswith('"', len(whole))
            parts.append(unquoted(f'"{whole}"') or "")
            if self._is_done or len(self._held) < LONGEST_ESCAPE:
                break
            parts.append(self._held[0])  # a backslash that starts no escape
            self._held = self._held[1:]
        return "".join(parts)

    def rest(self) -> str:
        """At the call's end: arguments that held no string, as they were written."""
        rest, self._held = "" if self._is_open or '{"input": '.startswith(self._held) else self._held, ""
        return rest
