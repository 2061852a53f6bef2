"""The tools of a Responses request, as the flat list that a model gets, and the way back from a call to its tool."""

from dataclasses import dataclass
from typing import Any, Literal

import msgspec

from firstlight.server.openai.translation import function_tool, left_out, read, tool_left_out, wrong
from firstlight.server.replies import Json
from firstlight.server.responses.local_tools import LOCAL_TOOLS

# The starts of the types that OpenAI runs itself, or whose actions only its models know.
HOSTED = (
    *("web_search", "file_search", "code_interpreter", "image_generation", "mcp", "computer", "clock", "video_read"),
    "programmatic_tool_calling",
)
NAMED = ("function", "custom")


class CustomFormat(msgspec.Struct):
    type: Literal["text", "grammar"] = "text"
    syntax: Literal["lark", "regex"] = "lark"
    definition: str = ""


class Skill(msgspec.Struct):
    name: str
    description: str
    path: str


class Environment(msgspec.Struct):
    type: str = "local"
    skills: list[dict[str, Any]] | None = None


class Tool(msgspec.Struct):
    type: str
    name: str = ""
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None
    format: CustomFormat = msgspec.field(default_factory=CustomFormat)
    tools: list[dict[str, Any]] = []
    defer_loading: bool = False
    allowed_callers: list[str] = msgspec.field(default_factory=lambda: ["direct"])
    execution: str = "server"
    environment: Environment | str = ""


class Reference(msgspec.Struct):
    """Names tools: in `tool_choice`, or in a change to the list."""

    type: str = "function"
    name: str | None = None
    namespace: str | None = None


class ToolChoice(Reference):
    mode: Literal["auto", "required"] = "auto"
    tools: list[Reference] = []


@dataclass
class Offer:
    type: str
    name: str
    namespace: str
    definition: Json  # as a chat request's tool
    is_deferred: bool = False
    is_removed: bool = False

    @property
    def flat_name(self) -> str:
        return flat_name(self.namespace, self.name)

    @property
    def reference(self) -> Json:
        kind = "custom" if self.type == "custom" else "function"
        return {"type": kind, kind: {"name": self.flat_name}}


def flat_name(namespace: str, name: str) -> str:
    """As in vLLM. Some of Codex's namespaces end with the separator already."""
    return f"{namespace.removesuffix('__')}__{name}" if namespace else name


def _is_hosted(tool: Tool) -> bool:
    in_container = isinstance(tool.environment, Environment) and tool.environment.type != "local"
    return tool.type.startswith(HOSTED) or in_container or (tool.type == "tool_search" and tool.execution != "client")


def _definition(tool: Tool, name: str, description: str | None, where: str) -> Json:
    if tool.type == "function":
        return function_tool(name, description, tool.parameters, tool.strict)
    if tool.type == "custom":
        grammar = {"grammar": {"syntax": tool.format.syntax, "definition": tool.format.definition}}
        form = {"type": tool.format.type} | (grammar if tool.format.type == "grammar" else {})
        return {"type": "custom", "custom": {"name": name, "description": description or "", "format": form}}
    local, listed = LOCAL_TOOLS[tool.type], isinstance(tool.environment, Environment) and tool.environment.skills
    skills = read(listed or [], list[Skill], f"{where}.environment.skills")
    lines = [f"The skill {skill.name}, in {skill.path}: {skill.description}" for skill in skills]
    # The item's type demands these very fields, so a grammar holds the call to them.
    strict = None if tool.parameters else True
    description = "\n".join([description or local.description, *lines])
    return function_tool(name, description, tool.parameters or local.schema, strict)


