"""One schema's keywords, checked, and in one spelling whichever draft it follows.

What comes out has only keywords that restrict a value, and these differences from the 2020 draft:

- `type` is a set, in which a number is an "integer" or a "fraction"
- `enum` holds only scalars, and stands for `const` too
- `texts` are terms that a string has to match as a whole, in place of `pattern`
- `$ref`, `if` and the dependencies are spelled with `allOf`, `anyOf` and `not`
- `lost` says why a pattern was left out
"""

import math
from collections.abc import Callable
from typing import Any

from firstlight.frontend.patterns import regex_syntax, terms
from firstlight.frontend.patterns.terms import Term, UnsupportedError
from firstlight.frontend.schemas.formats import FORMATS

Schema = dict[str, Any]
TYPES = frozenset({"null", "boolean", "integer", "fraction", "string", "array", "object"})
NUMBERS = frozenset({"integer", "fraction"})
DECIMAL_START = "^(?!^[-+.]*$)"  # of pydantic's pattern for a Decimal, of which some forms lack the closing anchor


def _is_schema(value: Any) -> bool:
    return isinstance(value, (dict, bool))


def _is_number(value: Any) -> bool:
    return type(value) is int or (type(value) is float and math.isfinite(value))


def _is_text(value: Any) -> bool:
    return isinstance(value, str)


def _list_of(fits: Callable[[Any], bool]) -> Callable[[Any], bool]:
    return lambda value: isinstance(value, list) and all(map(fits, value))


def _map_of(*fitting: Callable[[Any], bool]) -> Callable[[Any], bool]:
    return lambda value: isinstance(value, dict) and all(any(fits(own) for fits in fitting) for own in value.values())


def _names_types(value: Any) -> bool:
    names = value if isinstance(value, list) else [value]
    return all(isinstance(name, str) and name in TYPES ^ {"fraction", "number"} for name in names)


COUNTS = [f"{end}{unit}" for end in ("min", "max") for unit in ("Length", "Items", "Properties", "Contains")]
_SHAPES: list[tuple[str, Callable[[Any], bool], str]] = [
    ("type", _names_types, "null, boolean, integer, number, string, array or object, or a list of those"),
    (
        "not if then else items contains propertyNames additionalProperties unevaluatedProperties unevaluatedItems",
        _is_schema,
        "a schema",
    ),
    ("allOf anyOf oneOf prefixItems", _list_of(_is_schema), "a list of schemas"),
    ("properties patternProperties", _map_of(_is_schema), "an object of schemas"),
    (
        "dependencies dependentSchemas dependentRequired",
        _map_of(_is_schema, _list_of(_is_text)),
        "an object of schemas, or of lists of names",
    ),
    ("required", _list_of(_is_text), "a list of names"),
    ("enum", lambda value: isinstance(value, list), "a list"),
    ("$ref $dynamicRef $recursiveRef pattern format", _is_text, "a string"),
    ("minimum maximum exclusiveMinimum exclusiveMaximum", _is_number, "a number"),
    ("multipleOf", lambda value: _is_number(value) and value > 0, "a number above 0"),
    (" ".join(COUNTS), lambda value: _is_number(value) and value >= 0 and value % 1 == 0, "a whole number, from 0"),
    ("uniqueItems", lambda value: isinstance(value, bool), "true or false"),
]
SHAPES = {keyword: (fits, wanted) for keywords, fits, wanted in _SHAPES for keyword in keywords.split()}


def type_of(value: Any) -> str:
    """A scalar's type, as one of `TYPES`."""
    if isinstance(value, (bool, str)) or value is None:
        return "null" if value is None else "string" if isinstance(value, str) else "boolean"
    return "fraction" if value % 1 else "integer"


@terms.cached_if_small
def pattern_term(source: str) -> Term:
    if source.startswith(DECIMAL_START):
        source = source.removesuffix("$") + "$"
    return regex_syntax.searching(source)


