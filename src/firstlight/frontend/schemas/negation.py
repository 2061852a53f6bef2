"""The ways in which a value can fail a schema, each as a schema itself. `not`, `oneOf` and `if` are built on them."""

from typing import NamedTuple

from firstlight.frontend.patterns import terms
from firstlight.frontend.schemas.cases import Case, key_schemas
from firstlight.frontend.schemas.document import Document
from firstlight.frontend.schemas.keywords import TYPES, Schema

OPPOSITES = {
    "minimum": "exclusiveMaximum",
    "maximum": "exclusiveMinimum",
    "exclusiveMinimum": "maximum",
    "exclusiveMaximum": "minimum",
    "multipleOf": "indivisible",
}
UNITS = {"Length": "string", "Items": "array", "Properties": "object"}
# A value can fail these in more ways than are listed here.
PARTLY_NEGATED = {"oneOf", "format", "lost", "uniqueItems", "propertyNames", "patternProperties", "maxContains"}
PARTLY_NEGATED |= {"minContains", "additionalProperties", "items", "unevaluatedProperties", "unevaluatedItems"}


class Violations(NamedTuple):
    likely: list[Schema | bool]
    contrived: list[Schema | bool]  # a last resort: each adds a key that the case does not name, with a wrong value
    are_all: bool  # there is no other way to fail the schema


def _of_scalars(document: Document, own: Schema) -> list[Schema | bool]:
    make = document.make
    found: list[Schema | bool] = [make("number", **{to: own[key]}) for key, to in OPPOSITES.items() if key in own]
    found += [make(type=TYPES - own["type"])] if "type" in own else []
    found += [make(excluded=own["enum"])] if "enum" in own else []
    found += [make("string", texts=[terms.complement(term)]) for term in own.get("texts", ())]
    for unit, kind in UNITS.items():
        found += [make(kind, **{f"max{unit}": own[f"min{unit}"] - 1})] if own.get(f"min{unit}") else []
        found += [make(kind, **{f"min{unit}": own[f"max{unit}"] + 1})] if f"max{unit}" in own else []
    return found


def _of_arrays(document: Document, own: Schema) -> list[Schema | bool]:
    found: list[Schema | bool] = [
        document.make("array", minItems=place + 1, prefixItems=[True] * place + [document.negated(item)])
        for place, item in enumerate([*own.get("prefixItems", ()), own.get("items", True)])
        if item is not True
    ]
    if "contains" in own and own.get("minContains") != 0:
        found.append(document.make("array", items=document.negated(own["contains"])))
    return found


def _of_combinations(document: Document, own: Schema) -> list[Schema | bool]:
    found = list(map(document.negated, own.get("allOf", ())))
    found += [document.make(allOf=list(map(document.negated, own[key]))) for key in ("anyOf", "oneOf") if key in own]
    return found + ([own["not"]] if "not" in own else [])


def violations(document: Document, schema: Schema | bool, case: Case) -> Violations:
    """`case` is what else is known of the value."""
    if isinstance(schema, bool):
        return Violations([] if schema else [True], [], True)
    own = document.read(schema)
    likely: list[Schema | bool] = [document.make("object", properties={key: False}) for key in own.get("required", ())]
    contrived: list[Schema | bool] = []
    for key in case.keys | own.get("properties", {}):
        for member in key_schemas(own, key):
            if member is not True:
                wrong = document.make("object", required=[key], properties={key: document.negated(member)})
                (likely if key in case.keys else contrived).append(wrong)
    likely += _of_scalars(document, own) + _of_arrays(document, own) + _of_combinations(document, own)
    return Violations(likely, contrived, not own.keys() & PARTLY_NEGATED)
