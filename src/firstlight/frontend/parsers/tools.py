"""The tools that a request offers."""

from dataclasses import dataclass
from typing import Any

from firstlight.config import limits
from firstlight.errors import RequestError

NO_PARAMETERS = {"type": "object", "properties": {}, "additionalProperties": False}


@dataclass(frozen=True)
class Tool:
    name: str
    schema: dict[str, Any]
    strict: bool  # a grammar holds its arguments to the schema


Tools = dict[str, Tool]


def read_tools(definitions: list[dict[str, Any]]) -> Tools:
    limits.check_limit(len(definitions), limits.TOOLS, "tools", "tools")
    tools: Tools = {}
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
    return tools
