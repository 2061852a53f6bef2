"""The turns of a Messages request and their content blocks, as chat messages."""

import json
import re
from collections.abc import Iterator
from typing import Any, Literal

import msgspec

from firstlight.frontend.messages import document, file_text, tool_reference
from firstlight.server.anthropic.tools import Toolbox
from firstlight.server.openai.sealed import unseal
from firstlight.server.openai.transcript import Transcript, text_part
from firstlight.server.openai.translation import left_out, read, wrong
from firstlight.server.replies import Json

# Claude Code starts its system text with this line. Part of it changes with each request, and would spoil the cache.
BILLING = re.compile(r"\A\s*x-anthropic-billing-header:?[^\n]*\n*", re.IGNORECASE)
CALLS = ("tool_use", "server_tool_use", "mcp_tool_use")
REQUIRED = {"text": "text", "tool_use": "name"}  # by a block's type, the field without which it would say nothing
NOTES = ("fallback", "mcp_tool_listing")  # records of what Anthropic's service did, which the model does not need


class Effort(msgspec.Struct):
    effort: str | None = None


class Turn(msgspec.Struct):
    role: Literal["user", "assistant", "system"]
    content: str | list[dict[str, Any]] | None = None
    clear_at: Literal["next_user_message", "never"] | None = None
    output_config: Effort | None = None
    tool_calls: list[Any] | None = None  # chat's, only to refuse it


class Source(msgspec.Struct):
    type: Literal["base64", "url", "text", "content", "file"] = "base64"
    media_type: str = ""
    data: str = ""
    url: str = ""
    content: str | list[dict[str, Any]] = ""


class ToolChange(msgspec.Struct):
    type: str
    name: str = ""
    definition: dict[str, Any] = {}


class Block(msgspec.Struct):
    type: str
    text: str = ""
    thinking: str = ""
    signature: str = ""
    data: str = ""
    source: Source | str = ""
    title: str = ""
    context: str = ""
    citations: dict[str, Any] | list[Any] = []
    id: str = ""
    name: str = ""
    input: dict[str, Any] = {}
    tool_use_id: str = ""
    is_error: bool = False
    status: str = ""
    content: str | list[dict[str, Any]] | dict[str, Any] = []
    tool_name: str = ""
    tool: ToolChange | None = None
    tool_changes: list[dict[str, Any]] = []


def _blocks(content: str | list[Json] | None, where: str) -> Iterator[tuple[Block, Json, str]]:
    """Each as a structure and as it was sent, with its place in the request."""
    for index, sent in enumerate([text_part(content)] if isinstance(content, str) else content or []):
        block = read(sent, Block, place := f"{where}[{index}]")
        if (needed := REQUIRED.get(block.type)) and needed not in sent:
            raise wrong(place, f"is a {block.type} block, and needs the field {needed}")
        yield block, sent, place


def _readable(value: Any) -> Any:
    """A hosted tool's result, without what only Anthropic can read."""
    if isinstance(value, list):
        return list(map(_readable, value))
    if not isinstance(value, dict):
        return value
    opaque = {key for key in value if key.startswith("encrypted") or (key == "data" and value.get("type") == "base64")}
    if opaque:
        left_out("encrypted or binary content in a hosted tool's result", "the model cannot read it")
    skipped = {*opaque, "cache_control"}
    return {key: _readable(item) for key, item in value.items() if item is not None and key not in skipped}


def _as_json(value: Any) -> list[Json]:
    return [text_part(json.dumps(_readable(value), ensure_ascii=False))]


