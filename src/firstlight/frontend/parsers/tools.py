"""Tool definitions, the formats in which models call them, and grammars that hold calls to their schemas."""

import json
import re
from dataclasses import dataclass
from typing import Any

from firstlight.config import limits
from firstlight.errors import RequestError
from firstlight.frontend.grammar import NO_WHITESPACE, json_rule
from firstlight.frontend.messages import Message

NO_PARAMETERS = {"type": "object", "properties": {}, "additionalProperties": False}


@dataclass(frozen=True)
class ToolFormat:
    opener: str = ""  # without one, a call is a bare JSON object that names a tool
    closer: str = ""
    arguments_key: str = "arguments"


HERMES = ToolFormat("<tool_call>", "</tool_call>")
LLAMA3 = ToolFormat(arguments_key="parameters")
FORCED_LIST = ToolFormat()
TOOL_FORMATS = {"hermes": HERMES, "llama3_json": LLAMA3}


def detect_tool_format(template: str) -> ToolFormat | None:
    if HERMES.opener in template and "<function=" not in template and "<arg_key>" not in template:
        return HERMES
    return LLAMA3 if re.search(r'\\?"parameters\\?": ', template) and "tools" in template else None


@dataclass(frozen=True)
class Tool:
    name: str
    schema: dict[str, Any]
    strict: bool


def read_tools(definitions: list[dict[str, Any]]) -> list[Tool]:
    limits.check_limit(len(definitions), limits.TOOLS, "tools", "tools")
    tools: dict[str, Tool] = {}
    for index, definition in enumerate(definitions):
        function = definition.get("function") if definition.get("type", "function") == "function" else None
        if not isinstance(function, dict) or not isinstance(name := function.get("name"), str) or not name:
            raise RequestError(
                f"tools[{index}] must be of the type function, and have a function with a name.", "tools"
            )
        schema = function.get("parameters") or NO_PARAMETERS
        if not isinstance(schema, dict):
            raise RequestError(f"The parameters of tools[{index}] must be a JSON schema.", "tools")
        if name in tools:
            raise RequestError(f"Two tools are named {name!r:.100}.", "tools")
        tools[name] = Tool(name, {"type": "object"} | schema, bool(function.get("strict")))
    return list(tools.values())


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _call_rules(tools: list[Tool], key: str, all_strict: bool) -> str:
    """`named` matches a call from its name on."""
    rules = ["named: " + " | ".join(f"named_{index}" for index in range(len(tools)))]
    for index, tool in enumerate(tools):
        head = _literal(f'{_literal(tool.name)}, "{key}": ')
        schema = tool.schema if all_strict or tool.strict else {"type": "object"}
        rules += [
            f'named_{index}: {head} schema_{index} "}}"',
            f"schema_{index}: {json_rule(schema, NO_WHITESPACE, 'tools')}",
        ]
    return "\n".join(rules)


def arguments_grammar(tool: Tool) -> str:
    return f"start: {json_rule(tool.schema, NO_WHITESPACE, 'tools')}"


def required_grammar(tools: list[Tool], parallel: bool) -> str:
    more = '(", " call)*' if parallel else ""
    return f'start: "[" call {more} "]"\ncall: "{{\\"name\\": " named\n{_call_rules(tools, "arguments", True)}'


def strict_grammar(tools: list[Tool], style: ToolFormat) -> tuple[str, str]:
    """For calls that the model opens itself: the text that gives one away, and the grammar of what follows."""
    trigger, lead = (style.opener, '/[ \\n]{0,2}/ "{\\"name\\": "') if style.opener else ('{"name":', '" "?')
    return trigger, f"start: {lead} named\n{_call_rules(tools, style.arguments_key, False)}"


def describe_tools(messages: list[Message], definitions: list[dict[str, Any]], style: ToolFormat) -> list[Message]:
    """Tell the model of its tools, for a chat template that has no place for them."""
    example = f'{style.opener}{{"name": NAME, "{style.arguments_key}": {{...}}}}{style.closer}'
    listed = "\n".join(json.dumps(definition["function"], ensure_ascii=False) for definition in definitions)
    text = f"You can call these functions:\n{listed}\nWrite a call as {example}"
    if messages[0]["role"] in ("system", "developer") and isinstance(messages[0]["content"], str):
        return [messages[0] | {"content": f"{messages[0]['content']}\n\n{text}"}, *messages[1:]]
    return [{"role": "system", "content": text}, *messages]


def spell_out_calls(message: Message, style: ToolFormat) -> Message:
    """Move a message's calls into its text, for a chat template that has no place for them."""
    calls = [
        {"name": call["function"]["name"], style.arguments_key: call["function"]["arguments"]}
        for call in message.get("tool_calls", ())
    ]
    lines = [f"{style.opener}{json.dumps(call, ensure_ascii=False)}{style.closer}" for call in calls]
    if isinstance(message["content"], list):
        return message | {"content": [*message["content"], *lines]}
    return message | {"content": "\n".join(filter(None, [message["content"], *lines]))}
