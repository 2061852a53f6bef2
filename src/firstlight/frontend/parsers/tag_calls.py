"""Calls with a pair of tags around each argument's bare text, as GLM, MiniMax M2 and DeepSeek V3.2 write them."""

import re
from dataclasses import dataclass
from typing import Any

from firstlight.frontend.parsers import schema as schemas
from firstlight.frontend.parsers.bare_values import bare_text, is_bare, typed
from firstlight.frontend.parsers.lark import BLANK, LarkBuilder, literal, plain_string, tokens_in, without
from firstlight.frontend.parsers.output import Output
from firstlight.frontend.parsers.reader import Parse, Reader, Sink
from firstlight.frontend.parsers.syntax import CallSyntax, escaped, members, quoted
from firstlight.frontend.parsers.tools import Tool, Tools

_STRING_ATTRIBUTE = re.compile(r"""\sstring=["']?(true|false)["']?\s?$""")


def _unwrapped(text: str) -> str:
    return text.strip().strip("\"'")


def _is_plain(name: str) -> bool:
    return name == _unwrapped(name) and not set(name) & set("<>{\n") and not _STRING_ATTRIBUTE.search(name)


@dataclass(frozen=True)
class TagSyntax(CallSyntax):
    call_start: str
    name_end: str
    key_start: str
    key_end: str
    value_start: str
    value_end: str
    call_end: str
    gap: str = "\n"  # between tags; any whitespace is read
    quote: str = ""  # around a name or a key
    says_string: bool = False  # a key is followed by string="true" or string="false"

    needs_closer = True

    @property
    def markers(self) -> tuple[str, ...]:
        ends = self.name_end, self.key_end, self.value_end, self.call_end
        return tokens_in(self.call_start, self.key_start, self.value_start, *ends)

    def read(self, reader: Reader, output: Output, tools: Tools, closer: str) -> Parse[bool]:
        ends = tuple(filter(None, (self.call_end, closer)))
        if not (yield from reader.accept(self.call_start)):
            return False
        name = _unwrapped((yield from reader.text_until(">", "<", "{", "\n")))
        if not name or (" " in name and name not in tools) or not (yield from reader.accept(self.name_end)):
            return False
        yield from reader.skip()
        if not self.name_end and not (yield from reader.ahead(self.key_start, "{", *ends)):
            return False
        output.open_call(name)
        if (yield from reader.peek()) == "{":
            whole = yield from reader.json_value(output.arguments)
        else:
            whole = yield from self._arguments(reader, output, tools.get(name), ends)
        output.call_is_open = not whole
        yield from reader.skip()
        if not (yield from reader.accept(self.call_end)):
            yield from reader.ends_within(self.call_end)
        return True

    def _arguments(self, reader: Reader, output: Output, tool: Tool | None, ends: tuple[str, ...]) -> Parse[bool]:
        output.arguments("{")
        separator = ""
        while (yield from reader.accept(self.key_start)):
            key, is_string = (yield from reader.text_until(self.key_end)), None
            if not (yield from reader.accept(self.key_end)):
                return False
            if self.says_string and (attribute := _STRING_ATTRIBUTE.search(key)):
                key, is_string = key[: attribute.start()], attribute[1] == "true"
            if self.value_start:
                yield from reader.skip()
                if not (yield from reader.accept(self.value_start)) and (
                    yield from reader.ends_within(self.value_start)
                ):
                    return False
            output.arguments(f"{separator}{quoted(_unwrapped(key))}: ")
            if not (yield from self._value(reader, output, tool, _unwrapped(key), is_string, ends)):
                return False
            separator = ", "
        if (yield from reader.ends_within(self.key_start, *ends)):
            return False
        output.arguments("}")
        return True

    def _value(
        self, reader: Reader, output: Output, tool: Tool | None, key: str, is_string: bool | None, ends: tuple[str, ...]
    ) -> Parse[bool]:
        root, strict = (tool.schema, tool.strict) if tool else ({}, False)
        schema, parts = schemas.parameter(root, key), list[str]()
        types, following = schemas.types(schema, root), () if strict else (self.key_start, *ends)
        if strict and not is_bare(schema, root, self.value_end):
            if (yield from reader.peek()) in ('"', "{", "["):  # such a value may hold the closing tag
                yield from reader.json_value(output.arguments)
            return (yield from self._text(reader, output.arguments, following))
        if types == {"string"} or (is_string and (not types or "string" in types)):
            output.arguments('"')  # it may be a whole file, so it goes out as it comes
            whole = yield from self._text(reader, lambda text: output.arguments(escaped(text)), following)
            output.arguments('"' * whole)
            return whole
        whole = yield from self._text(reader, parts.append, following)
        output.arguments(typed("".join(parts), types) if whole else "")
        return whole

    def _text(self, reader: Reader, sink: Sink, following: tuple[str, ...]) -> Parse[bool]:
        """Pass on a value, and take its closing tag. That is part of the value unless one of `following` is next."""
        while (yield from reader.pass_until((self.value_end,), sink, expected=True)):
            written = reader.take(len(self.value_end)) + (yield from reader.skip())
            if not following or (yield from reader.ahead(*following)) or (yield from reader.ends_within(*following)):
                return True
            sink(written)
        return False

    def can_name(self, name: str) -> bool:
        return _is_plain(name)

    def _after_key(self, is_string: bool) -> str:
        return self.quote + f' string="{str(is_string).lower()}"' * self.says_string + self.key_end

    def arguments_rule(self, lark: LarkBuilder, schema: schemas.Schema) -> str:
        listed = schemas.listed_properties(schema) if schemas.is_divisible(schema) else None
        if listed and all(map(_is_plain, listed[0])) and "" not in listed[0]:
            rules = {key: self._argument_rule(lark, key, member, schema) for key, member in listed[0].items()}
            return lark.any_order(rules, listed[1])
        return f"{lark.json(schema)} {BLANK}"  # a rule about the object as a whole can be enforced only in JSON

    def rule(self, lark: LarkBuilder, tool: Tool) -> str:
        if tool.strict:
            body = self.arguments_rule(lark, tool.schema)
        else:
            key = lark.text_before(without("<", ">"), self.key_end)
            value = lark.text_before(without(self.value_end), self.value_end)
            body = f"({lark.marker(self.key_start)} {key} {self._value_start(lark)} {value} {BLANK})*"
        head = lark.marker(self.call_start + self.quote), literal(tool.name), lark.marker(self.quote + self.name_end)
        return " ".join([*head, BLANK, body, lark.marker(self.call_end)])

    def _value_start(self, lark: LarkBuilder) -> str:
        return f"{BLANK} {lark.marker(self.value_start)}" if self.value_start else ""

    def _argument_rule(self, lark: LarkBuilder, key: str, schema: Any, root: schemas.Schema) -> str:
        end, options = self.value_end, schemas.alternatives(schema, root)
        if not is_bare(schema, root, end):
            values = {False: f"{lark.json(schemas.standalone(schema, root))} {lark.marker(end)}"}
        else:
            strings = [plain_string(item, end) for item in options if not schemas.is_null(item)]
            nullable = len(strings) < len(options)
            # Where nothing tells them apart, null shares the strings' terminal, since the lexer never steps back.
            strings += ['"null"'] * (nullable and not self.says_string)
            values = {True: lark.text_before(" | ".join(strings), end)}
            values |= {False: f'"null" {lark.marker(end)}'} if nullable and self.says_string else {}
        rests = (
            f"{lark.marker(self._after_key(said))} {self._value_start(lark)} {rule}" for said, rule in values.items()
        )
        return f"{lark.marker(self.key_start + self.quote)} {literal(key)} ({' | '.join(rests)}) {BLANK}"

    def write(self, name: str, arguments: Any) -> str:
        parts = [f"{self.call_start}{self.quote}{name}{self.quote}{self.name_end}"]
        for key, value in members(arguments).items():
            head = f"{self.key_start}{self.quote}{key}{self._after_key(isinstance(value, str))}"
            parts.append(
                f"{head}{self.gap * bool(self.value_start)}{self.value_start}{bare_text(value)}{self.value_end}"
            )
        return self.gap.join([*parts, self.call_end])


def invoke_tags(prefix: str = "", says_string: bool = False) -> TagSyntax:
    """`<invoke name="f">`, and in it `<parameter name="key">`. `prefix` comes before each element's name."""
    starts = f"<{prefix}invoke name=", ">", f"<{prefix}parameter name=", ">", ""
    return TagSyntax(*starts, f"</{prefix}parameter>", f"</{prefix}invoke>", quote='"', says_string=says_string)


def key_value_tags(gap: str = "\n", suffix: str = "", around: tuple[str, str, str] = ("", "", "")) -> TagSyntax:
    """`f<arg_key>key</arg_key><arg_value>`. `around` are any tags before the name, after it, and after the call."""
    tags = (f"<{name}{suffix}>" for name in ("arg_key", "/arg_key", "arg_value", "/arg_value"))
    key_start, key_end, value_start, value_end = tags
    return TagSyntax(around[0], around[1], key_start, key_end, value_start, value_end, around[2], gap)
