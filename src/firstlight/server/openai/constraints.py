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
    whitespace_pattern: str | None = None


class JsonSchema(msgspec.Struct):
    schema: dict[str, Any]


class ResponseFormat(msgspec.Struct):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None


class FunctionName(msgspec.Struct):
    name: str


class NamedChoice(msgspec.Struct):
    function: FunctionName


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
        match self.response_format:
            case ResponseFormat(type="json_object"):
                sources.append({"json_object": True})
            case ResponseFormat(type="json_schema", json_schema=None):
                raise RequestError("response_format needs json_schema, with a schema inside.", "response_format")
            case ResponseFormat(type="json_schema", json_schema=JsonSchema(schema=schema)):
                sources.append({"json": schema})
        given = [(key, value) for source in sources for key, value in source.items() if value not in (None, False)]
        if len(dict(given)) < len(given):
            raise RequestError("The request names two constraints on its output. Keep one.", "structured_outputs")
        return StructuredOutputsParams(**dict(given)) if given else None
