"""The tools of a Messages request: those that it lists, as its conversation loads, adds and removes them."""

import json
from typing import Any

import msgspec

from firstlight.server.openai.translation import function_tool, left_out, object_schema, read, tool_left_out, wrong
from firstlight.server.replies import Json

TEXT: Json = {"type": "string"}
LINES: Json = {"type": "array", "items": {"type": "integer"}, "description": "view: the first and last line"}
EDITS = {"view_range": LINES, "file_text": TEXT, "old_str": TEXT, "new_str": TEXT, "insert_line": {"type": "integer"}}
EDITS["insert_text"] = TEXT
COMMANDS = ["view", "create", "str_replace", "insert"]
HOW = "create takes file_text, str_replace takes old_str and new_str, and insert takes insert_line and insert_text"
# The client runs these. They come without a schema, because Claude has learnt it.
BUILT_IN = {
    "bash": (
        "Run a command in a bash session that lasts between calls, or restart the session.",
        object_schema(command=TEXT, restart={"type": "boolean"}),
    ),
    "text_editor": (
        f"View, create and edit files. {HOW}.",
        object_schema("command", "path", command={"type": "string", "enum": COMMANDS}, path=TEXT, **EDITS),
    ),
    "memory": (
        f"Keep notes in files under /memories. {HOW}. rename takes old_path and new_path; the others take path.",
        object_schema(
            "command",
            command={"type": "string", "enum": [*COMMANDS, "delete", "rename"]},
            path=TEXT,
            old_path=TEXT,
            new_path=TEXT,
            **EDITS,
        ),
    ),
}
# The starts of the types that Anthropic runs itself, or whose actions only Claude knows.
HOSTED = ("web_", "code_execution", "tool_search", "mcp_toolset", "advisor", "wait", "computer", "browser")


class Tool(msgspec.Struct):
    type: str = "custom"
    name: str = ""
    description: str | None = None
    input_schema: dict[str, Any] | None = None
    input_examples: list[Any] = []
    strict: bool | None = None
    defer_loading: bool = False
    allowed_callers: list[str] = msgspec.field(default_factory=lambda: ["direct"])


class Toolbox:
    def __init__(self, tools: list[Json]) -> None:
        self._defined: dict[str, Json | None] = {}  # None for one that is left out
        self._removed: set[str] = set()
        self._deferred: set[str] = set()
        self._searches = False
        for index, tool in enumerate(tools):
            if isinstance(name := tool.get("name"), str) and name in self._defined:
                raise wrong(f"tools[{index}]", f"has the name {name!r:.100}, as an earlier tool has")
            self.define(tool, f"tools[{index}]")

    def define(self, fields: Json, where: str) -> str:
        tool, definition = read(fields, Tool, where), None
        description, schema = BUILT_IN.get(tool.type.rpartition("_")[0], (tool.description, tool.input_schema))
        if schema is None and tool.type.startswith(HOSTED):
            self._searches |= tool.type.startswith("tool_search")
            tool_left_out(tool.type)
        elif schema is None and tool.type != "custom":
            raise wrong(where, f"has the type {tool.type!r:.60}, which is not known, and no input_schema")
        elif schema is None or not tool.name:
            raise wrong(where, "needs a name and an input_schema")
        elif "direct" not in tool.allowed_callers:
            left_out("a tool that only hosted code may call (allowed_callers)", "this server runs no code")
        else:
            examples = [f"Example input: {json.dumps(item, ensure_ascii=False)}" for item in tool.input_examples]
            description = "\n".join([description or "", *examples]).strip() if examples else description
            definition = function_tool(tool.name, description, schema, tool.strict)
        self._defined[tool.name] = definition
        self._deferred |= {tool.name} if tool.defer_loading else set()
        return tool.name

    def load(self, name: str) -> None:
        """A search has found it, or the conversation has called it."""
        self._deferred.discard(name)

    def change(self, name: str, is_added: bool, where: str) -> None:
        if name not in self._defined:
            raise wrong(where, f"names the tool {name!r:.100}, which is not in tools")
        self.load(name)
        (self._removed.discard if is_added else self._removed.add)(name)

    def check_callable(self, name: str | None) -> None:
        """For a forced call: of this tool, or of any."""
        names = list(self._defined) if name is None else [name]
        if names and all(self._defined.get(item, True) is None for item in names):
            raise wrong("tool_choice", f"forces a call of {names[0] or 'a tool'!r:.100}, which this server cannot run")

    def offered(self) -> list[Json]:
        """Where the server was to search the deferred tools, the model gets them all."""
        hidden = self._removed | (set() if self._searches else self._deferred)
        return [tool for name, tool in self._defined.items() if tool and name not in hidden]
