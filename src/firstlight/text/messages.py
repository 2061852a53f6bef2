"""Chat messages in the shapes that clients send, made into the shape that templates expect."""

import contextlib
import json
from typing import Any

from firstlight.errors import RequestError

Message = dict[str, Any]
TEXT_KEYS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}


def _wrong(where: str, problem: str) -> RequestError:
    return RequestError(f"{where} {problem}.", "messages")


def _part_text(part: Any, where: str) -> str:
    if isinstance(part, str):
        return part
    kind = part.get("type", "text") if isinstance(part, dict) else None
    if not isinstance(kind, str):
        raise _wrong(where, "must be an object with a type")
    if kind not in TEXT_KEYS:
        raise _wrong(where, f"has the type {kind!r:.40}, but this model takes only text")
    if not isinstance(text := part.get(TEXT_KEYS[kind]), str):
        raise _wrong(where, f"needs a string as its {TEXT_KEYS[kind]}")
    return text


def _content(content: Any, where: str) -> str:
    if content is None or isinstance(content, str):
        return content or ""
    if not isinstance(content, list):
        raise _wrong(where, "must be a string or a list of parts")
    return "\n".join(_part_text(part, f"{where}[{index}]") for index, part in enumerate(content))


def _tool_call(call: Any, where: str) -> Message:
    """Templates expect the arguments as an object, though the API carries them as JSON text."""
    function = call.get("function") if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise _wrong(where, "needs a function with a name")
    arguments = function.get("arguments") or {}
    with contextlib.suppress(ValueError, RecursionError):  # a call that was cut short comes back as it was sent out
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
    return {**call, "function": function | {"arguments": arguments}}


def _message(message: Any, where: str) -> Message:
    if not isinstance(message, dict) or not isinstance(message.get("role"), str):
        raise _wrong(where, "must be an object with a role")
    result = {key: value for key, value in message.items() if value is not None}
    if "content" not in result and result["role"] != "assistant":
        raise _wrong(where, "has no content")
    result["content"] = _content(result.get("content"), f"{where}.content")
    if reasoning := result.get("reasoning") or result.get("reasoning_content"):
        result["reasoning"] = result["reasoning_content"] = reasoning
    if calls := result.pop("tool_calls", None):
        if not isinstance(calls, list):
            raise _wrong(f"{where}.tool_calls", "must be a list")
        result["tool_calls"] = [_tool_call(call, f"{where}.tool_calls[{index}]") for index, call in enumerate(calls)]
    return result


def normalize(messages: Any) -> list[Message]:
    if not isinstance(messages, (list, tuple)) or not messages:
        raise _wrong("messages", "must be a list with at least one message")
    return [_message(message, f"messages[{index}]") for index, message in enumerate(messages)]
