"""Chat messages in the shapes that clients send, made into the shape that templates expect."""

import base64
import contextlib
import json
from typing import Any

from firstlight.config import limits
from firstlight.errors import RequestError
from firstlight.frontend.turns import checkpoint

Message = dict[str, Any]
TEXT_KEYS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}
PICTURE_KINDS = ("image_url", "input_image", "image", "image_pil")
FILE_KINDS = ("file", "input_file")
PICTURE_KEYS = ("image_url", "image", "image_pil", "url")


class Arguments(dict[str, Any]):
    """A call's arguments, which remember the text that they were sent as. A template cannot see that attribute."""

    _text = ""


class WithThinking(str):
    """Content that was sent with Mistral's `thinking` parts. It remembers them, for a template that reads them."""

    _parts: list[Message]


def content_as_sent(content: Any) -> Any:
    return content._parts if isinstance(content, WithThinking) else content


def arguments_text(arguments: Any) -> str:
    if isinstance(arguments, Arguments):
        return arguments._text
    return arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False, default=str)


def _wrong(where: str, problem: str) -> RequestError:
    return RequestError(f"{where} {problem}.", "messages")


def _picture(part: Message, where: str) -> Message:
    source = next((part[key] for key in PICTURE_KEYS if part.get(key) is not None), None)
    source = source.get("url") if isinstance(source, dict) else source
    if source is None:
        reason = ": this server keeps no files" if part.get("file_id") else ""
        raise _wrong(where, f"needs an image_url with a url{reason}")
    return {"type": "image", "image": source}


def _thinking(part: Message, where: str) -> Message:
    """mistral-common sends text, and Mistral's API a list of text parts."""
    thought = part.get("thinking")
    pieces = thought if isinstance(thought, list) else [thought]
    texts = [piece.get("text") if isinstance(piece, dict) else piece for piece in pieces]
    if not all(isinstance(text, str) for text in texts):
        raise _wrong(where, "needs a string, or a list of text parts, as its thinking")
    return {"type": "thinking", "thinking": "".join(map(str, texts))}


def file_text(data: str, where: str) -> str:
    """The text of a file that was sent as base64, or as a data URL."""
    try:
        content = base64.b64decode("".join(data.rpartition(",")[2].split()), validate=True)
        text = content.decode(json.detect_encoding(content))
    except UnicodeError:
        text = "\0"
    except ValueError as error:
        raise _wrong(where, "has data that is not base64") from error
    if text.startswith("%PDF-") or "\0" in text:
        raise _wrong(where, "is a PDF or another file that is not Unicode text. Send its text, or pictures of it")
    return text.replace("\r\n", "\n")


def document(text: str, **labels: str | None) -> str:
    """How the model is shown a file or a search result."""
    head = "".join(f"{name}: {value}\n" for name, value in labels.items() if value)
    return f"<document>\n{head}{text}\n</document>"


def _file(part: Message, where: str) -> Message:
    file = part["file"] if isinstance(part.get("file"), dict) else part
    if not isinstance(data := file.get("file_data"), str):
        raise _wrong(where, "needs its content as file_data: this server keeps no files and fetches only pictures")
    return {"type": "text", "text": document(file_text(data, where), title=file.get("filename"))}


def tool_reference(name: object) -> str:
    return f"The tool {name} is now available."


def read_part(part: Any, where: str) -> Message:
    checkpoint()
    part = {"text": part} if isinstance(part, str) else part
    kind = part.get("type", "image" if part.keys() & PICTURE_KEYS else "text") if isinstance(part, dict) else None
    if not isinstance(kind, str):
        raise _wrong(where, "must be an object with a type")
    if kind in PICTURE_KINDS:
        return _picture(part, where)
    if kind == "thinking":
        return _thinking(part, where)
    if kind in FILE_KINDS:
        return _file(part, where)
    if kind == "tool_reference" and isinstance(part.get("name"), str):
        return {"type": "text", "text": tool_reference(part["name"])}
    if kind not in TEXT_KEYS:
        raise _wrong(where, f"has the type {kind!r:.40}. firstlight takes text and pictures, not video or audio")
    if not isinstance(text := part.get(TEXT_KEYS[kind]), str):
        raise _wrong(where, f"needs a string as its {TEXT_KEYS[kind]}")
    return {"type": "text", "text": text}


