"""Chat templates: finding a checkpoint's, and rendering a conversation with it as transformers would."""

import dataclasses
import os
from pathlib import Path
from typing import Any

import jinja2

from firstlight.checkpoint.files import read_json, read_text
from firstlight.console import OnceLog
from firstlight.errors import Cause, RequestError, StartError
from firstlight.frontend import history, jinja
from firstlight.frontend.builtin_templates import builtin_template
from firstlight.frontend.messages import Message
from firstlight.frontend.parsers.formats import PROMPTED
from firstlight.frontend.parsers.tool_format import ToolFormat
from firstlight.frontend.prompted_tools import PROMPTED_NOTICE, describe_answer, describe_tools
from firstlight.frontend.template_needs import needs_of, unusual_variables
from firstlight.frontend.tokenizer import Tokenizer

END_MARK = "\U000f0000firstlight-continues-here"


def _stored_templates(folder: Path, tokenizer: Tokenizer) -> dict[str, str]:
    """By name. Files of their own come before what the tokenizer's settings hold."""
    files = {path.stem: read_text(path) for path in sorted(folder.glob("additional_chat_templates/*.jinja"))}
    if (folder / "chat_template.jinja").exists():
        return {"default": read_text(folder / "chat_template.jinja")} | files
    stored = tokenizer.settings.get("chat_template")
    stored = stored or read_json(folder / "chat_template.json", optional=True).get("chat_template")
    if isinstance(stored, list):
        stored = {item.get("name"): item.get("template") for item in stored if isinstance(item, dict)}
    named = stored if isinstance(stored, dict) else {"default": stored}
    return {str(name): source for name, source in named.items() if isinstance(source, str)} | files


def _given_template(value: str) -> str:
    if os.path.isfile(os.path.expanduser(value)):
        return read_text(Path(value).expanduser())
    if "{" not in value:
        message = f"--chat-template is {value!r}, which is neither a file nor a template."
        raise StartError(Cause.BAD_ARGUMENT, message, "correct the path, or drop the flag to use the model's template")
    return value


def _render(source: str, variables: dict[str, Any]) -> str:
    fuller = history.fuller_tools(variables["tools"])
    while True:
        try:
            return jinja.render(source, variables)
        except RequestError:
            raise
        except Exception as error:  # a template is a program, and fails as any can
            if (tools := next(fuller, None)) is None:
                raise RequestError(f"The chat template refused these messages: {error}", "messages") from error
            variables = variables | {"tools": tools}


class ChatTemplate:
    def __init__(
        self, folder: Path, tokenizer: Tokenizer, override: str | None, defaults: dict[str, Any], model_type: str = ""
    ) -> None:
        self._sources = {"default": _given_template(override)} if override else _stored_templates(folder, tokenizer)
        self.notices: list[str] = []
        self._log = OnceLog()
        if not self._sources and (builtin := builtin_template(folder, tokenizer, model_type)):
            self._sources, self.notices = {"default": builtin.source}, [builtin.notice]
        self._variables = tokenizer.special_tokens | defaults
        try:
            for source in self._sources.values():
                jinja.compile_template(source)
        except (jinja2.TemplateError, RecursionError) as error:
            cause = Cause.BAD_ARGUMENT if override else Cause.CHECKPOINT_CORRUPT
            message = f"The chat template does not parse, at line {getattr(error, 'lineno', 1)}: {error}"
            raise StartError(cause, message, "pass --chat-template with a corrected copy") from error

    def source(self, with_tools: bool = False) -> str | None:
        return (self._sources.get("tool_use") if with_tools else None) or self._sources.get("default")

    def named(self, given: str) -> str:
        """A stored template, if this is the name of one."""
        return self._sources.get(given, given)

    def render(
        self,
        messages: list[Message],
        *,
        tools: list[dict[str, Any]] | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        variables: dict[str, Any] | None = None,
        source: str | None = None,
        form: ToolFormat | None = None,
        calls_in_text: bool = False,
        answer_schema: dict[str, Any] | str | None = None,
    ) -> str:
        """`source` replaces the template, or names a stored one. `form` is that in which calls are read.

        With `calls_in_text`, the template sees nothing of tools, calls or results but text, and teaches no form.
        `answer_schema` is shown to the model.
        """
        source = self.named(source) if source else (calls_in_text and self.source()) or self.source(bool(tools))
        if source is None:
            raise RequestError("This model has no chat template: pass --chat-template, or use completions.", "messages")
        needs = needs_of(source, bool(tools) and not calls_in_text)
        if calls_in_text:
            needs = dataclasses.replace(needs, tools="described", calls="in_text", results_in_user_turn=True)
        if tools and form and needs.tools == "described":
            if form is PROMPTED:
                self._log.warn(PROMPTED_NOTICE)
            messages, tools = describe_tools(messages, tools, form), None
        if answer_schema is not None:
            messages = describe_answer(messages, answer_schema)
        messages, tools = history.fit(source, needs, form, messages, tools)
        if continue_final_message:
            if add_generation_prompt:
                raise RequestError(
                    "continue_final_message needs add_generation_prompt=false.", "continue_final_message"
                )
            content: Any = messages[-1]["content"] or ""
            ending = END_MARK if isinstance(content, str) else [{"type": "text", "text": END_MARK}]
            messages = [*messages[:-1], messages[-1] | {"content": content + ending}]
        if '"developer"' not in source and "'developer'" not in source:  # OpenAI's newer name for the system role
            messages = [item | {"role": "system"} if item["role"] == "developer" else item for item in messages]
        fixed = {"messages": messages, "tools": tools or None, "add_generation_prompt": add_generation_prompt}
        given = {"documents": None} | unusual_variables(source, tools) | self._variables | (variables or {}) | fixed
        if "enable_thinking" in given and "enable_thinking" not in source:  # DeepSeek's, Kimi's and Granite's name
            given.setdefault("thinking", given["enable_thinking"])
        text = _render(source, given)
        if continue_final_message and END_MARK not in text:
            raise RequestError("The chat template drops the final message, so it cannot be continued.", "messages")
        return text[: text.rindex(END_MARK)] if continue_final_message else text
