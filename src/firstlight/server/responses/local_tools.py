"""OpenAI's tools that the client runs. They come without a schema, so the model gets each as a function."""

from typing import NamedTuple

from firstlight.server.openai.translation import arguments_object, object_schema
from firstlight.server.replies import Json

TEXT: Json = {"type": "string"}
TEXTS: Json = {"type": "array", "items": TEXT, "minItems": 1}
WHOLE: Json = {"type": "integer"}
DIFF = (
    "For create_file, every line of the file with + before it. For update_file, hunks that each start with a line @@, "
    "followed by lines with a space before them (context), - (removed) or + (added). For delete_file, empty."
)


class LocalTool(NamedTuple):
    field: str  # of the call's item, that holds the arguments
    description: str
    schema: Json


LOCAL_TOOLS = {
    "shell": LocalTool(
        "action",
        "Run shell commands, one after the other, and get their output.",
        object_schema("commands", commands=TEXTS, timeout_ms=WHOLE, max_output_length=WHOLE),
    ),
    "local_shell": LocalTool(
        "action",
        'Run a program and get its output. The command is a list of arguments, such as ["bash", "-lc", "ls"].',
        object_schema("command", command=TEXTS, working_directory=TEXT, timeout_ms=WHOLE),
    ),
    "apply_patch": LocalTool(
        "operation",
        "Create, change or delete one file.",
        object_schema(
            "type",
            "path",
            "diff",
            type={"type": "string", "enum": ["create_file", "update_file", "delete_file"]},
            path=TEXT,
            diff=TEXT | {"description": DIFF},
        ),
    ),
    "tool_search": LocalTool("arguments", "Search for further tools.", object_schema("query", query=TEXT)),
}


def call_fields(kind: str, arguments: str) -> Json | None:
    """What is particular to a call's item. None if its arguments are not whole."""
    if (values := arguments_object(arguments)) is None:
        return None
    if kind == "tool_search":
        return {"arguments": values, "execution": "client"}
    if not values.keys() >= set(LOCAL_TOOLS[kind].schema["required"]):
        return None
    return {LOCAL_TOOLS[kind].field: {"type": "exec", "env": {}} | values if kind == "local_shell" else values}


def arguments_of(kind: str, values: Json) -> Json:
    """The reverse: a call as the model wrote it, so that the prefix cache still holds it."""
    filled = {"type": "exec", "env": {}} if kind == "local_shell" else {}
    if kind != "tool_search":  # clients send the fields back in an order of their own
        values = dict.fromkeys(LOCAL_TOOLS[kind].schema["properties"]) | values
    return {key: value for key, value in values.items() if value is not None and value != filled.get(key)}
