"""Splits a reply, as it streams, into reasoning, content and tool calls."""

import json
from dataclasses import dataclass
from functools import partial
from typing import Literal

from firstlight.frontend.parsers.reader import Parse, Reader
from firstlight.frontend.parsers.reasoning import CLOSE, OPEN, Reasoning
from firstlight.frontend.parsers.tools import FORCED_LIST, ToolFormat

Kind = Literal["reasoning", "content", "call", "arguments"]


@dataclass
class Piece:
    """A `call` holds a function's name, and the `arguments` that follow belong to it."""

    kind: Kind
    text: str


@dataclass(frozen=True)
class ParserConfig:
    reasoning: Reasoning = Reasoning.OFF
    style: ToolFormat | None = None  # None if the reply holds no calls to find
    tools: frozenset[str] = frozenset()
    named: str | None = None  # the whole answer is this tool's arguments
    parallel: bool = True
    verbatim: bool = False  # a grammar governs the answer, so its whitespace counts


def _string(raw: list[str]) -> str | None:
    try:
        value = json.loads("".join(raw), strict=False) if "".join(raw).startswith('"') else None
    except ValueError:
        return None
    return value.encode(errors="replace").decode() if isinstance(value, str) else None


class ReplyParser:
    def __init__(self, expected: ParserConfig) -> None:
        self.calls = 0
        self.call_is_open = False
        self._expected = expected
        self._reader = Reader()
        self._pieces: list[Piece] = []
        self._parsing = self._reply()

    def feed(self, text: str, last: bool) -> list[Piece]:
        self._reader.feed(text, last)
        next(self._parsing, None)
        pieces, self._pieces = self._pieces, []
        return pieces

    def _emit(self, kind: Kind, text: str) -> None:
        surplus = kind in ("call", "arguments") and self.calls > 1 and not self._expected.parallel
        if not text or surplus:
            return
        if kind != "call" and self._pieces and self._pieces[-1].kind == kind:
            self._pieces[-1].text += text
        else:
            self._pieces.append(Piece(kind, text))

    def _reply(self) -> Parse[None]:
        reader, expected, content = self._reader, self._expected, partial(self._emit, "content")
        blank = yield from self._reasoning()
        if expected.named is not None:
            if (yield from reader.peek()):
                self._open_call(expected.named)
                self.call_is_open = not (yield from reader.json_value(partial(self._emit, "arguments")))
        elif expected.style is FORCED_LIST:
            while (yield from reader.skip("[], ")) and (yield from self._call()):
                pass
        elif expected.style:
            yield from self._text_and_calls(expected.style, blank)
        else:
            content(blank)
            yield from reader.until("", content)

    def _reasoning(self) -> Parse[str]:
        """Returns any leading whitespace that turned out to belong to the answer."""
        reader, state = self._reader, self._expected.reasoning
        if state is Reasoning.OFF:
            return ""
        blank = yield from reader.skip()
        if not (yield from reader.accept(OPEN)) and state is Reasoning.MAY_OPEN:
            return blank
        yield from reader.skip()
        if (yield from reader.until(CLOSE, partial(self._emit, "reasoning"))) is not None:
            reader.take(len(CLOSE))
        if not self._expected.verbatim:
            yield from reader.skip()
        return ""

    def _text_and_calls(self, style: ToolFormat, leading: str) -> Parse[None]:
        reader, held = self._reader, [leading]

        def content(text: str) -> None:
            self._emit("content", "".join(held) + text)
            held.clear()

        while (blank := (yield from reader.until(style.opener or "{", content))) is not None:
            reader.record = written = [blank]
            reader.take(len(style.opener))
            yield from reader.skip()
            if (yield from self._call()):
                held.clear()
                yield from reader.skip()
                yield from reader.accept(style.closer)
                yield from reader.skip(" \t\r\n" + ";," * (not style.opener))
            else:
                content("".join(written))
            reader.record = None

    def _open_call(self, name: str) -> None:
        self.calls, self.call_is_open = self.calls + 1, True
        self._emit("call", name)

    def _call(self) -> Parse[bool]:
        """Read an object with a name and arguments, in either order. False if it turns out to be no call."""
        reader, style = self._reader, self._expected.style
        named, streamed, whole = False, False, False
        arguments: list[str] = []
        reading = yield from reader.accept("{")
        while reading:
            key, value = list[str](), list[str]()
            yield from reader.skip(" \t\r\n,")
            whole = yield from reader.accept("}")
            if whole or (yield from reader.peek()) != '"' or not (yield from reader.json_value(key.append)):
                break
            if ":" not in (yield from reader.skip(" \t\r\n:")):
                break
            is_arguments = _string(key) in ("arguments", "parameters") and not (streamed or arguments)
            if is_arguments and named and (yield from reader.peek()) == "{":
                reading = yield from reader.json_value(partial(self._emit, "arguments"))
                streamed = True
                continue
            reading = yield from reader.json_value(arguments.append if is_arguments else value.append)
            if _string(key) == "name" and not named:
                name = _string(value)
                if not name or not (name in self._expected.tools or (style and style.opener)):
                    return False
                named = True
                self._open_call(name)
        if named and not streamed and whole:  # some models write the arguments as a string, or leave them out
            written = _string(arguments) or "".join(arguments)
            self._emit("arguments", "{}" if written in ("", "null", '""') else written)
        self.call_is_open &= not (named and whole)
        return named
