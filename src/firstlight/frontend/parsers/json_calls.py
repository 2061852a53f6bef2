"""Calls as JSON objects: `{"name": "f", "arguments": {...}}`."""

import json
from dataclasses import dataclass
from typing import Any

from firstlight.frontend.parsers.lark import LarkBuilder, literal
from firstlight.frontend.parsers.output import Output
from firstlight.frontend.parsers.reader import Parse, Reader
from firstlight.frontend.parsers.syntax import CallSyntax, quoted, unquoted
from firstlight.frontend.parsers.tools import Tool, Tools

CALL_START = '{"name":'


@dataclass(frozen=True)
class JsonSyntax(CallSyntax):
    arguments_key: str = "arguments"
    bare: bool = False  # no marker opens a call, so only the name of a tool tells it from other JSON

    def read(self, reader: Reader, output: Output, tools: Tools, closer: str) -> Parse[bool]:
        """The name and the arguments may come in either order."""
        named, streamed, whole = False, False, False
        arguments: list[str] = []
        reading = yield from reader.accept("{")
        while reading:
            raw_key, value = list[str](), list[str]()
            yield from reader.skip(" \t\r\n,")
            whole = yield from reader.accept("}")
            if whole or (yield from reader.peek()) != '"' or not (yield from reader.json_value(raw_key.append)):
                break
            if ":" not in (yield from reader.skip(" \t\r\n:")):
                break
            key = unquoted("".join(raw_key))
            is_arguments = key in ("arguments", "parameters") and not (streamed or arguments)
            if is_arguments and named and (yield from reader.peek()) == "{":
                reading = yield from reader.json_value(output.arguments)
                streamed = True
                continue
            reading = yield from reader.json_value(arguments.append if is_arguments else value.append)
            if key == "name" and not named:
                name = unquoted("".join(value))
                if not name or (self.bare and name not in tools):
                    return False
                named = True
                output.open_call(name)
        if named and not streamed and whole:  # some models write the arguments as a string, or leave them out
            written = unquoted("".join(arguments)) or "".join(arguments)
            output.arguments("{}" if written in ("", "null", '""') else written)
        output.call_is_open &= not (named and whole)
        return named

    def rule(self, lark: LarkBuilder, tool: Tool) -> str:
        """A bare call is known only once `CALL_START` is written, so its rule starts after that."""
        start = '" "?' if self.bare else literal(f"{CALL_START} ")
        head = literal(f'{quoted(tool.name)}, "{self.arguments_key}": ')
        return f'{start} {head} {lark.json(tool.schema if tool.strict else {"type": "object"})} "}}"'

    def write(self, name: str, arguments: Any) -> str:
        return json.dumps({"name": name, self.arguments_key: arguments}, ensure_ascii=False)
