"""Parsers for the values of settings. Each takes text or a Python value, and raises ValueError with what it expects."""

import json
import math
import re
from collections.abc import Callable
from typing import Any

Parser = Callable[[Any], Any]
_BOOLEANS = dict.fromkeys(("true", "yes", "on", "1"), True) | dict.fromkeys(("false", "no", "off", "0"), False)
_SCALED = re.compile(r"(\d+(?:\.\d+)?)\s*([kmgt]?)(i?b)?", re.IGNORECASE)


def boolean(value: Any) -> bool:
    if str(value).strip().lower() not in _BOOLEANS:
        raise ValueError("true or false")
    return _BOOLEANS[str(value).strip().lower()]


def _float(value: Any) -> float:
    try:
        return math.nan if isinstance(value, bool) else float(value)
    except (TypeError, ValueError, OverflowError):
        return math.nan


def whole(least: int = 1, most: int = 2**31 - 1) -> Parser:
    def parse(value: Any) -> int:
        if not _float(value).is_integer() or not least <= _float(value) <= most:
            raise ValueError(
                f"a whole number from {least} to {most}" if most < 2**31 - 1 else f"a whole number, {least} or more"
            )
        return int(value) if str(value).strip().isdigit() else int(_float(value))

    return parse


def seconds(value: Any) -> float:
    if not 0 <= _float(value) <= 1e6:
        raise ValueError("a number of seconds")
    return _float(value)


def fraction(value: Any) -> float:
    if not 0 < _float(value) <= 1:
        raise ValueError("a number above 0 and at most 1, such as 0.9")
    return _float(value)


def quantity(value: Any) -> int:
    """A count with an optional suffix. As in vLLM, 32k is 32,000 and 32K is 32,768."""
    match = _SCALED.fullmatch(str(value).strip().replace("_", ""))
    if match:
        number, suffix, unit = match.groups()
        base = 1024 if suffix.isupper() or (unit or "").lower() == "ib" else 1000
        count = float(number) * base ** " kmgt".index(suffix.lower() or " ")
        if 1 <= count < 2**62 and (suffix or count.is_integer()):
            return int(count)
    raise ValueError("a positive whole number, such as 4096, 32k or 2G")


def length(value: Any) -> int | None:
    return None if str(value).strip().lower() in ("auto", "-1") else quantity(value)


def text(value: Any) -> str:
    if isinstance(value, (dict, list, tuple, bool)) or not str(value) or "\0" in str(value):
        raise ValueError("one piece of text")
    return str(value)


def texts(value: Any) -> tuple[str, ...]:
    """Several values, or one that is a JSON list."""
    values = list(value) if isinstance(value, (list, tuple)) else [value]
    if len(values) == 1 and str(values[0]).startswith("["):
        try:
            values = json.loads(values[0])
        except ValueError:
            raise ValueError('a list, such as ["a", "b"]') from None
    return tuple(text(item) for item in values)


def choice(*allowed: str, **aliases: str) -> Parser:
    def parse(value: Any) -> str:
        name = str(value).lower().removeprefix("torch.")
        if name not in allowed and name not in aliases:
            raise ValueError(" or ".join(filter(None, [", ".join(allowed[:-1]), allowed[-1]])))
        return aliases.get(name, name)

    return parse


def json_object(value: Any) -> dict[str, Any]:
    try:
        parsed = json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        parsed = None
    if not isinstance(parsed, dict):
        raise ValueError("""a JSON object, in single quotes on a command line: '{"key": "value"}'""")
    return parsed
