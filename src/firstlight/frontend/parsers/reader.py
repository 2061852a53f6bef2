"""Text that arrives in pieces, for parsers written as generators: they yield whenever they need more."""

import re
from collections.abc import Callable, Generator
from typing import TypeVar

from firstlight.frontend.stream import partial_match

Value = TypeVar("Value")
Parse = Generator[None, None, Value]
Sink = Callable[[str], None]
_IN_STRING = re.compile(r'["\\]')
_OUTSIDE_STRING = re.compile(r'["{}\[\]]')
_END_OF_SCALAR = re.compile(r"[,}\]\s]")


class Reader:
    """What a parser does depends only on the text, never on where it was cut."""

    def __init__(self) -> None:
        self._text, self._at = "", 0
        self._closed = False
        self.record: list[str] | None = None  # while this is a list, it collects all that is taken

    def feed(self, text: str, last: bool) -> None:
        self._text, self._at, self._closed = self._text[self._at :] + text, 0, last

    def take(self, count: int) -> str:
        taken = self._text[self._at : self._at + count]
        self._at += len(taken)
        if self.record is not None:
            self.record.append(taken)
        return taken

    def peek(self) -> Parse[str]:
        """The next character, or nothing at the end."""
        while self._at == len(self._text) and not self._closed:
            yield
        return self._text[self._at : self._at + 1]

    def skip(self, characters: str = " \t\r\n") -> Parse[str]:
        skipped = []
        while (character := (yield from self.peek())) and character in characters:
            skipped.append(self.take(1))
        return "".join(skipped)

    def accept(self, word: str) -> Parse[bool]:
        """Take the word if it comes next."""
        while (ahead := self._text[self._at : self._at + len(word)]) != word:
            if self._closed or not word.startswith(ahead):
                return False
            yield
        self.take(len(word))
        return True

    def until(self, marker: str, sink: Sink) -> Parse[str | None]:
        """Pass on the text before the marker, but return the whitespace just before it. None if it never comes."""
        blank: list[str] = []
        while True:
            found = self._text.find(marker, self._at) if marker else -1
            held = 0 if self._closed or not marker else partial_match(self._text[self._at :], [marker])
            text = self.take((found if found >= 0 else len(self._text) - held) - self._at)
            if body := text.rstrip() if marker else text:
                sink("".join([*blank, body]))
                blank.clear()
            blank.append(text[len(body) :])
            if found >= 0:
                return "".join(blank)
            if self._closed:
                sink("".join(blank))
                return None
            yield

    def _pass_on(self, pattern: re.Pattern[str], sink: Sink) -> Parse[str]:
        """Pass on the text before the pattern's next match, and return the matching character untaken."""
        while (yield from self.peek()):
            match = pattern.search(self._text, self._at)
            sink(self.take((match.start() if match else len(self._text)) - self._at))
            if match:
                return match[0]
        return ""

    def json_value(self, sink: Sink) -> Parse[bool]:
        """Pass on one JSON value as it is written. False if the text ends first."""
        if (yield from self.peek()) not in ('"', "{", "["):
            return bool((yield from self._pass_on(_END_OF_SCALAR, sink)))
        depth, in_string = 0, False
        while character := (yield from self._pass_on(_IN_STRING if in_string else _OUTSIDE_STRING, sink)):
            sink(self.take(1))
            if character == "\\":
                yield from self.peek()
                sink(self.take(1))
            in_string ^= character == '"'
            depth += (character in "{[") - (character in "}]")
            if depth == 0 and not in_string:
                return True
        return False
