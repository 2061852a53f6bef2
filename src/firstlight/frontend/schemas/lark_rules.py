r"""A lowered schema as a grammar in llguidance's Lark.

Most schemas are handed to its `%json` directive. But in a string with a `pattern`, that allows `\uXXXX` only for
control characters: a model that starts to write `\u00e9` is forced to finish it as something like `\u007f`. So a schema
with such a string is written out as rules, which allow each escape whose character fits the pattern.
"""

import contextlib
import json
from typing import Any

from firstlight.frontend.patterns import json_strings, regex_syntax, terms
from firstlight.frontend.patterns.terms import UnsupportedError
from firstlight.frontend.schemas.keywords import Schema
from firstlight.frontend.schemas.references import PREFIX
from firstlight.frontend.turns import checkpoint

OPTIONS = {"json_allow_general_unicode_escapes": True}  # for `%json`'s strings without a pattern
EMPTY = '""'
ANY_VALUE = {"anyOf": [{"type": kind} for kind in ("null", "boolean", "number", "string", "array", "object")]}


def _json_directive(schema: Schema, spacing: dict[str, Any]) -> str:
    return "%json " + json.dumps(schema | {"x-guidance": spacing | OPTIONS}, ensure_ascii=False)


@terms.cached_if_small
def _term(pattern: str) -> terms.Term:
    """Lowering has anchored it at both ends."""
    return regex_syntax.parse(pattern[1:-1])


def _allows_controls(term: terms.Term) -> bool:
    return (bool(term.ranges) and term.ranges[0][0] < 0x20) or any(map(_allows_controls, term.parts))


def _needs_rules(value: Any) -> bool:
    """Whether a pattern in the schema allows a control character, so that `%json` would let a `\\u` escape begin."""
    if not isinstance(value, dict):
        return isinstance(value, list) and any(map(_needs_rules, value))
    checkpoint()
    patterns = [value["pattern"]] if isinstance(value.get("pattern"), str) else []
    patterns += value.get("patternProperties", ()) if value.get("type") == "object" else ()
    return any(_allows_controls(_term(own)) for own in patterns) or any(map(_needs_rules, value.values()))


def _string(term: terms.Term) -> str:
    return f"/{terms.spelled(json_strings.quoted(term))}/"


def _literal(value: str) -> str:
    """A Lark literal for a text as JSON writes it."""
    return json.dumps(json.dumps(value, ensure_ascii=False), ensure_ascii=False)


def _repeated(item: str, least: int, most: int | None, written: int) -> str:
    """The repeats that may follow those that are written."""
    if most is not None and most <= written:
        return ""
    return f"({item}){{{max(least - written, 0)},{'' if most is None else most - written}}}"


