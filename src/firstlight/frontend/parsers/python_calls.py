"""Calls as Python writes them: `f(city='Paris', days=2)`. Values are literals, in Python's spelling or JSON's."""

import json
import re
from dataclasses import dataclass
from typing import Any

from firstlight.frontend.parsers import schema as schemas
from firstlight.frontend.parsers.lark import ANYTHING, LarkBuilder, literal
from firstlight.frontend.parsers.output import Output
from firstlight.frontend.parsers.reader import Parse, Reader, Sink
from firstlight.frontend.parsers.syntax import CallSyntax, as_json, escaped, members, quoted
from firstlight.frontend.parsers.tools import Tool, Tools

QUOTES = ("'", '"')
BRACKETS = {"[": "[]", "(": "[]", "{": "{}"}  # what each becomes in JSON
ESCAPES = dict(zip("abfnrtv0\\'\"/", "\a\b\f\n\r\t\v\0\\'\"/", strict=True)) | {"\n": ""}
HEX_DIGITS = {"x": 2, "u": 4, "U": 8}
NAME = re.compile(r"[\w$@.-]+")
LOOK_AHEAD = 200
# Templates print strings without escapes, and models copy that. So a quote ends a string only before one of these.
AFTER_ARGUMENT = re.compile(r"\s*(,\s*)?\)\s*[],<]|\s*(,\s*)?\) *\n|\s*,\s*[\w$@.-]+\s*=")
BEFORE_THAT = re.compile(r"\s*(,\s*)?(\)\s*)?|\s*,\s*[\w$@.-]+\s*")
AFTER_ITEM, KEYWORD = re.compile(r"\s*[],:)}]"), re.compile(r"[\w$@.-]+\s*=")
SPACES, BEFORE_KEYWORD = re.compile(r"\s*"), re.compile(r"[\w$@.-]*\s*")


def _follows(reader: Reader, whole: re.Pattern[str], start: re.Pattern[str]) -> Parse[bool]:
    """Whether `whole` comes next, or the text ends in what may be its `start`. Nothing is taken."""
    seen = ""
    while len(seen) < LOOK_AHEAD and (character := (yield from reader.peek(len(seen)))):
        seen += character
        if whole.fullmatch(seen):
            return True
        if not start.fullmatch(seen):
            return False
    return True


def _escape(reader: Reader) -> Parse[str]:
    """What follows a backslash, as part of a JSON string."""
    yield from reader.peek()
    letter, digits = reader.take(1), ""
    if not letter or letter in ESCAPES:
        return escaped(ESCAPES.get(letter, ""))
    while len(digits) < HEX_DIGITS.get(letter, 0) and re.fullmatch("[0-9a-fA-F]", (yield from reader.peek())):
        digits += reader.take(1)
    if len(digits) != HEX_DIGITS.get(letter) or int(digits, 16) > 0x10FFFF:
        return escaped(f"\\{letter}{digits}")
    return json.dumps(chr(int(digits, 16)))[1:-1]  # it stays an escape, since it may be half of a surrogate pair


def _string(reader: Reader, sink: Sink, ending: tuple[re.Pattern[str], re.Pattern[str]]) -> Parse[bool]:
    quote = reader.take(1)
    quote *= 3 if (yield from reader.accept(quote * 2)) else 1
    sink('"')
    while found := (yield from reader.pass_until((quote, "\\"), lambda text: sink(escaped(text)), expected=True)):
        if reader.take(len(found)) == "\\":
            sink((yield from _escape(reader)))
        elif (yield from _follows(reader, *ending)):
            sink('"')
            return True
        else:
            sink(escaped(quote))
    return False


def _word(reader: Reader, sink: Sink, is_key: bool) -> Parse[bool]:
    word = (yield from reader.text_until(",", ")", "]", "}", *":" * is_key)).strip()
    if whole := bool((yield from reader.peek())):
        sink(quoted(word) if is_key else (as_json(word) or quoted(word)) if word else "null")
    return whole


def _value(reader: Reader, sink: Sink, has_keyword: bool) -> Parse[bool]:
    """Rewrite one literal as JSON. False if the text ends first. A reply may nest deeper than Python can recurse."""
    closers: list[str] = []
    counts: list[int] = []  # of the keys and values so far, inside each open bracket
    while character := (yield from reader.peek()):
        is_key = closers[-1:] == ["}"] and counts[-1] % 2 == 1
        if character in BRACKETS and not is_key:
            opener, closer = BRACKETS[reader.take(1)][0], BRACKETS[character][1]
            sink(opener)
            closers.append(closer)
            counts.append(0)
        elif character in QUOTES:
            ending = (AFTER_ARGUMENT, BEFORE_THAT) if has_keyword and not closers else (AFTER_ITEM, SPACES)
            if not (yield from _string(reader, sink, ending)):
                return False
        elif not (yield from _word(reader, sink, is_key)):
            return False
        while closers:
            yield from reader.skip(" \t\r\n,:")
            awaits_value = closers[-1] == "}" and counts[-1] % 2 == 1
            if not (yield from reader.ahead(")", "]", "}")):
                break
            reader.take(1)
            sink(": null" * awaits_value + closers.pop())
            counts.pop()
        else:
            return True
        if (yield from reader.peek()):
            sink(": " if awaits_value else ", " * (counts[-1] > 0))
        counts[-1] += 1
    return False


