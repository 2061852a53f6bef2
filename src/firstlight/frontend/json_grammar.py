"""JSON schemas, in llguidance's dialect of Lark."""

import json
from typing import Any

from firstlight.config import limits
from firstlight.config.structure import StructuredOutputsParams
from firstlight.console import listing, log
from firstlight.errors import RequestError
from firstlight.frontend.schemas.document import Note, SchemaError
from firstlight.frontend.schemas.lark_rules import json_rule
from firstlight.frontend.schemas.lowering import lower

# Enough for indented JSON. Without a cap, a model that is unsure fills its whole reply with spaces.
SOME_WHITESPACE = {"whitespace_pattern": r"[\x20\x09]{1,4}|\x0A{1,2}[\x20\x09]{0,24}"}
NO_WHITESPACE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
REMEMBERED = 4096
_logged: set[int] = set()  # a hash of each schema whose notes are in the log


def log_once(text: str, subject: str, notes: list[Note]) -> None:
    """Once for each text, since an agent sends the same schemas with every request."""
    if (key := hash((subject, text))) in _logged:
        return
    if len(_logged) >= REMEMBERED:
        _logged.clear()
    _logged.add(key)
    if lost := [str(note) for note in notes if not note.holds]:
        log.warning("%s has keywords that are not enforced, so a reply may break them: %s.", subject, listing(lost, 8))
    if narrowed := [str(note) for note in notes if note.holds]:
        log.info("%s is enforced more narrowly than it is written: %s.", subject, listing(narrowed, 8))


def enforceable(
    schema: Any, param: str, *, strict: bool = False, closes_objects: bool = False, subject: str = "The schema"
) -> dict[str, Any]:
    """What llguidance can enforce of a schema, or of its text. The rest is logged, or refused if `strict`."""
    try:
        text = schema if isinstance(schema, str) else json.dumps(schema, allow_nan=False, ensure_ascii=False)
        limits.check_limit(len(text), limits.GRAMMAR_BYTES, "bytes of schema or grammar", param)
        own = json.loads(text.removeprefix("\ufeff"))
    except RequestError:
        raise
    except (ValueError, TypeError, RecursionError) as error:
        raise RequestError(f"{subject} is not valid JSON: {error}.", param) from error
    if not isinstance(own, dict):
        raise RequestError(f"{subject} must be a JSON object.", param)
    try:
        lowered = lower(own, closes_objects)
    except SchemaError as error:
        raise RequestError(f"{subject} cannot be enforced: {error}.", param) from error
    if strict and (lost := [str(note) for note in lowered.notes if not note.holds]):
        fix = "Take that out, or set strict to false to have the rest enforced."
        raise RequestError(f"{subject} cannot be enforced strictly: {listing(lost)}. {fix}", param)
    if lowered.notes:
        log_once(text, subject, lowered.notes)
    return lowered.schema


def spacing_of(structure: StructuredOutputsParams) -> dict[str, Any]:
    if structure.whitespace_pattern == "":
        return {"whitespace_flexible": False}
    if structure.whitespace_pattern:
        return {"whitespace_pattern": structure.whitespace_pattern}
    return NO_WHITESPACE if structure.disable_any_whitespace else SOME_WHITESPACE


def answer_schema(schema: Any, structure: StructuredOutputsParams) -> dict[str, Any]:
    closes = structure.disable_additional_properties
    return enforceable(schema, "structured_outputs", strict=structure.strict, closes_objects=closes)


def given_schema(structure: StructuredOutputsParams) -> dict[str, Any] | str | None:
    return {"type": "object"} if structure.json_object else structure.json


def schema_grammar(structure: StructuredOutputsParams) -> str:
    schema = answer_schema(given_schema(structure), structure)
    return "start: " + json_rule(schema, spacing_of(structure))
