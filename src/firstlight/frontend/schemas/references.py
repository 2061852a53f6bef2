"""The definitions that a part of a schema refers to."""

from collections.abc import Mapping
from typing import Any

from firstlight.frontend.turns import checkpoint

PREFIX = "#/$defs/"


def references(value: Any) -> list[str]:
    children = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    own = [value["$ref"]] if isinstance(value, dict) and isinstance(value.get("$ref"), str) else []
    return own + [reference for child in children for reference in references(child)]


def with_definitions(schema: dict[str, Any], definitions: Mapping[str, Any]) -> dict[str, Any]:
    """The schema, with those of the definitions that it reaches."""
    reached, pending = {}, references(schema)
    while pending:
        checkpoint()
        if (name := pending.pop().removeprefix(PREFIX)) in definitions and name not in reached:
            reached[name] = definitions[name]
            pending += references(definitions[name])
    return schema | {"$defs": reached} if reached else schema
