"""Calls as Gemma 4 writes them: `call:f{key:<|"|>text<|"|>,count:2}`.

This is JSON with bare keys, and with strings that stand unescaped between two special tokens. Real JSON is read too.
"""

import json
import re
from typing import Any

from firstlight.frontend.parsers import schema as schemas
from firstlight.frontend.parsers.lark import ANYTHING, LarkBuilder, literal, plain_string
from firstlight.frontend.parsers.output import Output
from firstlight.frontend.parsers.reader import Parse, Reader
from firstlight.frontend.parsers.syntax import CallSyntax, as_json, escaped, quoted, unquoted
from firstlight.frontend.parsers.tools import Tool, Tools

CALL, QUOTE = "call:", '<|"|>'
BRACKETS = {"{": "}", "[": "]"}
BARE_KEY = re.compile(r"[\w$@.-]+( [\w$@.-]+)*")
MOST_DEPTH = 32  # of a schema's rules; what lies deeper is held to JSON


def _json_string(reader: Reader) -> Parse[str | None]:
    parts: list[str] = []
    if not (yield from reader.json_value(parts.append)):
        return None
    text = unquoted("".join(parts))
    return "".join(parts)[1:-1] if text is None else text


def _key(reader: Reader, closer: str) -> Parse[str | None]:
    key: str | None
    if (yield from reader.accept(QUOTE)):
        key = yield from reader.text_until(QUOTE)
        yield from reader.accept(QUOTE)
    elif (yield from reader.peek()) == '"':
        key = yield from _json_string(reader)
    else:
        key = (yield from reader.text_until(":", ",", "}", "]", closer)).strip()
    yield from reader.skip()
    yield from reader.accept(":")
    yield from reader.skip()
    return key if (yield from reader.peek()) else None


def _scalar(reader: Reader, output: Output, closer: str) -> Parse[bool]:
    """False if the text ends first."""
    if (yield from reader.accept(QUOTE)):
        output.arguments('"')
        yield from reader.pass_until((QUOTE,), lambda text: output.arguments(escaped(text)), expected=True)
        whole = yield from reader.accept(QUOTE)
        output.arguments('"' * whole)
        return whole
    if (yield from reader.peek()) == '"':
        text = yield from _json_string(reader)
        output.arguments("" if text is None else quoted(text))
        return text is not None
    word = (yield from reader.text_until(",", "}", "]", closer)).strip()
    if whole := bool((yield from reader.peek())):
        output.arguments((as_json(word) or quoted(word)) if word else "null")
    return whole


def _arguments(reader: Reader, output: Output, closer: str) -> Parse[bool]:
    """Rewrite one object as JSON. It keeps its own stack, as a reply may nest deeper than Python can."""
    open_brackets: list[str] = []
    while True:
        if first := (yield from reader.peek()) in BRACKETS:
            open_brackets.append(reader.take(1))
            output.arguments(open_brackets[-1])
        elif not (yield from _scalar(reader, output, closer)):
            return False
        while True:
            yield from reader.skip(" \t\r\n,")
            ending = yield from reader.ahead("}", "]", closer)
            if not ending:
                break
            if ending != closer:  # the call's end closes all that the model left open
                reader.take(1)
            output.arguments(BRACKETS[open_brackets.pop()])
            first = False
            if not open_brackets:
                return True
        if not (yield from reader.peek()):
            return False
        output.arguments("" if first else ", ")
        if open_brackets[-1] == "{":
            if (key := (yield from _key(reader, closer))) is None:
                return False
            output.arguments(f"{quoted(key)}: ")


class _SchemaRules:
    """A schema as rules for Gemma's notation. A part that they cannot enforce exactly is held to JSON instead."""

    def __init__(self, lark: LarkBuilder, root: schemas.Schema) -> None:
        self._lark, self._root = lark, root
        self._names: dict[str, str] = {}

    def value(self, schema: Any, depth: int = 0) -> str:
        key = json.dumps(schema)
        if key not in self._names:  # named first, so that a schema may refer to itself
            name = self._names[key] = self._lark.declare()
            options = schemas.alternatives(schema, self._root) if depth < MOST_DEPTH else []
            native = [self._native(item, depth + 1) for item in options]
            others = [item for item, rule in zip(options, native, strict=True) if rule is None]
            rules = [rule for rule in native if rule]
            if others or not rules:
                rules.append(self._lark.json(schemas.standalone({"anyOf": others} if rules else schema, self._root)))
            self._lark.define(name, " | ".join(rules))
        return self._names[key]

    def _native(self, schema: schemas.Schema, depth: int) -> str | None:
        lark = self._lark
        if schemas.is_plain_string(schema, QUOTE):
            return f"{lark.marker(QUOTE)} {lark.text_before(plain_string(schema, QUOTE), QUOTE)}"
        if (listed := schemas.listed_properties(schema)) and all(map(BARE_KEY.fullmatch, listed[0])):
            members = {key: f"{literal(key + ':')} {self.value(item, depth)}" for key, item in listed[0].items()}
            return f'"{{" {lark.any_order(members, listed[1], ",")} "}}"'
        is_list = schema.get("type") == "array" and schemas.only(schema, "type", "items", "minItems", "maxItems")
        if is_list and isinstance(schema.get("items"), dict) and (bounds := schemas.bounds(schema, "Items")):
            (least, most), item = bounds, self.value(schema["items"], depth)
            if most == 0:
                return '"[" "]"'
            more = "" if most == 1 else f'("," {item}){{{max(least - 1, 0)},{"" if most is None else most - 1}}}'
            return f'"[" ({item} {more}){"" if least else "?"} "]"'
        return None


def _written(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{_written(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(_written, value)) + "]"
    return f"{QUOTE}{value}{QUOTE}" if isinstance(value, str) else json.dumps(value)


class GemmaSyntax(CallSyntax):
    @property
    def markers(self) -> tuple[str, ...]:
        return (QUOTE,)

    def read(self, reader: Reader, output: Output, tools: Tools, closer: str) -> Parse[bool]:
        if not (yield from reader.accept(CALL)):
            return False
        name = (yield from reader.text_until("{", "<", "\n")).strip()
        following = yield from reader.ahead("{", closer)
        if not name or not following:
            return False
        output.open_call(name)
        if following == closer:
            output.arguments("{}")
        output.call_is_open = following != closer and not (yield from _arguments(reader, output, closer))
        return True

    def arguments_rule(self, lark: LarkBuilder, schema: schemas.Schema) -> str:
        return _SchemaRules(lark, schema).value(schema) if schemas.is_divisible(schema) else lark.json(schema)

    def rule(self, lark: LarkBuilder, tool: Tool) -> str:
        arguments = self.arguments_rule(lark, tool.schema) if tool.strict else lark.terminal('"{" ' + ANYTHING)
        return f"{literal(CALL + tool.name)} {arguments}"

    def write(self, name: str, arguments: Any) -> str:
        return CALL + name + _written(arguments if isinstance(arguments, dict) else {"arguments": arguments})