def _in_newest_draft(schema: Schema) -> Schema:
    own = {keyword: value for keyword, value in schema.items() if value is not None}  # some clients send null for unset
    if isinstance(own.get("items"), list):
        own["prefixItems"], own["items"] = own["items"], own.get("additionalItems", True)
    for bound, exclusive in (("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")):
        if isinstance(own.get(exclusive), bool) and own.pop(exclusive) and bound in own:
            own[exclusive] = own.pop(bound)
    return own


def _exactly(value: list[Any] | Schema) -> Schema:
    """A schema that only this array or object fits."""
    if isinstance(value, list):
        items = [{"const": item} for item in value]
        return {"type": "array", "prefixItems": items, "items": False, "minItems": len(value)}
    members = {key: {"const": item} for key, item in value.items()}
    return {"type": "object", "properties": members, "required": list(value), "additionalProperties": False}


def _spelled_out(own: Schema) -> list[Schema]:
    """Takes out the keywords that others can say, and returns schemas that say them."""
    found: list[Schema] = []
    if containers := [value for value in own.get("enum", ()) if isinstance(value, (list, dict))]:
        scalars = [value for value in own.pop("enum") if not isinstance(value, (list, dict))]
        found.append({"anyOf": [{"enum": scalars}, *map(_exactly, containers)]})
    condition, then, otherwise = own.pop("if", None), own.pop("then", True), own.pop("else", True)
    if condition is not None:
        found.append({"anyOf": [{"allOf": [condition, then]}, {"not": condition, "allOf": [otherwise]}]})
    for keyword in ("dependencies", "dependentSchemas", "dependentRequired"):
        for key, needed in own.pop(keyword, {}).items():
            present = {"required": [key], "allOf": [{"required": needed} if isinstance(needed, list) else needed]}
            found.append({"anyOf": [{"properties": {key: False}}, present]})
    return found


def _read_patterns(own: Schema) -> None:
    try:
        if "pattern" in own:
            own["texts"] = [pattern_term(own.pop("pattern"))]
    except UnsupportedError as error:
        own["lost"] = [("string", "pattern", str(error))]
    try:
        if "patternProperties" in own:
            own["patternProperties"] = {pattern_term(key): item for key, item in own["patternProperties"].items()}
    except UnsupportedError as error:
        own["lost"] = [*own.get("lost", ()), ("object", "patternProperties", str(error))]
        own["additionalProperties"] = {"anyOf": list(own.pop("patternProperties").values())}


def read_keywords(schema: Schema, resolve: Callable[[str], Any]) -> Schema:
    """Raises ValueError for a malformed keyword."""
    given = _in_newest_draft(schema)
    if given.pop("nullable", None) is True:  # OpenAPI's
        return {"anyOf": [given | ({"const": None} if schema.get("const", 0) is None else {}), {"type": "null"}]}
    own = {keyword: value for keyword, value in given.items() if keyword in SHAPES}
    for keyword, value in own.items():
        if not SHAPES[keyword][0](value):
            raise ValueError(f"{keyword} must be {SHAPES[keyword][1]}")
    own |= {keyword: int(own[keyword]) for keyword in COUNTS if keyword in own}
    more = [resolve(own.pop(keyword)) for keyword in ("$ref", "$dynamicRef", "$recursiveRef") if keyword in own]
    if "const" in schema:
        more += [{"enum": own["enum"]}] if "enum" in own else []
        own["enum"] = [schema["const"]]
    if "type" in own:
        names = set(own["type"] if isinstance(own["type"], list) else [own["type"]])
        own["type"] = TYPES & names | (NUMBERS if "number" in names else set())
    if given.get("contentEncoding") == "base64":  # zod 3's spelling
        own.setdefault("format", "base64")
    if own.get("format") not in FORMATS:
        own.pop("format", None)
    tag = given.get("discriminator")
    if isinstance(tag, dict) and isinstance(tag.get("propertyName"), str):  # pydantic needs it even with a default
        own["required"] = [*own.get("required", ()), tag["propertyName"]]
    try:
        _read_patterns(own)
    except ValueError as error:
        raise ValueError(f"a pattern does not parse: {error}") from error
    more += _spelled_out(own)
    return own | {"allOf": [*more, *own.get("allOf", ())]} if more else own
