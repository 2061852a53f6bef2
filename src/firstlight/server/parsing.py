"""Request bodies into typed structures, within the limits."""

import codecs
import gc
import re
from typing import Any, TypeVar

import msgspec

from firstlight.config import limits
from firstlight.console import OnceLog
from firstlight.errors import RequestError
from firstlight.frontend.turns import checkpoint
from firstlight.server.verdicts import EVERYWHERE

Body = TypeVar("Body", bound=msgspec.Struct)
_once = OnceLog()
_HALF_A_PAIR = re.compile(rb"\\ud[89ab]..(?!\\ud)", re.IGNORECASE)


def _check_depth(content: Any) -> None:
    level = [content]
    for _ in range(limits.JSON_DEPTH):
        checkpoint()
        children = (child for item in level for child in (item.values() if type(item) is dict else item))
        if not (level := [child for child in children if type(child) in (dict, list)]):
            return
    raise RequestError(f"The request is nested deeper than the limit of {limits.JSON_DEPTH} levels.")


def decode(content: bytes | bytearray) -> dict[str, Any]:
    containers = content.count(b"[") + content.count(b"{")
    limits.check_limit(containers + content.count(b","), limits.JSON_VALUES, "commas and brackets")
    limits.check_limit(containers, limits.JSON_CONTAINERS, "opening brackets")
    gc.disable()  # or it would walk the new values again and again, all the while holding the GIL
    try:
        decoded = msgspec.json.decode(content.removeprefix(codecs.BOM_UTF8))
    except RecursionError:
        raise RequestError(f"The request is nested deeper than the limit of {limits.JSON_DEPTH} levels.") from None
    except (msgspec.DecodeError, UnicodeError) as error:
        cause = str(error)
        if "surrogate" in cause or _HALF_A_PAIR.search(content[-12:]):  # near the end, msgspec calls it truncated
            cause = "a string holds half of a UTF-16 surrogate pair, as when an emoji is cut in two"
        raise RequestError(f"The request body is not valid JSON: {cause}.") from error
    finally:
        gc.enable()
    if not isinstance(decoded, dict):
        raise RequestError("The request body must be a JSON object.")
    _check_depth(decoded)
    return decoded


def id_in(fields: dict[str, Any]) -> str | None:
    """The id that a body gives its request."""
    if (own := fields.get("request_id")) is None:
        return None
    if not (isinstance(own, str) and own.isprintable() and len(own) <= limits.REQUEST_ID):
        raise RequestError(f"request_id must be printable text of up to {limits.REQUEST_ID} characters.", "request_id")
    return own


def _judge_undeclared(fields: dict[str, Any], kind: type[Body]) -> None:
    verdicts, declared = getattr(kind, "verdicts", EVERYWHERE), set(kind.__struct_encode_fields__)
    for name, value in fields.items():
        if name in declared or value is None:
            continue
        if verdict := verdicts.get(name):
            verdict.check(name, value)
        else:
            _once.warn(f"A request had the field {name[:60]!r}, which has no effect.")


def convert(fields: dict[str, Any], kind: type[Body]) -> Body:
    """A field that `kind` does not declare is judged by its class's `verdicts`, and logged once if it has none there.

    If the class has `respelled`, that first gives other servers' fields their names here.
    """
    checkpoint()
    fields = getattr(kind, "respelled", dict)(fields)
    _judge_undeclared(fields, kind)
    try:
        return msgspec.convert(fields, kind, strict=False)
    except msgspec.ValidationError as error:
        field = re.search(r"`\$\.(\w+)", str(error)) or re.search(r"field `(\w+)`", str(error))
        message = re.sub(r"\.? - at ", " at ", str(error).replace("`$.", "`")).removesuffix(".")
        raise RequestError(f"{message:.500}.", field[1] if field else None) from error