def _content(content: Any, where: str, is_reply: bool) -> tuple[str | list[Message], str]:
    """It stays a list only where it holds a picture. Also returns a reply's thinking; anyone else's is text."""
    if content is None or isinstance(content, str):
        return content or "", ""
    if not isinstance(content, list):
        raise _wrong(where, "must be a string or a list of parts")
    parts = [read_part(part, f"{where}[{index}]") for index, part in enumerate(content)]
    thoughts = [part["thinking"] for part in parts if "thinking" in part]
    shown = [
        {"type": "text", "text": part["thinking"]} if "thinking" in part else part
        for part in parts
        if not (is_reply and "thinking" in part)
    ]
    reasoning = "\n".join(thoughts) if is_reply else ""
    if any("image" in part for part in parts):
        return shown, reasoning
    text = "\n".join(part["text"] for part in shown)
    if thoughts:
        text = WithThinking(text)
        text._parts = parts
    return text, reasoning


def _tool_call(call: Any, where: str) -> Message:
    """Most templates expect the arguments as an object, though the API carries them as JSON text."""
    checkpoint()
    if isinstance(call, dict) and isinstance(custom := call.get("custom"), dict):  # a function of one string
        text = arguments_text({"input": custom.get("input") or ""})
        call = {"id": call.get("id"), "function": {"name": custom.get("name"), "arguments": text}}
    function = call.get("function") if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise _wrong(where, "needs a function with a name")
    arguments = sent = function.get("arguments") or {}
    with contextlib.suppress(ValueError, RecursionError):  # a call that was cut short comes back as it was sent out
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
    if isinstance(sent, str) and isinstance(arguments, dict):
        arguments = Arguments(arguments)
        arguments._text = sent
    return {**call, "type": call.get("type") or "function", "function": function | {"arguments": arguments}}


def _message(message: Any, where: str) -> Message:
    checkpoint()
    if not isinstance(message, dict) or not isinstance(message.get("role"), str):
        raise _wrong(where, "must be an object with a role")
    result = {key: value for key, value in message.items() if value is not None}
    if "content" not in result and result["role"] != "assistant":
        raise _wrong(where, "has no content")
    result["content"], thought = _content(result.get("content"), f"{where}.content", result["role"] == "assistant")
    if reasoning := thought or result.get("reasoning") or result.get("reasoning_content"):
        result["reasoning"] = result["reasoning_content"] = reasoning
    if calls := result.pop("tool_calls", None):
        if not isinstance(calls, list):
            raise _wrong(f"{where}.tool_calls", "must be a list")
        result["tool_calls"] = [_tool_call(call, f"{where}.tool_calls[{index}]") for index, call in enumerate(calls)]
    return result


def normalize(messages: Any) -> list[Message]:
    if not isinstance(messages, (list, tuple)) or not messages:
        raise _wrong("messages", "must be a list with at least one message")
    limits.check_limit(len(messages), limits.MESSAGES, "messages", "messages")
    return [_message(message, f"messages[{index}]") for index, message in enumerate(messages)]


def picture_sources(messages: list[Message]) -> list[object]:
    lists = (message["content"] for message in messages if isinstance(message["content"], list))
    return [part["image"] for parts in lists for part in parts if "image" in part]


def spell_out_pictures(messages: list[Message], marks: str) -> list[Message]:
    """Put each picture's tokens into the text, for a chat template that has no place for them."""
    return [
        message | {"content": "".join(part.get("text", marks) for part in message["content"])}
        if isinstance(message["content"], list)
        else message
        for message in messages
    ]