class TurnReader:
    def __init__(self, toolbox: Toolbox) -> None:
        self.transcript, self._toolbox = Transcript(), toolbox
        self.effort: str | None = None  # as the latest system turn sets it
        self._leading = 0  # how many messages the system prompt made; a compaction keeps them

    def read(self, system: str | list[Json] | None, turns: list[Turn]) -> None:
        self._system(system, "system")
        self._leading = len(self.transcript.messages)
        last_input = max((index for index, turn in enumerate(turns) if turn.role == "user"), default=0)
        for index, turn in enumerate(turns):
            where = f"messages[{index}].content"
            if turn.role == "system":
                self._system(turn.content, where, shown=turn.clear_at != "next_user_message" or index > last_input)
                self.effort = (turn.output_config and turn.output_config.effort) or self.effort
            elif turn.tool_calls:
                raise wrong(f"messages[{index}].tool_calls", "belongs to chat. Here, a call is a tool_use block")
            elif turn.content is None:
                raise wrong(where, "is missing")
            else:
                self._turn(turn.role, turn.content, where)

    def _system(self, content: str | list[Json] | None, where: str, shown: bool = True) -> None:
        parts = []
        for block, sent, place in _blocks(content, where):
            if block.type in ("tool_addition", "tool_removal") and where != "system":
                self._change_tools(block, place)
            elif block.type != "text":
                parts += self._parts(block, sent, place)
            elif text := BILLING.sub("", block.text):
                parts.append(text_part(text))
        if parts and shown:
            self.transcript.say("system", parts)

    def _change_tools(self, block: Block, where: str) -> None:
        change, is_added = block.tool, block.type == "tool_addition"
        if change and change.type == "tool_definition" and is_added:
            self._toolbox.change(self._toolbox.define(change.definition, f"{where}.tool.definition"), True, where)
        elif change and change.type == "tool_reference":
            self._toolbox.change(change.name, is_added, where)
        elif not change or not change.type.startswith("mcp_"):  # those name tools that are left out anyway
            raise wrong(where, "needs a tool_reference as its tool" + ", or a tool_definition" * is_added)

    def _turn(self, role: str, content: str | list[Json], where: str) -> None:
        """A user's results come before the rest of the turn. A hosted tool's stand in the middle of the model's."""
        transcript, parts = self.transcript, list[Json]()
        for block, sent, place in _blocks(content, where):
            if block.type in ("thinking", "redacted_thinking", *CALLS) and role != "assistant":
                raise wrong(place, f"is a {block.type} block, which belongs in an assistant turn")
            if block.type in ("thinking", "redacted_thinking"):
                sealed = block.signature or block.data
                transcript.think(block.thinking or (sealed and unseal(sealed)))
            elif block.type in CALLS:
                self._toolbox.load(block.name)
                transcript.call(block.id, block.name, block.input)
            elif block.type.endswith("tool_result"):
                transcript.result(block.tool_use_id, self._result(block, f"{place}.content"))
            elif block.type == "compaction":
                self._compact(block, place)
            elif role != "assistant":
                parts += self._parts(block, sent, place)
            elif block.type not in NOTES:
                transcript.say(role, self._parts(block, sent, place))
        if parts or not content:
            transcript.say(role, parts)

    def _compact(self, block: Block, where: str) -> None:
        """Its summary takes the place of all that came before. One with no summary has failed, and changes nothing."""
        if isinstance(block.content, str) and block.content:
            del self.transcript.messages[self._leading :]
            self.transcript.say("user", [text_part(f"A summary of the conversation so far:\n{block.content}")])
            for change, _, place in _blocks(block.tool_changes, f"{where}.tool_changes"):
                self._change_tools(change, place)

    def _result(self, block: Block, where: str) -> list[Json]:
        if isinstance(block.content, dict) and "tool_references" in block.content:
            return self._all_parts(read(block.content["tool_references"], list[Json], where), where)
        if block.type not in ("tool_result", "mcp_tool_result"):
            return _as_json(block.content)
        label = "Error:" if block.is_error else {"failed": "Error:", "running": "Still running:"}.get(block.status)
        return ([text_part(label)] if label else []) + self._all_parts(block.content, where)

    def _all_parts(self, content: str | list[Json] | Json, where: str) -> list[Json]:
        blocks = _blocks([content] if isinstance(content, dict) else content, where)
        return [part for block in blocks for part in self._parts(*block)]

    def _parts(self, block: Block, sent: Json, where: str) -> list[Json]:
        source = block.source
        if isinstance(block.citations, dict) and block.citations.get("enabled"):
            left_out("citations", "the model reads the document, and its reply marks no sources")
        if isinstance(source, Source) and source.type == "file":
            raise wrong(where, "names an uploaded file, and this server keeps none. Send its content")
        match block.type:
            case "text":
                return [text_part(block.text)]
            case "image" if isinstance(source, Source):
                url = source.url or f"data:{source.media_type};base64,{source.data}"
                return [{"type": "image_url", "image_url": {"url": url}}]
            case "document" if isinstance(source, Source):
                return self._document(self._source(source, where), title=block.title, context=block.context)
            case "search_result" if isinstance(source, str):
                parts = self._all_parts(block.content, f"{where}.content")
                return self._document(parts, title=block.title, source=source)
            case "tool_reference":
                self._toolbox.load(name := block.tool_name or block.name)
                return [text_part(tool_reference(name))]
            case "browser_state":
                return _as_json(sent)
            case "image" | "document" | "search_result":
                raise wrong(where, f"is a block of the type {block.type}, and needs a source")
            case "tool_addition" | "tool_removal":
                raise wrong(where, f"is a {block.type} block, which belongs in a message whose role is system")
        raise wrong(where, f"has the type {block.type!r:.60}, which this server cannot show to a model there")

    def _source(self, source: Source, where: str) -> list[Json]:
        if source.type == "url":
            raise wrong(where, "is a PDF at a URL, which this server cannot read. Send its text")
        if source.type == "content":
            return self._all_parts(source.content, f"{where}.source.content")
        return [text_part(source.data if source.type == "text" else file_text(source.data, where))]

    @staticmethod
    def _document(parts: list[Json], **labels: str) -> list[Json]:
        text = "\n".join(part["text"] for part in parts if "text" in part)
        return [text_part(document(text, **labels)), *(part for part in parts if "text" not in part)]
