"""JSON schemas, in llguidance's dialect of Lark."""

import json
from typing import Any

from firstlight.config.structure import StructuredOutputsParams
from firstlight.errors import RequestError

# Enough for indented JSON. Without a cap, a model that is unsure fills its whole reply with spaces.
SOME_WHITESPACE = {"whitespace_pattern": r"[\x20\x09]{1,4}|\x0A{1,2}[\x20\x09]{0,24}"}
NO_WHITESPACE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


def json_rule(schema: Any, spacing: dict[str, Any], param: str) -> str:
    """A schema as the body of a Lark rule. Each such rule is a root for its own `$ref`s."""
    try:
        schema = json.loads(schema) if isinstance(schema, str) else schema
        if isinstance(schema, dict):
            return "%json " + json.dumps(schema | {"x-guidance": spacing}, allow_nan=False)
    except (ValueError, TypeError, RecursionError) as error:
        raise RequestError(f"The schema is not valid JSON: {error}.", param) from error
    raise RequestError("The schema must be a JSON object.", param)


def schema_grammar(structure: StructuredOutputsParams) -> str:
    spacing: dict[str, Any] = NO_WHITESPACE if structure.disable_any_whitespace else SOME_WHITESPACE
    if structure.whitespace_pattern:
        spacing = {"whitespace_pattern": structure.whitespace_pattern}
    return "start: " + json_rule(
        {"type": "object"} if structure.json_object else structure.json, spacing, "structured_outputs"
    )
