"""Questions about a tool's JSON schema, for formats that do not write JSON. A schema may be malformed anywhere."""

from typing import Any

from firstlight.frontend.schemas.references import references, with_definitions

Schema = dict[str, Any]
DEFINITIONS = ("$defs", "definitions")
ANNOTATIONS = {"title", "description", "default", "examples", "deprecated", "$schema", "$comment", *DEFINITIONS}
TYPE_NAMES = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}
ALL_TYPES = (*TYPE_NAMES.values(), "null")
MOST_PROPERTIES = 64  # a grammar tracks which of them were written in the bits of one word
MOST_LENGTH = 100_000


def only(schema: Schema, *keywords: str) -> bool:
    """Whether nothing else restricts the value."""
    return schema.keys() <= ANNOTATIONS.union(keywords)


def type_name(value: Any) -> str:
    return TYPE_NAMES.get(type(value), "null")


def _target(reference: str, root: Schema) -> Any:
    found: Any = root if reference.split("/")[0] == "#" else None
    for step in reference.split("/")[1:]:
        found = found.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(found, dict) else None
    return found


def _branches(schema: Schema, exact: bool) -> list[Any] | None:
    declared = schema.get("type")
    for keyword in ("anyOf",) if exact else ("anyOf", "oneOf", "allOf"):
        if isinstance(schema.get(keyword), list) and (only(schema, keyword) if exact else declared is None):
            return list(schema[keyword])
    if isinstance(declared, list) and all(name in ALL_TYPES for name in declared):
        return [schema | {"type": name} for name in dict.fromkeys(declared)]
    if isinstance(schema.get("enum"), list) and only(schema, "type", "enum"):
        fitting = (None, declared, "integer" if declared == "number" else None)
        return [{"const": value} for value in schema["enum"] if declared is None or type_name(value) in fitting]
    return None


def alternatives(schema: Any, root: Schema, exact: bool = True) -> list[Schema]:
    """The schema as a list of simpler ones, of which a value has to match one.

    References, unions and enums are opened. With `exact`, only where that loses no restriction.
    """
    found, pending, seen = [], [schema], set()
    while pending:
        item = pending.pop()
        if not isinstance(item, dict):
            found.append({} if item is True else {"allOf": [item]})
        elif isinstance(reference := item.get("$ref"), str) and (only(item, "$ref") or not exact):
            pending += [] if reference in seen else [_target(reference, root)]
            seen.add(reference)
        elif (branches := _branches(item, exact)) is not None:
            pending += reversed(branches)
        else:
            found.append(item)
    return found


def types(schema: Any, root: Schema) -> set[str]:
    """The JSON types that a value may have. Empty if the schema does not say."""
    options = alternatives(schema, root, exact=False)
    names = [type_name(item["const"]) if "const" in item else item.get("type") for item in options]
    return {str(name) for name in names} if all(names) else set()


def parameter(root: Schema, key: str) -> Any:
    """The schema of one argument."""
    for item in alternatives(root, root, exact=False):
        if isinstance(listed := item.get("properties"), dict) and key in listed:
            return listed[key]
    return root.get("additionalProperties", {})


def bounds(schema: Schema, unit: str) -> tuple[int, int | None] | None:
    """A schema's minLength and maxLength, or minItems and maxItems. None if they are not sound."""
    least, most = schema.get(f"min{unit}", 0), schema.get(f"max{unit}")
    given = [least] if most is None else [least, most]
    sound = all(type(bound) is int and 0 <= bound <= MOST_LENGTH for bound in given) and given == sorted(given)
    return (least, most) if sound else None


def is_plain_string(schema: Schema, end: str) -> bool:
    """Whether a grammar can hold this string to its schema when it is written without escapes, up to `end`.

    A pattern has to be in the form that lowering gives it: anchored at both ends, and with no slash.
    """
    if schema.get("type", "string") == "string" and isinstance(schema.get("const"), str):
        return only(schema, "type", "const") and end not in schema["const"]
    plain = schema.get("type") == "string" and only(schema, "type", "minLength", "maxLength", "pattern")
    return plain and bounds(schema, "Length") is not None


def is_null(schema: Schema) -> bool:
    typed = schema.get("type") == "null" and only(schema, "type", "minLength", "maxLength")
    return typed or schema == {"const": None}


def is_any_boolean(schema: Schema) -> bool:
    return schema.get("type") == "boolean" and only(schema, "type")


def listed_properties(schema: Schema) -> tuple[Schema, list[str]] | None:
    """The properties and the required names of an object that lists what it holds. None for any other schema."""
    listed, required = schema.get("properties", {}), schema.get("required", [])
    if schema.get("type") != "object" or not only(schema, "type", "properties", "required", "additionalProperties"):
        return None
    if not isinstance(listed, dict) or not isinstance(required, list) or len(listed) > MOST_PROPERTIES:
        return None
    usable = all(isinstance(key, str) and key in listed for key in required) and False not in listed.values()
    return (listed, required) if usable and (listed or schema.get("additionalProperties") is False) else None


def is_divisible(root: Schema) -> bool:
    """Whether `standalone` works on its parts: every reference points into the definitions."""
    return all(reference.startswith("#/$defs/") for reference in references(root))


def standalone(schema: Any, root: Schema) -> Schema:
    """A part of a schema, with the definitions that it may refer to."""
    part = schema if isinstance(schema, dict) else {"allOf": [schema]}
    return with_definitions(part, root.get("$defs", {}))
