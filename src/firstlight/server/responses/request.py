"""A request of the Responses API, as a chat request."""

from typing import Any, Literal

import msgspec

from firstlight.errors import RequestError
from firstlight.server.parsing import convert
from firstlight.server.replies import Json


class Summary(msgspec.Struct):
    text: str = ""


class Item(msgspec.Struct):
    type: Literal["message", "function_call", "function_call_output", "reasoning"] = "message"
    role: str = "user"
    content: str | list[dict[str, Any]] | None = None
    summary: list[Summary] | None = None
    call_id: str = ""
    name: str = ""
    arguments: str = ""
    output: str | list[dict[str, Any]] = ""


class Format(msgspec.Struct):
    type: Literal["text", "json_object", "json_schema"]
    schema: dict[str, Any] | None = None


class TextOptions(msgspec.Struct):
    format: Format | None = None


class ReasoningOptions(msgspec.Struct):
    effort: str | None = None


class NamedTool(msgspec.Struct):
    name: str


class ResponsesBody(msgspec.Struct):
    input: str | list[Item]
    model: str | None = None
    instructions: str | None = None
    max_output_tokens: int | None = None
    stream: bool | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    seed: int | None = None
    top_logprobs: int | None = None
    tools: list[dict[str, Any]] | None = None
    tool_choice: Literal["none", "auto", "required"] | NamedTool | None = None
    parallel_tool_calls: bool | None = None
    text: TextOptions | None = None
    reasoning: ReasoningOptions | None = None
    truncation: Literal["auto", "disabled"] | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    metadata: dict[str, Any] | None = None
    store: bool | None = None
    user: str | None = None


def _messages(items: list[Item]) -> list[Json]:
    """An assistant's reasoning, text and calls come as separate items, and make one turn."""
    messages: list[Json] = []
    for item in items:
        if item.type == "function_call_output":
            messages.append({"role": "tool", "tool_call_id": item.call_id, "content": item.output})
            continue
        if item.type == "message" and item.role != "assistant":
            messages.append({"role": item.role, "content": item.content})
            continue
        last = messages[-1] if messages else {}
        if last.get("role") != "assistant" or (
            item.type != "function_call" and (last["content"] or last["tool_calls"])
        ):
            messages.append(last := {"role": "assistant", "content": None, "tool_calls": []})
        if item.type == "function_call":
            function = {"name": item.name, "arguments": item.arguments}
            last["tool_calls"].append({"id": item.call_id, "type": "function", "function": function})
        elif item.type == "reasoning":
            parts = [str(part.get("text", "")) for part in item.content] if isinstance(item.content, list) else []
            last["reasoning"] = "".join(parts or [part.text for part in item.summary or []])
        else:
            last["content"] = item.content
    return messages


def _tool(tool: Json) -> Json:
    if tool.get("type") != "function":
        raise RequestError(f"Only function tools are supported, not {tool.get('type')!r:.60}.", "tools")
    return {"type": "function", "function": {key: value for key, value in tool.items() if key != "type"}}


def as_chat(fields: Json) -> Json:
    body = convert(fields, ResponsesBody)
    if body.top_logprobs:
        raise RequestError("Logprobs come from /v1/chat/completions, not from this route.", "top_logprobs")
    system = [Item(role="system", content=body.instructions)] if body.instructions else []
    same = "model", "stream", "temperature", "top_p", "top_k", "seed", "parallel_tool_calls", "chat_template_kwargs"
    choice, form = body.tool_choice, body.text.format if body.text else None
    schema = {"schema": form.schema} if form and form.schema is not None else None
    return {name: getattr(body, name) for name in same} | {
        "messages": _messages(system + ([Item(content=body.input)] if isinstance(body.input, str) else body.input)),
        "max_tokens": body.max_output_tokens,
        "tools": [_tool(tool) for tool in body.tools or []],
        "tool_choice": {"function": {"name": choice.name}} if isinstance(choice, NamedTool) else choice,
        "response_format": {"type": form.type, "json_schema": schema} if form else None,
        "reasoning_effort": body.reasoning.effort if body.reasoning else None,
        "truncate_prompt_tokens": -1 if body.truncation == "auto" else None,
    }
