"""Builds grammars in llguidance's dialect of Lark."""

import json
import re
from collections.abc import Callable
from typing import Any

from firstlight.config import limits
from firstlight.frontend.json_grammar import NO_WHITESPACE
from firstlight.frontend.parsers import schema as schemas
from firstlight.frontend.schemas.lark_rules import json_rule
from firstlight.frontend.turns import checkpoint

BUILT_BYTES = 8 * limits.GRAMMAR_BYTES  # a grammar spells out what its schemas say in a word, such as a format
ANYTHING = "/(?s:.*)/"
BLANK = r"/[ \n]{0,2}/"
_TOKENS = (re.compile(r"<[^<>\n]+>|\[/?[A-Z_]+\]"), re.compile(r"｜\w+｜"))


def tokens_in(*texts: str) -> tuple[str, ...]:
    """The parts of some markup that a tokenizer may hold as one token. DeepSeek has one that lies inside its tags."""
    return tuple(dict.fromkeys(found for pattern in _TOKENS for text in texts for found in pattern.findall(text)))


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def without(*markers: str) -> str:
    """An expression for a terminal: any text that holds none of the markers."""
    escaped = "|".join(re.sub(r"[|/\\.*+?()\[\]{}^$]", r"\\\g<0>", marker) for marker in markers)
    escaped = escaped.replace("\n", r"\n").replace("\r", r"\r")
    # The complement alone would also match special tokens, which llguidance spells as bytes that are not UTF-8.
    return f"({ANYTHING} & ~/(?s:.*)({escaped})(?s:.*)/)"


def plain_string(schema: schemas.Schema, end: str) -> str:
    """An expression for a terminal, from a schema that `is_plain_string` has passed."""
    if "const" in schema:
        return literal(schema["const"])
    pattern = f"/{schema['pattern'][1:-1]}/ & " if "pattern" in schema else ""
    return f"({pattern}/(?s:.){{{schema.get('minLength', 0)},{schema.get('maxLength', '')}}}/ & {without(end)})"


class LarkBuilder:
    """`special_token` gives a marker's id if it is a special token, which no literal in a grammar matches."""

    def __init__(self, special_token: Callable[[str], int | None], param: str = "tools") -> None:
        self._special_token, self._param = special_token, param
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
        limits.check_limit(self._size, BUILT_BYTES, "bytes of schema or grammar", self._param)

    def rule(self, body: str, prefix: str = "rule") -> str:
        checkpoint()
        if (prefix, body) not in self._names:
            self._names[prefix, body] = self.declare(prefix)
            self.define(self._names[prefix, body], body)
        return self._names[prefix, body]

    def terminal(self, body: str) -> str:
        return self.rule(body, "TERMINAL")

    def json(self, schema: Any) -> str:
        return self.rule(json_rule(schema, NO_WHITESPACE))

    def nested(self, grammar: str) -> str:
        """A rule for another whole grammar, whose names stay its own."""
        return self.rule(f"%lark {{\n{grammar}\n}}")

    def _parts(self, markup: str) -> list[str]:
        """Cut at each special token. The text around them, which may be empty, has the even places."""
        special = [part for part in (markup, *tokens_in(markup)) if self._special_token(part) is not None]
        return re.split(f"({'|'.join(map(re.escape, special))})", markup) if special else [markup]

    def marker(self, markup: str) -> str:
        parts = [(place, part) for place, part in enumerate(self._parts(markup)) if part]
        return " ".join(f"<[{self._special_token(part)}]>" if place % 2 else literal(part) for place, part in parts)

    def text_before(self, text: str, marker: str) -> str:
        """Free text and its closing marker. The lexer never steps back, so a spelled marker joins the terminal."""
        spelled = self._parts(marker)[0]
        terminal = self.terminal(f"({text}) {literal(spelled)}" if spelled else text)
        return f"{terminal} {self.marker(marker.removeprefix(spelled))}"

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
