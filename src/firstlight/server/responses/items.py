"""The items of a Responses request, as chat messages."""

import json
from typing import Any, Literal

import msgspec

from firstlight.frontend.messages import read_part, tool_reference
from firstlight.server.openai.sealed import unseal
from firstlight.server.openai.transcript import Transcript, can_be_continued, text_part
from firstlight.server.openai.translation import left_out, read, wrong
from firstlight.server.replies import Json
from firstlight.server.responses.local_tools import LOCAL_TOOLS, arguments_of
from firstlight.server.responses.tools import Reference, Toolbox, flat_name

# Calls of tools that OpenAI runs. By type: the fields that hold the arguments, and the result where it is in the item.
HOSTED_CALLS = {
    "web_search_call": (("action",), ("results",)),
    "file_search_call": (("queries",), ("results",)),
    "code_interpreter_call": (("code",), ("outputs",)),
    "image_generation_call": (("revised_prompt",), ("error",)),
    "mcp_call": (("arguments",), ("output", "error")),
    "computer_call": (("action", "actions"), ()),
    "clock_call": ((), ()),
    "program": (("code",), ()),
}
RESULTS = (
    *("function_call_output", "custom_tool_call_output", "local_shell_call_output", "apply_patch_call_output"),
    *("shell_call_output", "computer_call_output", "clock_call_output", "program_output"),
)
# By an item's type, the field without which it would say nothing.
REQUIRED = {
    **dict.fromkeys(("function_call", "custom_tool_call"), "name"),
    **dict.fromkeys(("function_call_output", "custom_tool_call_output"), "output"),
}
NOTES = ("mcp_list_tools", "mcp_approval_request", "mcp_approval_response", "reasoning_deadline")
COMPACTIONS = ("compaction", "compaction_summary", "context_compaction", "compaction_trigger")


class Format(msgspec.Struct):
    type: Literal["text", "json_object", "json_schema"]
    name: str = "reply"
    description: str | None = None
    schema: dict[str, Any] | None = None
    strict: bool | None = None


class TextOptions(msgspec.Struct):
    format: Format | None = None
    verbosity: str | None = None


class ReasoningOptions(msgspec.Struct):
    effort: str | None = None
    summary: str | None = None
    context: Literal["auto", "current_turn", "all_turns"] | None = None
    mode: str | None = None
    experimental: dict[str, Any] | None = None
    # OpenRouter's, which chat takes too.
    enabled: bool | None = None
    max_tokens: int | None = None
    exclude: bool | None = None


class Entry(msgspec.Struct):
    definition: dict[str, Any] | None = None
    reference: Reference = msgspec.field(default_factory=Reference)


class ToolUpdate(msgspec.Struct):
    add: list[Entry] = []
    remove: list[Reference] = []
    replace: list[Entry] | None = None


class Text(msgspec.Struct):
    text: str = ""


class Item(msgspec.Struct):
    type: str = "message"
    id: str = ""
    status: str = ""
    role: str = "user"
    author: str = ""
    content: str | list[Any] | None = None
    summary: list[Text] = []
    encrypted_content: str = ""
    call_id: str = ""
    name: str = ""
    namespace: str = ""
    arguments: str | dict[str, Any] = ""
    input: str = ""
    output: str | list[Any] | dict[str, Any] = ""
    result: str = ""
    current_time: str = ""
    tools: list[dict[str, Any]] | ToolUpdate = []
    reasoning: ReasoningOptions | None = None
    text: TextOptions | None = None
    tool_calls: list[Any] = []  # chat's, only to refuse it

    @property
    def is_unfinished(self) -> bool:
        """Whether it is text or reasoning of the model's that a reply may go on with."""
        is_own = self.type == "reasoning" or (self.type, self.role) == ("message", "assistant")
        return is_own and self.status in ("in_progress", "incomplete")


def _parts(content: str | list[Any], where: str) -> list[Json]:
    sent = [content] if isinstance(content, str) else content
    return [read_part(part, f"{where}[{index}]") for index, part in enumerate(sent)]


def _as_json(value: object) -> list[Json]:
    return [text_part(json.dumps(value, ensure_ascii=False))]


