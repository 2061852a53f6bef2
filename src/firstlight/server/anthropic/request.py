"""Anthropic's request, as a chat request."""

from typing import Any, Literal

import msgspec

from firstlight.errors import RequestError
from firstlight.server.parsing import convert
from firstlight.server.replies import Json


class Source(msgspec.Struct):
    type: Literal["base64", "url"]
    media_type: str = ""
    data: str = ""
    url: str = ""


class Content(msgspec.Struct):
    type: Literal["text", "image", "thinking", "redacted_thinking", "tool_use", "tool_result"]
    text: str = ""
    thinking: str = ""
    source: Source | None = None
    id: str = ""
    name: str = ""
    input: dict[str, Any] = {}
    tool_use_id: str = ""
    is_error: bool | None = None
    content: "str | list[Content] | None" = None


class Turn(msgspec.Struct):
    role: Literal["user", "assistant", "system"]
    content: str | list[Content]


class Tool(msgspec.Struct):
    name: str
    input_schema: dict[str, Any]
    description: str | None = None
    strict: bool | None = None


class ToolChoice(msgspec.Struct):
    type: Literal["auto", "any", "tool", "none"]
    name: str = ""
    disable_parallel_tool_use: bool | None = None


class Thinking(msgspec.Struct):
    type: str


class OutputFormat(msgspec.Struct):
    schema: dict[str, Any]


class OutputConfig(msgspec.Struct):
    format: OutputFormat | None = None
    effort: str | None = None


class MessagesBody(msgspec.Struct):
    messages: list[Turn]
    model: str | None = None
    max_tokens: int | None = None
    system: str | list[Content] | None = None
    stop_sequences: list[str] | None = None
    stream: bool | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    tools: list[Tool] | None = None
    tool_choice: ToolChoice | None = None
    thinking: Thinking | None = None
    output_config: OutputConfig | None = None
    output_format: OutputFormat | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    metadata: dict[str, Any] | None = None


def _blocks(content: str | list[Content] | None) -> list[Content]:
    return [Content("text", content)] if isinstance(content, str) else content or []


def _parts(blocks: list[Content]) -> list[Json]:
    parts: list[Json] = []
    for block in blocks:
        if block.type == "text":
            parts.append({"type": "text", "text": block.text})
        elif block.type == "image":
            if block.source is None:
                raise RequestError("An image block needs a source.", "messages")
            url = block.source.url or f"data:{block.source.media_type};base64,{block.source.data}"
            parts.append({"type": "image_url", "image_url": {"url": url}})
    return parts


def _messages(turn: Turn) -> list[Json]:
    blocks = _blocks(turn.content)
    results: list[Json] = [
        {
            "role": "tool",
            "tool_call_id": block.tool_use_id,
            "content": ["Error:"] * bool(block.is_error) + _parts(_blocks(block.content)),
        }
        for block in blocks
        if block.type == "tool_result"
    ]
    calls = [block for block in blocks if block.type == "tool_use"]
    message = {
        "role": turn.role,
        "content": _parts(blocks),
        "reasoning": "".join(block.thinking for block in blocks) or None,
        "tool_calls": [
            {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.input}}
            for call in calls
        ],
    }
    return results + [message] * (len(results) < len(blocks) or not blocks)


def _tool(tool: Tool) -> Json:
    function = {
        "name": tool.name,
        "description": tool.description,
        "parameters": tool.input_schema,
        "strict": tool.strict,
    }
    return {"type": "function", "function": {key: value for key, value in function.items() if value is not None}}


def as_chat(fields: Json) -> Json:
    body = convert(fields, MessagesBody)
    turns = [Turn("system", body.system), *body.messages] if body.system else body.messages
    messages = [message for turn in turns for message in _messages(turn)]
    chat = {name: getattr(body, name) for name in ("model", "max_tokens", "stream", "temperature", "top_p", "top_k")}
    chat |= {"messages": messages, "stop": body.stop_sequences, "tools": [_tool(tool) for tool in body.tools or []]}
    chat["continue_final_message"] = bool(messages) and messages[-1]["role"] == "assistant"
    thinking: Json = {"enable_thinking": body.thinking.type != "disabled"} if body.thinking else {}
    if body.output_config and body.output_config.effort:
        thinking["reasoning_effort"] = body.output_config.effort
    chat["chat_template_kwargs"] = thinking | (body.chat_template_kwargs or {})
    if choice := body.tool_choice:
        choices = {"any": "required", "tool": {"function": {"name": choice.name}}}
        chat["tool_choice"] = choices.get(choice.type, choice.type)
        chat["parallel_tool_calls"] = not choice.disable_parallel_tool_use
    if output := body.output_format or (body.output_config.format if body.output_config else None):
        chat["structured_outputs"] = {"json": output.schema}
    return chat
