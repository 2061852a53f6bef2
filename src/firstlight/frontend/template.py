"""Chat templates, rendered as transformers renders them, inside Jinja's sandbox."""

import datetime
import functools
import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any, ClassVar, NoReturn

import jinja2
from jinja2 import ext, nodes, parser, sandbox

from firstlight.checkpoint.files import read_json, read_text
from firstlight.config import limits
from firstlight.errors import Cause, RequestError, StartError
from firstlight.frontend import history
from firstlight.frontend.messages import Message
from firstlight.frontend.tokenizer import Tokenizer
from firstlight.frontend.turns import checkpoint

END_MARK = "\U000f0000firstlight-continues-here"


class _GenerationTag(ext.Extension):
    """{% generation %} marks the assistant's turns for training, and means nothing here."""

    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: parser.Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


class _Environment(sandbox.ImmutableSandboxedEnvironment):
    """A template can loop for long and write nothing, but hardly without looking something up."""

    def getattr(self, obj: Any, attribute: str) -> Any:
        checkpoint()
        return super().getattr(obj, attribute)

    def getitem(self, obj: Any, argument: Any) -> Any:
        checkpoint()
        return super().getitem(obj, argument)


def _joined(pieces: Iterable[str]) -> str:
    kept, size = [], 0
    for piece in pieces:
        checkpoint()
        kept.append(piece)
        size += len(piece)
        limits.check_limit(size, limits.PROMPT_CHARACTERS, "or more characters of prompt", "messages")
    return "".join(kept)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter sorts keys and escapes HTML, which is not what models were trained on."""
    encoder = json.JSONEncoder(ensure_ascii=ensure_ascii, **options)
    # Indenting can make a deep value hundreds of times as long.
    return encoder.encode(value) if encoder.indent is None else _joined(encoder.iterencode(value))


@functools.lru_cache(maxsize=16)
def compile_template(source: str) -> jinja2.Template:
    environment = _Environment(trim_blocks=True, lstrip_blocks=True, extensions=[ext.loopcontrols, _GenerationTag])
    environment.filters["tojson"] = _to_json
    environment.globals["raise_exception"] = _raise_exception
    environment.globals["strftime_now"] = lambda pattern: datetime.datetime.now().astimezone().strftime(pattern)
    return environment.from_string(source)


@functools.lru_cache(maxsize=16)
def _loses_later_system_messages(source: str) -> bool:
    """Whether the template takes a system message in first place, but refuses or drops one after that."""

    def shows_system(*roles: str) -> bool:
        messages = [{"role": role, "content": END_MARK if role == "system" else "text"} for role in roles]
        variables = {
            "messages": messages,
            "tools": None,
            "add_generation_prompt": True,
            "bos_token": "",
            "eos_token": "",
        }
        try:
            return END_MARK in compile_template(source).render(variables)
        except Exception:  # a template is a program, and fails as any can
            return False

    return shows_system("system", "user", "assistant", "user") and not shows_system(
        "user", "assistant", "system", "user"
    )


def _stored_templates(folder: Path, tokenizer: Tokenizer) -> dict[str, str]:
    if (folder / "chat_template.jinja").exists():
        return {"default": read_text(folder / "chat_template.jinja")}
    stored = tokenizer.settings.get("chat_template")
    stored = stored or read_json(folder / "chat_template.json", optional=True).get("chat_template")
    if isinstance(stored, list):
        return {str(item.get("name")): str(item.get("template")) for item in stored if isinstance(item, dict)}
    return {"default": stored} if isinstance(stored, str) else {}


def _given_template(value: str) -> str:
    if os.path.isfile(os.path.expanduser(value)):
        return read_text(Path(value).expanduser())
    if "{" not in value:
        message = f"--chat-template is {value!r}, which is neither a file nor a template."
        raise StartError(Cause.BAD_ARGUMENT, message, "correct the path, or drop the flag to use the model's template")
    return value


class ChatTemplate:
    def __init__(self, folder: Path, tokenizer: Tokenizer, override: str | None, defaults: dict[str, Any]) -> None:
        self._sources = {"default": _given_template(override)} if override else _stored_templates(folder, tokenizer)
        self._variables = tokenizer.special_tokens | defaults
        try:
            for source in self._sources.values():
                compile_template(source)
        except (jinja2.TemplateError, RecursionError) as error:
            cause = Cause.BAD_ARGUMENT if override else Cause.CHECKPOINT_CORRUPT
            message = f"The chat template does not parse, at line {getattr(error, 'lineno', 1)}: {error}"
            raise StartError(cause, message, "pass --chat-template with a corrected copy") from error

    def source(self, with_tools: bool = False) -> str | None:
        return (self._sources.get("tool_use") if with_tools else None) or self._sources.get("default")

    def render(
        self,
        messages: list[Message],
        *,
        tools: list[dict[str, Any]] | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        variables: dict[str, Any] | None = None,
        source: str | None = None,
    ) -> str:
        source = source or self.source(bool(tools))
        if source is None:
            raise RequestError("This model has no chat template: pass --chat-template, or use completions.", "messages")
        messages, tools = history.fit(source, messages, tools)
        if any(item["role"] in history.SYSTEM_ROLES for item in messages[1:]) and _loses_later_system_messages(source):
            messages = history.merge_system_messages(messages) or messages
        if continue_final_message:
            if add_generation_prompt:
                raise RequestError(
                    "continue_final_message needs add_generation_prompt=false.", "continue_final_message"
                )
            content = messages[-1]["content"]
            ending = END_MARK if isinstance(content, str) else [{"type": "text", "text": END_MARK}]
            messages = [*messages[:-1], messages[-1] | {"content": content + ending}]
        if '"developer"' not in source and "'developer'" not in source:  # OpenAI's newer name for the system role
            messages = [item | {"role": "system"} if item["role"] == "developer" else item for item in messages]
        fixed = {"messages": messages, "tools": tools or None, "add_generation_prompt": add_generation_prompt}
        try:
            given = {"documents": None} | self._variables | (variables or {}) | fixed
            text = _joined(compile_template(source).generate(given))
        except RequestError:
            raise
        except Exception as error:  # a template is a program, and fails as any can
            raise RequestError(f"The chat template refused these messages: {error}", "messages") from error
        if continue_final_message and END_MARK not in text:
            raise RequestError("The chat template drops the final message, so it cannot be continued.", "messages")
        return text[: text.rindex(END_MARK)] if continue_final_message else text
