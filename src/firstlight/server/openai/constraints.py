"""The fields of a request that constrain the form of its reply."""

from typing import Any, Literal

import msgspec

from firstlight.config.structure import StructuredOutputsParams
from firstlight.errors import RequestError


class Structure(msgspec.Struct, forbid_unknown_fields=True):
    json: dict[str, Any] | str | None = None
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None
    json_object: bool | None = None
    disable_any_whitespace: bool | None = None
    disable_additional_properties: bool | None = None
    whitespace_pattern: str | None = None
    structural_tag: dict[str, Any] | str | None = None
    strict: bool | None = None


class JsonSchema(msgspec.Struct):
    schema: dict[str, Any]
    strict: bool | None = None


class ResponseFormat(msgspec.Struct):
    type: Literal["text", "json_object", "json_schema", "structural_tag"]
    json_schema: JsonSchema | None = None
    schema: dict[str, Any] | None = None  # where llama.cpp takes it
    strict: bool | None = None
    format: dict[str, Any] | None = None  # of a structural tag, whose older form has the next two instead
    structures: list[Any] | None = None
    triggers: list[str] | None = None

    def constraint(self) -> dict[str, Any]:
        """As fields of StructuredOutputsParams."""
        if self.type == "structural_tag":
            tag = {"format": self.format, "structures": self.structures, "triggers": self.triggers}
            return {"structural_tag": tag, "strict": self.strict}
        if self.type == "text":
            return {}
        if self.json_schema:
            return {"json": self.json_schema.schema, "strict": self.json_schema.strict or self.strict}
        if self.schema is None and self.type == "json_schema":
            raise RequestError("response_format needs json_schema, with a schema inside.", "response_format")
        return {"json_object": True} if self.schema is None else {"json": self.schema, "strict": self.strict}


class ToolName(msgspec.Struct):
    name: str


class NamedTool(msgspec.Struct):
    function: ToolName | None = None
    custom: ToolName | None = None

    @property
    def name(self) -> str:
        if (named := self.function or self.custom) is None:
            raise RequestError("tool_choice must name each tool in a function or a custom object.", "tool_choice")
        return named.name


class AllowedTools(msgspec.Struct):
    mode: Literal["auto", "required"]
    tools: list[NamedTool]


class NamedChoice(NamedTool):
    allowed_tools: AllowedTools | None = None


ToolChoice = Literal["none", "auto", "required"] | NamedChoice


class ConstraintFields(msgspec.Struct, kw_only=True):
    response_format: ResponseFormat | None = None
    structured_outputs: Structure | None = None
    guided_json: dict[str, Any] | str | None = None
    guided_regex: str | None = None
    guided_choice: list[str] | None = None
    guided_grammar: str | None = None
    guided_whitespace_pattern: str | None = None

    def structure(self) -> StructuredOutputsParams | None:
        """The one constraint that the request names, under any of its three spellings."""
        guided = {
            key: getattr(self, f"guided_{key}") for key in ("json", "regex", "choice", "grammar", "whitespace_pattern")
        }
        sources = [guided, msgspec.structs.asdict(self.structured_outputs or Structure())]
        sources += [self.response_format.constraint()] if self.response_format else []
        given = [(key, value) for source in sources for key, value in source.items() if value not in (None, False)]
        if len(dict(given)) < len(given):
            raise RequestError("The request names two constraints on its output. Keep one.", "structured_outputs")
        return StructuredOutputsParams(**dict(given)) if given else None
