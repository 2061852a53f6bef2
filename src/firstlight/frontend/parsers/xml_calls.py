"""Calls as Qwen3.5 writes them: `<function=f>`, then `<parameter=key>`, a value and `</parameter>` for each argument.

Values are bare text, each on lines of its own, so only the schema can tell the number 1 from the string "1".
"""

from typing import Any

from firstlight.frontend.parsers import schema as schemas
from firstlight.frontend.parsers.bare_values import bare_text, is_bare, typed
from firstlight.frontend.parsers.lark import ANYTHING, LarkBuilder, literal, plain_string
from firstlight.frontend.parsers.output import Output
from firstlight.frontend.parsers.reader import Parse, Reader, Sink
from firstlight.frontend.parsers.syntax import PYTHON_WORDS, CallSyntax, escaped, members, quoted
from firstlight.frontend.parsers.tools import Tool, Tools

FUNCTION, FUNCTION_END = "<function=", "</function>"
PARAMETER, PARAMETER_END = "<parameter=", "</parameter>"
VALUE_END = f"\n{PARAMETER_END}"


def _tag_name(reader: Reader) -> Parse[str | None]:
    name = yield from reader.text_until(">", "<", "\n")
    return name.strip().strip("\"'") if (yield from reader.accept(">")) else None


def _bare_value(reader: Reader, sink: Sink, closer: str, strict: bool) -> Parse[bool]:
    """Pass on a value, and take the tag that closes it. False if the text ends first."""
    # Models sometimes forget the closing tag, and then what follows has to end the value.
    unclosed = () if strict else (f"\n{PARAMETER}", f"\n{FUNCTION_END}\n{closer}")
    while marker := (yield from reader.pass_until((VALUE_END, PARAMETER_END, *unclosed), sink, expected=True)):
        if marker in unclosed:
            return True
        written = reader.take(len(marker)) + (yield from reader.skip())
        following = (PARAMETER, FUNCTION_END, closer)
        if strict or (yield from reader.ahead(*following)) or (yield from reader.ends_within(*following)):
            return True
        # The tag was part of the value. A line break after it may yet be the start of the real one.
        if written.endswith("\n") and (yield from reader.ahead(PARAMETER_END)):
            written = written[:-1]
        sink(written)
    return False


def _value(reader: Reader, output: Output, tool: Tool | None, key: str, closer: str) -> Parse[bool]:
    root, strict = (tool.schema, tool.strict) if tool else ({}, False)
    schema, parts = schemas.parameter(root, key), list[str]()
    types = schemas.types(schema, root)
    yield from reader.accept("\n")
    if strict and not is_bare(schema, root, PARAMETER_END):
        whole = yield from reader.json_value(parts.append)
        output.arguments(PYTHON_WORDS.get("".join(parts), "".join(parts)))
        return whole and (yield from _bare_value(reader, parts.append, closer, strict))
    if types == {"string"}:  # it may be a whole file, so it goes out as it comes
        output.arguments('"')
        whole = yield from _bare_value(reader, lambda text: output.arguments(escaped(text)), closer, strict)
        output.arguments('"' * whole)
        return whole
    whole = yield from _bare_value(reader, parts.append, closer, strict)
    output.arguments(typed("".join(parts), types) if whole or parts else "")
    return whole


def _parameters(reader: Reader, output: Output, tool: Tool | None, closer: str) -> Parse[bool]:
    output.arguments("{")
    separator = ""
    while (yield from reader.accept(PARAMETER)):
        if (key := (yield from _tag_name(reader))) is None:
            return False
        output.arguments(f"{separator}{quoted(key)}: ")
        if not (yield from _value(reader, output, tool, key, closer)):
            return False
        separator = ", "
        yield from reader.skip()
    if (yield from reader.ends_within(PARAMETER, FUNCTION_END)):
        return False
    output.arguments("}")
    return True


class XmlSyntax(CallSyntax):
    def read(self, reader: Reader, output: Output, tools: Tools, closer: str) -> Parse[bool]:
        if not (yield from reader.accept(FUNCTION)) or not (name := (yield from _tag_name(reader))):
            return False
        output.open_call(name)
        yield from reader.skip()
        if (yield from reader.peek()) == "{":
            whole = yield from reader.json_value(output.arguments)
        else:
            whole = yield from _parameters(reader, output, tools.get(name), closer)
        output.call_is_open = not whole
        yield from reader.skip()
        if not (yield from reader.accept(FUNCTION_END)):
            yield from reader.ends_within(FUNCTION_END)
        return True

    def rule(self, lark: LarkBuilder, tool: Tool) -> str:
        head = f"{FUNCTION}{tool.name}>"
        if not tool.strict:
            return lark.terminal(f"{literal(head)} {ANYTHING}")
        return " ".join([literal(f"{head}\n"), self.arguments_rule(lark, tool.schema), literal(f"{FUNCTION_END}\n")])

    def arguments_rule(self, lark: LarkBuilder, schema: schemas.Schema) -> str:
        listed = schemas.listed_properties(schema) if schemas.is_divisible(schema) else None
        if listed and not any(set(key) & set("<>\n") or key != key.strip().strip("\"'") for key in listed[0]):
            rules = {key: self._parameter_rule(lark, key, member, schema) for key, member in listed[0].items()}
            return lark.any_order(rules, listed[1])
        return lark.json(schema) + r' "\n"'  # a rule about the object as a whole can be enforced only in JSON

    @staticmethod
    def _parameter_rule(lark: LarkBuilder, key: str, schema: Any, root: schemas.Schema) -> str:
        start, end = literal(f"{PARAMETER}{key}>\n"), literal(f"{VALUE_END}\n")
        options = schemas.alternatives(schema, root)
        words = ['"None"', '"null"'] if any(map(schemas.is_null, options)) else []
        if is_bare(schema, root, PARAMETER_END):
            strings = [plain_string(item, PARAMETER_END) for item in options if not schemas.is_null(item)]
            return f"{start} {lark.terminal('(' + ' | '.join(strings + words) + ') ' + end)}"
        words = words[:1]
        if any(map(schemas.is_any_boolean, options)):
            words += ['"True"', '"False"']
        return f"{start} ({' | '.join([lark.json(schemas.standalone(schema, root)), *words])}) {end}"

    def write(self, name: str, arguments: Any) -> str:
        lines = [f"{FUNCTION}{name}>"]
        for key, value in members(arguments).items():
            lines += [f"{PARAMETER}{key}>", bare_text(value), PARAMETER_END]
        return "\n".join(["", *lines, FUNCTION_END, ""])