def literal_as_json(text: str) -> str | None:
    """The JSON for a Python list or dict, if the text is one and nothing more."""
    reader, parts = Reader(), list[str]()
    reader.feed(text, last=True)
    reader.record = taken = list[str]()
    next(_value(reader, parts.append, has_keyword=False), None)
    return as_json("".join(parts)) if "".join(taken) == text else None


def _arguments(reader: Reader, output: Output, tool: Tool | None) -> Parse[bool]:
    listed = tool.schema.get("properties") if tool else None
    in_order, count = list(listed) if isinstance(listed, dict) else [], 0
    output.arguments("{")
    while True:
        yield from reader.skip(" \t\r\n,")
        if not (character := (yield from reader.peek())):
            return False
        if character in ")]}":
            reader.take(character != "]")  # a square bracket belongs to the list of calls
            output.arguments("}")
            return True
        if (yield from reader.accept("**")):
            if tool and tool.strict and not count:  # the grammar's way to hold the whole object to its schema
                return (yield from _unpacked(reader, output))
            continue
        if has_keyword := (yield from _follows(reader, KEYWORD, BEFORE_KEYWORD)):
            key = (yield from reader.text_until("=")).strip()
            if not (yield from reader.accept("=")):
                return False
        else:
            key = in_order[count] if count < len(in_order) else str(count)
        output.arguments(f"{', ' * (count > 0)}{quoted(key)}: ")
        yield from reader.skip()
        if not (yield from _value(reader, output.arguments, has_keyword)):
            return False
        count += 1


def _unpacked(reader: Reader, output: Output) -> Parse[bool]:
    parts: list[str] = []
    whole = yield from reader.json_value(parts.append)
    output.arguments("".join(parts)[1:])
    yield from reader.accept(")")
    return whole


def _single_quoted(schema: schemas.Schema) -> str:
    """An expression for a terminal, from a schema that `is_plain_string` has passed."""
    if "const" in schema:
        return literal("'" + escaped(schema["const"]).replace('\\"', '"') + "'")
    return rf"""/'([^'\\\n]|\\['"\\nrt]){{{schema.get("minLength", 0)},{schema.get("maxLength", "")}}}'/"""


def _value_rule(lark: LarkBuilder, schema: Any, root: schemas.Schema) -> str:
    options = schemas.alternatives(schema, root)
    rules = [lark.json(schemas.standalone(schema, root))]
    plain = [item for item in options if schemas.is_plain_string(item, "'") and "pattern" not in item]
    rules += [lark.terminal(_single_quoted(item)) for item in plain]
    rules += ['"None"'] * any(map(schemas.is_null, options))
    rules += ['"True"', '"False"'] * any(schemas.is_any_boolean(item) for item in options)
    return f"({' | '.join(rules)})"


@dataclass(frozen=True)
class PythonSyntax(CallSyntax):
    bare: bool = False  # no marker opens the list of calls, so only the name of a tool tells it from other text

    def read(self, reader: Reader, output: Output, tools: Tools, closer: str) -> Parse[bool]:
        letters = []
        while NAME.fullmatch((yield from reader.peek())):
            letters.append(reader.take(1))
        name = "".join(letters)
        if not name or (self.bare and name not in tools) or not (yield from reader.accept("(")):
            return False
        output.open_call(name)
        output.call_is_open = not (yield from _arguments(reader, output, tools.get(name)))
        return True

    def can_name(self, name: str) -> bool:
        return bool(NAME.fullmatch(name))

    def rule(self, lark: LarkBuilder, tool: Tool) -> str:
        root = tool.schema
        listed = schemas.listed_properties(root) if schemas.is_divisible(root) else None
        if not tool.strict:  # anything up to the closing bracket, which is not one inside a string or a tuple
            text = lark.terminal(r"""/([^'"()]|'([^'\\]|\\(?s:.))*'|"([^"\\]|\\(?s:.))*")+/""")
            body = lark.declare()
            lark.define(body, f'({text} | "(" {body} ")")*')
        elif listed and all(map(NAME.fullmatch, listed[0])):
            rules = {key: f"{literal(key + '=')} {_value_rule(lark, item, root)}" for key, item in listed[0].items()}
            body = lark.any_order(rules, listed[1], ", ")
        else:
            body = f'"**" {lark.json(root)}'
        return f'{literal(tool.name + "(")} {body} ")"'

    def other_text(self, lark: LarkBuilder, tools: list[Tool]) -> str | None:
        if not self.bare:
            return None
        calls = " | ".join(literal(f"{tool.name}(") for tool in tools)
        start = rf"/\s*([\w$@.-]+[^\w$@.-]|[^\w$@.\s-])/ & ~(/\s*/ ({calls}))"
        return lark.terminal(f"({start}) {ANYTHING}")

    def write(self, name: str, arguments: Any) -> str:
        def written(value: Any) -> str:
            return quoted(value) if isinstance(value, str) else repr(value)

        return f"{name}({', '.join(f'{key}={written(value)}' for key, value in members(arguments).items())})"