class ItemReader:
    def __init__(self, toolbox: Toolbox) -> None:
        self.transcript, self._toolbox = Transcript(), toolbox
        self.is_unfinished = False  # the model's last turn, so that the next text continues it
        self.effort: str | None = None  # as the latest configuration_update sets it
        self.format: Format | None = None

    def read(self, fields: Json, where: str) -> None:
        item, transcript = read(fields, Item, where), self.transcript
        call_id, local = item.call_id or item.id, item.type.removesuffix("_call")
        if (needed := REQUIRED.get(item.type)) and needed not in fields:
            raise wrong(where, f"is a {item.type} item, and needs the field {needed}")
        match item.type:
            case "message":
                self._message(item, where)
            case "agent_message":  # from one of Codex's agents to another
                parts = _parts(item.content or "", f"{where}.content")
                transcript.say("user", [text_part(f"A message from the agent {item.author}:"), *parts])
            case "reasoning":
                transcript.think(self._reasoning(item, where))
            case "function_call" | "custom_tool_call":
                self._toolbox.load(name := flat_name(item.namespace, item.name))
                arguments = item.arguments if item.type == "function_call" else {"input": item.input}
                transcript.call(call_id, name, arguments)
            case kind if kind.endswith("_call") and local in LOCAL_TOOLS:
                values = read(fields.get(key := LOCAL_TOOLS[local].field), Json, f"{where}.{key}")
                transcript.call(call_id, local, arguments_of(local, values))
            case kind if kind in RESULTS:
                transcript.result(call_id, self._result(item, where))
            case kind if kind in HOSTED_CALLS:
                self._hosted_call(item, fields)
            case "tool_search_output":
                found = "\n".join(map(tool_reference, self._define(item, where)))
                transcript.result(call_id, [text_part(found or "No tool was found.")])
            case "additional_tools":
                self._define(item, where)
            case "configuration_update":
                self._configure(item, where)
            case "current_time_reminder":
                transcript.say("system", [text_part(f"The current time is {item.current_time}.")])
            case kind if kind in NOTES:
                left_out(f"an item of the type {kind!r}", "it concerns only OpenAI's service")
            case kind if kind in COMPACTIONS:
                raise wrong(where, f"is a {kind} item, which only OpenAI can read. Send the turns, or a summary")
            case kind:
                raise wrong(where, f"has the type {kind!r:.60}, which this server cannot show to a model")
        self.is_unfinished = item.is_unfinished and can_be_continued(transcript.messages)

    def _message(self, item: Item, where: str) -> None:
        if item.role not in ("user", "assistant", "system", "developer"):
            raise wrong(where, f"has the role {item.role!r:.40}. A tool's result is a function_call_output item")
        if item.tool_calls:
            raise wrong(f"{where}.tool_calls", "belongs to chat. Here, a call is a function_call item")
        if item.content is None and item.role != "assistant":
            raise wrong(where, "has no content")
        parts = _parts(item.content or [], f"{where}.content")
        begun = self.transcript.messages[-1]["content"] if self.is_unfinished and item.role == "assistant" else []
        if begun and parts and "text" in begun[-1] and "text" in parts[0]:  # one text, with no line break between
            parts[0] = text_part(begun.pop()["text"] + parts[0]["text"])
        self.transcript.say(item.role, parts)

    @staticmethod
    def _reasoning(item: Item, where: str) -> str:
        parts = [Text(item.content)] if isinstance(item.content, str) else read(item.content or [], list[Text], where)
        whole = "".join(part.text for part in parts) or (item.encrypted_content and unseal(item.encrypted_content))
        return whole or "\n".join(part.text for part in item.summary)

    @staticmethod
    def _result(item: Item, where: str) -> list[Json]:
        if item.type == "shell_call_output":
            return _as_json(item.output)
        if isinstance(item.output, dict):
            is_picture = item.type == "computer_call_output"
            return _parts([item.output | {"type": "input_image"}], where) if is_picture else _as_json(item.output)
        parts = _parts(item.output or item.result, f"{where}.output")
        if item.type != "apply_patch_call_output":
            return parts
        if item.status == "failed":
            return [text_part("The patch failed."), *(parts if item.output else [])]
        return parts if item.output else [text_part("Done.")]

    def _hosted_call(self, item: Item, fields: Json) -> None:
        """The model sees what another service did earlier in the conversation, though it cannot do the same."""
        arguments, result = ({key: fields[key] for key in keys if fields.get(key)} for keys in HOSTED_CALLS[item.type])
        name, call_id = item.name or item.type.removesuffix("_call"), item.call_id or item.id
        self.transcript.call(call_id, name, item.arguments or arguments)
        if item.type == "image_generation_call":
            left_out("the picture of an image_generation_call item", "a model is shown only the pictures of inputs")
        if HOSTED_CALLS[item.type][1]:
            self.transcript.result(call_id, _as_json(result or {"status": item.status or "completed"}))

    def _define(self, item: Item, where: str) -> list[str]:
        if not isinstance(item.tools, list):
            raise wrong(f"{where}.tools", "must be a list")
        loads, names = item.type == "tool_search_output", []
        for index, tool in enumerate(item.tools):
            names += self._toolbox.define(tool, f"{where}.tools[{index}]", loads=loads)
        return names

    def _configure(self, item: Item, where: str) -> None:
        self.effort = (item.reasoning and item.reasoning.effort) or self.effort
        self.format = (item.text and item.text.format) or self.format
        if item.reasoning and item.reasoning.experimental:
            raise wrong(f"{where}.reasoning.experimental", "is not supported")
        update = item.tools or ToolUpdate()
        if not isinstance(update, ToolUpdate):
            raise wrong(f"{where}.tools", "must be an object with add, remove or replace")
        if update.replace is not None:
            self._toolbox.remove_all()
        for reference in update.remove:
            self._toolbox.change(reference, False, where)
        for entry in [*(update.replace or []), *update.add]:
            if entry.definition is None:
                self._toolbox.change(entry.reference, True, where)
            else:
                self._toolbox.define(entry.definition, f"{where}.tools")
