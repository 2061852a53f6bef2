"""What a way of writing calls has to provide, and the handling of JSON that all of them share."""

import json
from abc import ABC, abstractmethod
from typing import Any, NoReturn

from firstlight.frontend.parsers.lark import LarkBuilder
from firstlight.frontend.parsers.output import Output
from firstlight.frontend.parsers.reader import Parse, Reader
from firstlight.frontend.parsers.tools import Tool, Tools

# Chat templates print earlier calls with Python's `str`, so models have learned these spellings too.
PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}


class CallSyntax(ABC):
    """How a function's name and arguments are written between a format's markers."""

    needs_closer = False  # nothing but the format's closer shows that a call has ended

    @property
    def markers(self) -> tuple[str, ...]:
        """Those of its own that a tokenizer may hold as special tokens."""
        return ()

    def can_name(self, name: str) -> bool:
        """Whether a call to a tool of this name can be read back."""
        return True

    def other_text(self, lark: LarkBuilder, tools: list[Tool]) -> str | None:
        """Where ordinary text may start as a call does: a Lark expression for what then shows it to be none."""
        return None

    def arguments_rule(self, lark: LarkBuilder, schema: dict[str, Any]) -> str:
        """A Lark expression for the arguments alone, held to their schema."""
        return lark.json(schema)

    @abstractmethod
    def read(self, reader: Reader, output: Output, tools: Tools, closer: str) -> Parse[bool]:
        """Read one call, and put its arguments out as JSON. False, with nothing put out, if it is no call."""

    @abstractmethod
    def rule(self, lark: LarkBuilder, tool: Tool) -> str:
        """A Lark expression for one call. It holds the arguments to their schema if the tool is strict."""

    @abstractmethod
    def write(self, name: str, arguments: Any) -> str:
        """One call, as the model would write it."""


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def escaped(text: str) -> str:
    """Part of a JSON string."""
    return quoted(text)[1:-1]


def unquoted(raw: str) -> str | None:
    """The value of a JSON string, or None if this is something else."""
    try:
        value = json.loads(raw, strict=False) if raw.startswith('"') else None
    except ValueError:
        return None
    return value.encode(errors="replace").decode() if isinstance(value, str) else None


def members(arguments: Any) -> dict[str, Any]:
    """Arguments for a syntax that writes them key by key. Those of a call that was cut short are only text."""
    return arguments if isinstance(arguments, dict) else {"arguments": arguments}


def _refuse(constant: str) -> NoReturn:
    raise ValueError(f"{constant} is not JSON")


def as_json(text: str) -> str | None:
    """The JSON that a bare value spells, if it spells any. Numbers keep their digits."""
    text = PYTHON_WORDS.get(text.strip(), text.strip())
    try:
        value = json.loads(text, strict=False, parse_constant=_refuse)
        # Line breaks inside a string are a common slip, which writing the value out again mends.
        return text if text.isprintable() else json.dumps(value, allow_nan=False)
    except (ValueError, RecursionError):
        return None
