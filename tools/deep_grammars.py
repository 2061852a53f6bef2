"""Makes deep and chained schemas, regexes and grammars, which changing a byte at a time would never reach."""

import json
import random
from collections.abc import Callable
from typing import Any

Json = dict[str, Any]
SCHEMA_WRAPS: list[Callable[[Json], Json]] = [
    lambda inner: inner,
    lambda inner: {"type": "array", "items": inner},
    lambda inner: {"type": "object", "properties": {"a": inner}, "required": ["a"]},
    lambda inner: {"anyOf": [inner, {"type": "null"}]},
    lambda inner: {"allOf": [inner, inner]},
    lambda inner: {"oneOf": [inner, {"const": 1}]},
]
REGEX_WRAPS = ["(%s)", "(%s)*", "(%s|b)", "(%s){9}", "(%s){1,999}", "(a%s)?", "(?i:%s)", "(.*%s.{20})"]
RULE_WRAPS = ["%s", '"a" %s', '%s "a"', '%s | "b"', "(%s)*", "%s{1,9}", "%s %s"]


def _size(dice: random.Random, most: int) -> int:
    return int(most ** dice.random())


def regex(dice: random.Random) -> str:
    wraps, text = dice.sample(REGEX_WRAPS, dice.randint(1, 3)), "a"
    for _ in range(_size(dice, dice.choice([8, 20_000]))):
        text = dice.choice(wraps) % text
    return text


def schema(dice: random.Random) -> Json:
    wraps, links = dice.sample(SCHEMA_WRAPS, dice.randint(1, 3)), _size(dice, 6000)
    last = dice.choice([{"type": "integer"}, {"$ref": "#/$defs/0"}, {"type": "string", "pattern": regex(dice)[:9000]}])
    rules = {str(at): dice.choice(wraps)({"$ref": f"#/$defs/{at + 1}"}) for at in range(links)}
    return {"$ref": "#/$defs/0", "$defs": rules | {str(links): last}}


def schema_as_text(dice: random.Random) -> str:
    """Text is not held to the body's limit on depth."""
    before, after = json.dumps(dice.choice(SCHEMA_WRAPS[1:4])({"here": 0})).split('{"here": 0}')
    depth = _size(dice, 4000)
    return before * depth + "{}" + after * depth


def grammar(dice: random.Random) -> str:
    start, name, sign = dice.choice([("start", "r", ":"), ("start", "T", ":"), ("root", "r", " ::=")])
    wraps, links = dice.sample(RULE_WRAPS, dice.randint(1, 3)), _size(dice, 14_000)
    rules = [f"{name}{at}{sign} {dice.choice(wraps).replace('%s', f'{name}{at + 1}')}" for at in range(links)]
    depth = _size(dice, 9000) * dice.randrange(2)
    return "\n".join([f"{start}{sign} {name}0", *rules, f'{name}{links}{sign} {"(" * depth}"a"{")" * depth}'])


def request(dice: random.Random) -> Json:
    """Its fields suit the routes of both completions and chat."""
    body = {"prompt": "a", "messages": [{"role": "user", "content": "a"}], "truncate_prompt_tokens": 9}
    if dice.random() < 0.25:
        parameters = schema(dice)
        parameters |= {"type": "object", "properties": {"a": {"$ref": parameters.pop("$ref")}}}
        tool = {"type": "function", "function": {"name": "f", "parameters": parameters, "strict": True}}
        return body | {"tools": [tool], "tool_choice": dice.choice(["auto", "required"])}
    field, make = dice.choice([("json", schema), ("json", schema_as_text), ("regex", regex), ("grammar", grammar)])
    return body | {"structured_outputs": {field: make(dice)}}
