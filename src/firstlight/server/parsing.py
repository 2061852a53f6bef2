"""Request bodies into typed structures, within the limits."""

import codecs
import gc
import re
from typing import Any, TypeVar

import msgspec

from firstlight.config import limits
from firstlight.console import log
from firstlight.errors import RequestError
from firstlight.frontend.turns import checkpoint

Body = TypeVar("Body", bound=msgspec.Struct)
MOST_UNKNOWN_LOGGED = 100
# Fields that other servers act on, and that would change the answer: refused, never ignored.
UNSUPPORTED = {
    "use_beam_search": "firstlight has no beam search; best_of is the nearest thing",
    "logits_processors": "firstlight runs no plug-ins",
    "chat_template": "the server's --chat-template sets the template",
    "functions": "send tools",
    "function_call": "send tool_choice",
    "prompt_embeds": "send text or token ids",
    "mm_processor_kwargs": "the server's --mm-processor-kwargs sets these",
    "structural_tag": "use response_format or tools",
    "suffix": "put the model's infilling tokens in the prompt",
    "audio": "this server writes only text",
    "web_search_options": "this server has no search",
    "kv_transfer_params": "firstlight does not transfer caches",
    "previous_response_id": "this server keeps no responses, so send the whole conversation as input",
    "conversation": "this server keeps no conversations, so send the whole of it as input",
    "background": "this server keeps no responses",
}
_logged: set[str] = set()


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
        raise RequestError(f"The request body is not valid JSON: {error}.") from error
    finally:
        gc.enable()
    if not isinstance(decoded, dict):
        raise RequestError("The request body must be a JSON object.")
    _check_depth(decoded)
    return decoded


def _mention_unknown(fields: dict[str, Any], kind: type[Body]) -> None:
    for name in fields.keys() - set(kind.__struct_encode_fields__):
        if name in UNSUPPORTED and fields[name] and fields[name] != "none":
            raise RequestError(f"{name} is not supported: {UNSUPPORTED[name]}.", name)
        if fields[name] is not None and name[:60] not in _logged and len(_logged) < MOST_UNKNOWN_LOGGED:
            _logged.add(name[:60])
            log.warning("A request had the field %r, which has no effect. This is logged once.", name[:60])


def convert(fields: dict[str, Any], kind: type[Body]) -> Body:
    checkpoint()
    _mention_unknown(fields, kind)
    try:
        return msgspec.convert(fields, kind, strict=False)
    except msgspec.ValidationError as error:
        field = re.search(r"`\$\.(\w+)", str(error)) or re.search(r"field `(\w+)`", str(error))
        message = str(error).replace("`$.", "`").replace(" - at ", " at ")
        raise RequestError(f"{message:.500}.", field[1] if field else None) from error