class Toolbox:
    def __init__(self, tools: list[Json]) -> None:
        self._offers: dict[str, Offer] = {}
        self._hosted: list[str] = []
        for index, tool in enumerate(tools):
            self.define(tool, f"tools[{index}]", may_replace=False)

    def define(
        self, fields: Json, where: str, may_replace: bool = True, loads: bool = False, namespace: Tool | None = None
    ) -> list[str]:
        """Returns the names under which the model gets it. `loads` is for a tool that a search has found."""
        tool = read(fields, Tool, where)
        if tool.type in (*NAMED, "namespace") and not tool.name:
            raise wrong(where, "needs a name, beside its type")
        if namespace and tool.type not in NAMED:
            raise wrong(where, "must be a function or a custom tool, inside a namespace")
        if tool.type == "namespace":
            members = ((member, f"{where}.tools[{index}]") for index, member in enumerate(tool.tools))
            return [name for member in members for name in self.define(*member, may_replace, loads, tool)]
        if _is_hosted(tool):
            self._hosted.append(tool.type)
            tool_left_out(tool.type)
            return []
        if tool.type not in (*NAMED, *LOCAL_TOOLS):
            raise wrong(where, f"has the type {tool.type!r:.60}, which is not known")
        if "direct" not in tool.allowed_callers:
            left_out("a tool that only hosted code may call (allowed_callers)", "this server runs no code")
            return []
        own_name, group = tool.name if tool.type in NAMED else tool.type, namespace.name if namespace else ""
        name, description, identity = flat_name(group, own_name), tool.description, (tool.type, own_name, group)
        if (old := self._offers.get(name)) and not (may_replace and (old.type, old.name, old.namespace) == identity):
            raise wrong(where, f"would reach the model as {name!r:.100}, as an earlier tool does. Rename one")
        if namespace and namespace.description:
            description = f"{description or ''}\n(In {namespace.name}: {namespace.description})".lstrip()
        is_deferred = tool.defer_loading and not loads
        self._offers[name] = Offer(*identity, _definition(tool, name, description, where), is_deferred)
        return [name]

    def find(self, reference: Reference, where: str) -> list[Offer]:
        """Empty for a hosted tool. A member of a namespace may go by its own name, if no other tool has that."""
        if reference.type in (*NAMED, "namespace") and not reference.name:
            raise wrong(where, "needs a name, beside its type")
        offers, name = self._offers.values(), flat_name(reference.namespace or "", reference.name or "")
        if reference.type.startswith(HOSTED) or reference.type in self._hosted:
            return []
        if reference.type == "namespace":
            found = [offer for offer in offers if offer.namespace == reference.name]
        elif reference.type not in NAMED:
            found = [offer for offer in offers if offer.type == reference.type]
        elif name in self._offers:
            found = [self._offers[name]]
        elif len(found := [offer for offer in offers if name in (offer.name, f"{offer.namespace}.{offer.name}")]) > 1:
            names = ", ".join(offer.flat_name for offer in found)
            raise wrong(where, f"names {name!r:.100}, which is in several namespaces. Name one of {names:.500}")
        if not found:
            raise wrong(where, f"names {name or reference.type!r:.100}, which is not in tools")
        return found

    def change(self, reference: Reference, is_added: bool, where: str) -> None:
        for offer in self.find(reference, where):
            offer.is_removed, offer.is_deferred = not is_added, False

    def remove_all(self) -> None:
        for offer in self._offers.values():
            offer.is_removed = True

    def load(self, name: str) -> None:
        if offer := self._offers.get(name):
            offer.is_deferred = False

    def called(self, name: str) -> Offer:
        """The tool that the model means. One that it made up goes to the client as a function, to be refused there."""
        return self._offers.get(name) or Offer("function", name, "", {})

    def chat_fields(self, choice: str | ToolChoice | None) -> Json:
        """Unless the client searches the deferred tools, the model gets them all."""
        chosen = self._choice(choice) if isinstance(choice, ToolChoice) else choice
        offers = [offer for offer in self._offers.values() if not offer.is_removed]
        searches = any(offer.type == "tool_search" for offer in offers)
        tools = [offer.definition for offer in offers if not (offer.is_deferred and searches)]
        if chosen == "required" and self._hosted and not tools:
            raise wrong("tool_choice", f"forces a call of {self._hosted[0]!r:.60}, which this server cannot run")
        return {"tools": tools, "tool_choice": chosen}

    def _choice(self, choice: ToolChoice) -> str | Json:
        is_list = choice.type == "allowed_tools"
        references, mode = (choice.tools, choice.mode) if is_list else ([choice], "required")
        offers = {offer.flat_name: offer for item in references for offer in self.find(item, "tool_choice")}
        if not offers and mode == "required":
            kind = references[0].type if references else "no tool"
            raise wrong("tool_choice", f"forces a call of {kind!r:.60}, which this server cannot run")
        for name in offers:
            self.load(name)
        allowed = [offer.reference for offer in offers.values()]
        if len(allowed) == 1 and not is_list:
            return allowed[0]
        return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": allowed}} if allowed else "none"
