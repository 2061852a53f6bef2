"""Which of a request's tools may be called, and which calls a grammar holds to their schemas."""

from dataclasses import dataclass
from typing import Literal

from firstlight.errors import RequestError
from firstlight.frontend.parsers.tool_format import ToolFormat
from firstlight.frontend.parsers.tools import Tools, held, read_tools
from firstlight.server.openai.constraints import NamedChoice
from firstlight.server.openai.protocol import ChatBody


@dataclass(frozen=True)
class Choice:
    mode: Literal["none", "auto", "required", "named"]
    tools: Tools  # those that may be called
    is_subset: bool = False  # the prompt shows others too

    @property
    def is_forced(self) -> bool:
        return self.mode in ("required", "named")


def read_choice(body: ChatBody) -> Choice:
    offered, given = read_tools(body.tools or []), body.tool_choice or "auto"
    if not isinstance(given, NamedChoice):
        choice = Choice(given, {} if given == "none" else offered)
    else:
        names = [tool.name for tool in given.allowed_tools.tools] if given.allowed_tools else [given.name]
        if (unknown := next((name for name in names if name not in offered), None)) is not None:
            raise RequestError(f"tool_choice names {unknown!r:.100}, which is not in tools.", "tool_choice")
        tools = {name: offered[name] for name in names}
        choice = Choice(given.allowed_tools.mode if given.allowed_tools else "named", tools, len(tools) < len(offered))
    if choice.is_forced and not choice.tools:
        raise RequestError("tool_choice asks for a call, but there are no tools.", "tool_choice")
    return choice if choice.tools else Choice("none", {})


def check_auto(choice: Choice, form: ToolFormat | None, is_enabled: bool) -> None:
    """Refuses what the mode `auto` cannot serve."""
    if not is_enabled or form is None:
        fix = 'Use "required" or name a function, or start the server with --enable-auto-tool-choice.'
        raise RequestError(f'tool_choice "auto" is switched off. {fix}', "tool_choice")
    if odd := next((name for name in choice.tools if not form.syntax.can_name(name)), None):
        raise RequestError(
            f"This model cannot call {odd!r:.100}: use only letters, digits, _ and - in a name.", "tools"
        )


def held_tools(choice: Choice, holds_all: bool, closes_objects: bool) -> Tools:
    """Strict and custom tools are always held to their schemas."""
    return {
        name: held(tool, closes_objects) if holds_all or tool.strict or tool.custom else tool
        for name, tool in choice.tools.items()
    }