class _Rules:
    def __init__(self, root: Schema, spacing: dict[str, Any]) -> None:
        self._root, self._names = root, dict[str, str]()
        self._lines: list[str] = []
        self._space = ""
        if whitespace := spacing.get("whitespace_pattern"):
            self._space = self._named("SPACE", f"/{terms.spelled(regex_syntax.parse(whitespace))}/") + "?"
        self._comma, self._colon = (
            f"{self._space} {json.dumps(spacing.get(option, usual))} {self._space}"
            for option, usual in (("item_separator", ","), ("key_separator", ":"))
        )

    def grammar(self) -> str:
        parts = {"start": self._root, "any_value": ANY_VALUE}
        parts |= {f"defined_{name}": schema for name, schema in self._root.get("$defs", {}).items()}
        rules = [f"{name}: {self._value(schema)}" for name, schema in parts.items()]
        return "\n".join(rules + self._lines)

    def _named(self, prefix: str, body: str) -> str:
        """A name in capitals makes a terminal."""
        checkpoint()
        if body not in self._names:
            self._names[body] = f"{prefix}_{len(self._names)}"
            self._lines.append(f"{self._names[body]}: {body}")
        return self._names[body]

    def _value(self, schema: Schema | bool) -> str:
        if schema is False:
            raise UnsupportedError("it refers to a definition that no value fits")
        if schema is True or not schema.keys() - {"$defs"}:
            return "any_value"
        if "$ref" in schema:
            return f"defined_{schema['$ref'].removeprefix(PREFIX)}"
        if "anyOf" in schema:
            return self._named("either", " | ".join(map(self._value, schema["anyOf"])))
        if schema.get("type") == "array":
            return self._named("array", self._array(schema))
        if schema.get("type") == "object":
            return self._named("object", self._object(schema))
        if patterns := [own["pattern"] for own in (schema, *schema.get("allOf", ())) if "pattern" in own]:
            texts = list(map(_term, patterns))
            if schema.keys() & {"minLength", "maxLength"}:
                texts.append(terms.repeat(terms.ANY, schema.get("minLength", 0), schema.get("maxLength")))
            return self._named("STRING", " & ".join(map(_string, texts)))
        scalar = {keyword: own for keyword, own in schema.items() if keyword != "$defs"}
        return self._named("scalar", _json_directive(scalar, {"whitespace_flexible": False}))

    def _array(self, schema: Schema) -> str:
        """It is built from the last item to the first."""
        least, most, rest = schema.get("minItems", 0), schema.get("maxItems"), schema.get("items", True)
        prefix = (schema.get("prefixItems") or [rest] * (rest is not False))[:most]
        items = "" if rest is False else _repeated(f"{self._comma} {self._value(rest)}", least, most, len(prefix))
        for place, item in reversed(list(enumerate(prefix))):
            items = self._named("items", f"{self._comma if place else ''} {self._value(item)} {items}")
            items += "?" if place >= least else ""
        return f'"[" {self._space} {items} {self._space} "]"'

    def _object(self, schema: Schema) -> str:
        """The listed keys in their order, and then any others. It is built from the last key to the first."""
        least, most, required = schema.get("minProperties", 0), schema.get("maxProperties"), schema.get("required", ())
        first = later = ""  # the members from here on: where none came before, and where one did
        if (other := self._unlisted_member(schema)) and most != len(required):
            later = _repeated(f"{self._comma} {other}", least, most, len(required))
            first = f"({other} {_repeated(f'{self._comma} {other}', least, most, 1)}){'' if least else '?'}"
        for key, value in reversed(schema.get("properties", {}).items()):
            if value is not False:
                member = f"{_literal(key)} {self._colon} {self._value(value)}"
                first = self._named("first", f"{member} {later}" + ("" if key in required else f" | {first or EMPTY}"))
                later = self._named("later", f"({self._comma} {member}){'' if key in required else '?'} {later}")
        return f'"{{" {self._space} {first} {self._space} "}}"'

    def _unlisted_member(self, schema: Schema) -> str:
        """Lowering leaves no two patterns that match the same key, and none that matches a listed one."""
        values = {_string(_term(pattern)): value for pattern, value in schema.get("patternProperties", {}).items()}
        taken = " | ".join([*map(_literal, schema.get("properties", ())), *values])
        values[_string(terms.ANYTHING) + (f" & ~({taken})" if taken else "")] = schema.get("additionalProperties", True)
        allowed = ((self._named("KEY", key), value) for key, value in values.items() if value is not False)
        members = " | ".join(f"{key} {self._colon} {self._value(value)}" for key, value in allowed)
        return members and self._named("other", members)


def json_rule(schema: Schema, spacing: dict[str, Any]) -> str:
    """A lowered schema as the body of a Lark rule. Each such rule is a root for its own `$ref`s."""
    # A pattern that is too large with its escapes is still enforced without them. `%json` reports a bad `spacing`.
    with contextlib.suppress(UnsupportedError, ValueError):
        if _needs_rules(schema):
            return f"%lark {{\n{_Rules(schema, spacing).grammar()}\n}}"
    return _json_directive(schema, spacing)
