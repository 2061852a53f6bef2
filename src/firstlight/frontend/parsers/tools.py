"""The tools that a request offers."""

import dataclasses
import json
from dataclasses import dataclass
from typing import Any

from firstlight.config import limits
from firstlight.errors import RequestError
from firstlight.frontend.json_grammar import enforceable, log_once
from firstlight.frontend.patterns import regex_syntax
from firstlight.frontend.patterns.conversions import lark_as_regex
from firstlight.frontend.patterns.terms import UnsupportedError
from firstlight.frontend.schemas.document import Note

NO_PARAMETERS = {"type": "object", "properties": {}, "additionalProperties": False}
INPUT = "input"  # the one argument of the function that stands for a custom tool


@dataclass(frozen=True)
class Tool:
    name: str
    schema: dict[str, Any]
    strict: bool  # a grammar holds its arguments to the schema
    custom: bool = False  # its call is free text, which the model writes as the argument `input`
    grammar: tuple[str, str] | None = None  # of that text: the syntax and the definition


Tools = dict[str, Tool]


def _input_schema(**keywords: str) -> dict[str, Any]:
    members = {INPUT: {"type": "string", **keywords}}
    return {"type": "object", "properties": members, "required": [INPUT], "additionalProperties": False}


def _grammar_of(custom: dict[str, Any], where: str) -> tuple[str, str] | None:
    match custom.get("format"):
        case None | {"type": "text"}:
            return None
        case {"type": "grammar", "grammar": {"syntax": "lark" | "regex" as syntax, "definition": str(definition)}}:
            limits.check_limit(len(definition), limits.GRAMMAR_BYTES, "bytes of grammar", "tools")
            return syntax, definition
    raise RequestError(f"The format of {where} must be text, or a grammar in lark or regex syntax.", "tools")


def _read_tool(definition: dict[str, Any], where: str) -> Tool:
    kind = definition.get("type", "function")
    own = definition.get(kind) if kind in ("function", "custom") else None
    if not isinstance(own, dict) or not isinstance(name := own.get("name"), str) or not name:
        raise RequestError(f"{where} must be of the type function or custom, and have one with a name.", "tools")
    if kind == "custom":
        return Tool(name, _input_schema(), strict=False, custom=True, grammar=_grammar_of(own, where))
    if not isinstance(schema := own.get("parameters") or NO_PARAMETERS, dict):
        raise RequestError(f"The parameters of {where} must be a JSON schema.", "tools")
    return Tool(name, {"type": "object"} | schema, bool(own.get("strict")))


def read_tools(definitions: list[dict[str, Any]]) -> Tools:
    limits.check_limit(len(definitions), limits.TOOLS, "tools", "tools")
    tools: Tools = {}
    for index, definition in enumerate(definitions):
        if (tool := _read_tool(definition, f"tools[{index}]")).name in tools:
            raise RequestError(f"Two tools are named {tool.name!r:.100}.", "tools")
        tools[tool.name] = tool
    return tools


def as_functions(definitions: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """The tools as a chat template takes them."""
    shown = []
    for definition, tool in zip(definitions, read_tools(definitions).values(), strict=True):
        if tool.custom:
            form = "Text that follows this {} grammar:\n{}".format(*tool.grammar) if tool.grammar else "Free text."
            function = {"name": tool.name, "description": definition["custom"].get("description") or ""}
            definition = {"type": "function", "function": function | {"parameters": _input_schema(description=form)}}
        shown.append(definition)
    return shown


def _input_pattern(syntax: str, definition: str, subject: str) -> dict[str, str]:
    try:
        if syntax == "regex":
            regex_syntax.parse(definition)
        pattern, depth = lark_as_regex(definition) if syntax == "lark" else (definition, None)
    except (ValueError, RecursionError) as error:
        raise RequestError(f"{subject} does not parse: {error}.", "tools") from error
    except UnsupportedError as error:
        log_once(definition, subject, [Note("its start", "the grammar", str(error), holds=False)])
        return {}
    if depth is not None:
        log_once(definition, subject, [Note("any rule", "recursion", f"it goes {depth} levels deep", holds=True)])
    return {"pattern": f"^(?:{pattern})$"}


def held(tool: Tool, closes_objects: bool = False) -> Tool:
    """The tool with its schema lowered, for a grammar to hold it to. A strict tool may lose no keyword on the way."""
    subject = f"The {'grammar' if tool.grammar else 'schema'} of the tool {json.dumps(tool.name[:100])}"
    schema = _input_schema(**_input_pattern(*tool.grammar, subject)) if tool.grammar else tool.schema
    return dataclasses.replace(
        tool,
        schema=enforceable(schema, "tools", strict=tool.strict, closes_objects=closes_objects, subject=subject),
        strict=True,
    )
