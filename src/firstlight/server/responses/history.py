"""A request's items as they are kept, and the stored items that it builds on."""

import uuid
from dataclasses import dataclass
from typing import Any

import msgspec

from firstlight.config import limits
from firstlight.errors import RequestError
from firstlight.frontend.turns import checkpoint
from firstlight.server.access import caller
from firstlight.server.parsing import decode
from firstlight.server.replies import Json
from firstlight.server.responses.store import Record, Store

PART_DEFAULTS: dict[str, Json] = {"output_text": {"annotations": []}, "input_image": {"detail": "auto"}}
ITEM_DEFAULTS: dict[str, Json] = {
    "reasoning": {"summary": []},
    **{kind: {"execution": "server"} for kind in ("tool_search_call", "tool_search_output")},
}


@dataclass
class History:
    earlier: list[Json]  # the items of the responses that it builds on
    own: list[Json]  # with each reference replaced by its item
    cache_salt: str | None


def items_of(chain: list[Record], with_last_output: bool = True) -> list[bytes]:
    items = [item for record in chain for item in (*record.inputs, *record.outputs.values())]
    return items if with_last_output else items[: len(items) - len(chain[-1].outputs)]


def _is_reference(item: Json) -> bool:
    kind = item.get("type")
    return kind == "item_reference" or (kind is None and "id" in item and not item.keys() & {"role", "content"})


def resolve(store: Store, sent: str | list[Json], previous: str | None, cache_salt: str | None) -> History:
    """Looks up the stored items that a request builds on, or refers to.

    A conversation stays under the salt that it began with, so that its text never enters a shared cache.
    """
    own: list[Json] = [{"role": "user", "content": sent}] if isinstance(sent, str) else sent
    chain = store.chain(previous, caller.get(), "previous_response_id", cache_salt) if previous else []
    cache_salt, stored = cache_salt or (chain[-1].cache_salt if chain else None), items_of(chain)
    earlier = len(stored)
    limits.check_limit(earlier + len(own), limits.MESSAGES, "items in its conversation", "input")
    for item in filter(_is_reference, own):
        checkpoint()
        content, record = store.item(str(item.get("id")), caller.get(), cache_salt)
        stored.append(content)
        cache_salt = cache_salt or record.cache_salt
    if sum(map(len, stored)) > limits.BODY_BYTES:
        limit = f"the limit of {limits.BODY_BYTES >> 20} MiB"
        raise RequestError(f"The stored conversation is larger than {limit}. Start a new one.", "previous_response_id")
    items = decode(b'{"items":[' + b",".join(stored) + b"]}")["items"]
    referred = iter(items[earlier:])
    return History(items[:earlier], [next(referred) if _is_reference(item) else item for item in own], cache_salt)


def _listed_part(part: Any, is_reply: bool) -> Any:
    part = {"text": part} if isinstance(part, str) else part
    if part.get("type", "text") in ("text", "input_text", "output_text") and "text" in part:
        part = part | {"type": "output_text" if is_reply else "input_text"}
    return PART_DEFAULTS.get(part.get("type"), {}) | {key: value for key, value in part.items() if key != "logprobs"}


def kept(item: Json) -> bytes:
    """A checked item, with the fields that a request may leave out and a listing must have."""
    checkpoint()
    item = {key: value for key, value in item.items() if value is not None}
    item = {"type": "message", "id": f"item_{uuid.uuid4().hex[:24]}", "status": "completed"} | item
    if item["type"] == "message":
        content, role = item.get("content", []), item.setdefault("role", "user")
        parts = [content] if isinstance(content, str) else content
        item["content"] = [_listed_part(part, role == "assistant") for part in parts]
    return msgspec.json.encode(ITEM_DEFAULTS.get(item["type"], {}) | item)
