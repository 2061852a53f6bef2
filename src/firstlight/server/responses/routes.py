"""The routes of OpenAI's Responses API."""

from functools import partial
from typing import Literal

import msgspec
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from firstlight.errors import RequestError
from firstlight.frontend.turns import checkpoint
from firstlight.server.access import caller
from firstlight.server.endpoint import Post
from firstlight.server.openai.translation import own_field_names, prompt_length
from firstlight.server.parsing import convert
from firstlight.server.replies import Json, json_response
from firstlight.server.responses.history import items_of
from firstlight.server.responses.reply import Responses
from firstlight.server.responses.request import OWN_NAMES, ResponsesBody, translate
from firstlight.server.responses.store import store_of
from firstlight.server.service import Service

PAGE_ITEMS = 100


class Page(msgspec.Struct):
    limit: int = 20
    order: Literal["asc", "desc"] = "desc"
    after: str | None = None


class Identified(msgspec.Struct):
    id: str


def count_tokens(service: Service, fields: Json, _: str) -> Json:
    with own_field_names(fields, OWN_NAMES):
        length = prompt_length(service, translate(service, fields).chat)
    return {"object": "response.input_tokens", "input_tokens": length}


POSTS = {
    "/v1/responses": Post(Responses, ResponsesBody, "Answer an input, in the Responses format."),
    "/v1/responses/input_tokens": Post(count_tokens, ResponsesBody, "Count the tokens of such a request."),
}


def _page(items: list[bytes], page: Page) -> bytes:
    if not 1 <= page.limit <= PAGE_ITEMS:
        raise RequestError(f"limit must be from 1 to {PAGE_ITEMS}.", "limit")
    items, ids = items if page.order == "asc" else items[::-1], []
    for item in items:
        checkpoint()
        ids.append(msgspec.json.decode(item, type=Identified).id)
    if page.after and page.after not in ids:
        raise RequestError(f"after is {page.after!r:.100}, which is none of this response's input items.", "after")
    start = len(ids) - ids[::-1].index(page.after) if page.after else 0  # the last with that id, so that paging ends
    end = min(start + page.limit, len(ids))
    first, last = (ids[start], ids[end - 1]) if start < end else ("", "")
    data = list(map(msgspec.Raw, items[start:end]))
    listing = {"object": "list", "data": data, "first_id": first, "last_id": last, "has_more": end < len(ids)}
    return msgspec.json.encode(listing)


def routes(service: Service) -> list[Route]:
    store = store_of(service)

    async def retrieve(request: Request) -> Response:
        """Fetch a stored response."""
        record = store.get(request.path_params["response_id"], caller.get())
        if request.query_params.get("stream", "").lower() in ("true", "1"):
            raise RequestError("A stored response cannot be streamed again. Fetch it whole.", "stream")
        return Response(record.response, media_type="application/json")

    async def delete(request: Request) -> Response:
        """Delete a stored response."""
        store.delete(response_id := request.path_params["response_id"], caller.get())
        return json_response({"id": response_id, "object": "response.deleted", "deleted": True})

    async def input_items(request: Request) -> Response:
        """List the items that a stored response answered, with those of the responses that it builds on.

        The query takes `limit` (1 to 100; 20 by default), `order` (`desc` or `asc`) and `after` (an item's id).
        """
        chain = store.chain(request.path_params["response_id"], caller.get(), "response_id")
        query = {key: value for key, value in request.query_params.items() if key in Page.__struct_fields__}
        page = convert(query, Page)
        items = items_of(chain, with_last_output=False)
        content = await service.offload.run(partial(_page, items, page), sum(map(len, items)))
        return Response(content, media_type="application/json")

    async def cancel(request: Request) -> Response:
        """Always refused, since no response is made in the background. To end one, close its connection."""
        store.get(request.path_params["response_id"], caller.get())
        raise RequestError("Cannot cancel a synchronous response. It has ended already.", "response_id")

    async def compact(_: Request) -> Response:
        """Always refused. Ask the model for a summary, and send that as input."""
        raise RequestError("Compaction is not supported. Ask the model for a summary, and send that as input.")

    return [
        Route("/v1/responses/compact", compact, methods=["POST"]),
        Route("/v1/responses/{response_id}", retrieve),
        Route("/v1/responses/{response_id}", delete, methods=["DELETE"]),
        Route("/v1/responses/{response_id}/input_items", input_items),
        Route("/v1/responses/{response_id}/cancel", cancel, methods=["POST"]),
    ]
