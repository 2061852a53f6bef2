"""Builds grammars in llguidance's dialect of Lark."""

import json
import re
from collections.abc import Callable
from typing import Any

from firstlight.config import limits
from firstlight.frontend.json_grammar import NO_WHITESPACE, json_rule
from firstlight.frontend.parsers import schema as schemas
from firstlight.frontend.turns import checkpoint

ANYTHING = "/(?s:.*)/"


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def without(*markers: str) -> str:
    """An expression for a terminal: any text that holds none of the markers."""
    escaped = "|".join(re.sub(r"[|/\\.*+?()\[\]{}^$]", r"\\\g<0>", marker) for marker in markers)
    # The complement alone would also match special tokens, which llguidance spells as bytes that are not UTF-8.
    return f"({ANYTHING} & ~/(?s:.*)({escaped})(?s:.*)/)"


def plain_string(schema: schemas.Schema, end: str) -> str:
    """An expression for a terminal, from a schema that `is_plain_string` has passed."""
    if "const" in schema:
        return literal(schema["const"])
    return f"(/(?s:.){{{schema.get('minLength', 0)},{schema.get('maxLength', '')}}}/ & {without(end)})"


class LarkBuilder:
    """`special_token` gives a marker's id if it is a special token, which no literal in a grammar matches."""

    def __init__(self, special_token: Callable[[str], int | None]) -> None:
        self._special_token = special_token
        self._lines: list[str] = []
        self._names: dict[tuple[str, str], str] = {}
        self._declared = self._size = 0

    def declare(self, prefix: str = "rule") -> str:
        """A name that may be used before it is defined."""
        self._declared += 1
        return f"{prefix}_{self._declared}"

    def define(self, name: str, body: str) -> None:
        self._lines.append(f"{name}: {body}")
        self._size += len(self._lines[-1])
        limits.check_limit(self._size, limits.GRAMMAR_BYTES, "bytes of schema or grammar", "tools")

    def rule(self, body: str, prefix: str = "rule") -> str:
        checkpoint()
        if (prefix, body) not in self._names:
            self._names[prefix, body] = self.declare(prefix)
            self.define(self._names[prefix, body], body)
        return self._names[prefix, body]

    def terminal(self, body: str) -> str:
        return self.rule(body, "TERMINAL")

    def json(self, schema: Any) -> str:
        return self.rule(json_rule(schema, NO_WHITESPACE, "tools"))

    def marker(self, text: str) -> str:
        token = self._special_token(text)
        return literal(text) if token is None else f"<[{token}]>"

    def text_before(self, text: str, marker: str) -> str:
        """Free text and its closing marker. The lexer never steps back, so a spelled marker joins the terminal."""
        if self._special_token(marker) is None:
            return self.terminal(f"({text}) {literal(marker)}")
        return f"{self.terminal(text)} {self.marker(marker)}"

    def any_order(self, members: dict[str, str], required: list[str], separator: str = "") -> str:
        """Each member at most once, and each required one. A rule's parameter has a bit for each that was written."""
        if not members:
            return '""'
        ordered = [self.rule(members[key]) for key in sorted(members, key=lambda key: key not in required)]
        first, rest = self.declare(), self.declare()
        ending = f'"" %if is_ones([0:{len(set(required))}])' if required else '""'
        for name, lead in ((first, ""), (rest, literal(separator) if separator else "")):
            steps = [f"{lead} {rule} {rest}::set_bit({bit}) %if bit_clear({bit})" for bit, rule in enumerate(ordered)]
            self.define(f"{name}::_", "\n  | ".join([ending, *steps]))
        return f"{first}::0x0"

    def grammar(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._lines])
