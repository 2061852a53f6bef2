"""Describes the routes in OpenAPI 3.1, from the types of their bodies and from their docstrings."""

import inspect
import re
from collections.abc import Collection, Mapping

import msgspec
from starlette.routing import Route

from firstlight.server.endpoint import Post
from firstlight.server.replies import Json
from firstlight.server.web.reply_shapes import SHAPES, schema_of
from firstlight.version import __version__

REFERENCE = "#/components/schemas/{name}"
KEYS = {
    "bearer": {"type": "http", "scheme": "bearer", "description": "The key of --api-key or VLLM_API_KEY."},
    "header": {"type": "apiKey", "in": "header", "name": "X-Api-Key", "description": "The same key."},
}
STREAM = {"type": "string", "description": "Server-sent events, if `stream` is true. A later error is one of them."}
# The routes whose reply is not JSON.
CONTENT: dict[str, Json] = {
    "/": {"text/html": {}},
    "/health": {},
    "/ping": {},
    **{path: {"text/plain": {}} for path in ("/metrics", "/v1/load_lora_adapter", "/v1/unload_lora_adapter")},
}


class ErrorDetails(msgspec.Struct):
    """`param` is the field at fault, and `code` is the HTTP status."""

    message: str
    type: str
    param: str | None
    code: int


class Error(msgspec.Struct):
    """Anthropic's routes put `"type": "error"` beside `error`."""

    error: ErrorDetails


def _json(schema: Json) -> Json:
    return {"application/json": {"schema": schema}}


def _operation(route: Route, method: str, post: Post | None, bodies: Mapping[object, Json]) -> Json:
    text = post.summary if post else inspect.getdoc(route.endpoint) or ""
    summary, _, description = text.partition("\n\n")
    content = CONTENT.get(route.path, _json(schema_of(SHAPES.get(f"{method.upper()} {route.path_format}", Json))))
    # The routes that count a request's tokens take its body, but never stream.
    if post and "stream" in post.body.__struct_fields__ and not route.path.endswith("_tokens"):
        content = content | {"text/event-stream": {"schema": STREAM}}
    operation = {
        "operationId": "_".join([method, *re.findall(r"\w+", route.path_format)]),
        "summary": summary,
        "description": description,
        "parameters": [
            {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
            for name in route.param_convertors
        ],
        "requestBody": post and {"required": True, "content": _json(bodies[post.body])},
        "responses": {
            "200": {"description": "The reply."} | ({"content": content} if content else {}),
            "default": {"$ref": "#/components/responses/Error"},
        },
    }
    return {name: value for name, value in operation.items() if value}


def describe(routes: list[Route], posts: Mapping[str, Post], open_paths: Collection[str], has_key: bool) -> Json:
    kinds = [Error, *(post.body for post in posts.values())]
    references, schemas = msgspec.json.schema_components(kinds, ref_template=REFERENCE)
    bodies: dict[object, Json] = dict(zip(kinds, references, strict=True))
    paths: dict[str, Json] = {}
    for route in routes:
        for method in sorted((route.methods or set()) - {"HEAD"}) if route.include_in_schema else ():
            operation = _operation(route, method.lower(), posts.get(route.path) if method == "POST" else None, bodies)
            if route.path in open_paths:
                operation["security"] = []
            paths.setdefault(route.path_format, {})[method.lower()] = operation
    error = {"description": "An error, which names its cause.", "content": _json(bodies[Error])}
    return {
        "openapi": "3.1.0",
        "info": {"title": "firstlight", "version": __version__},
        "servers": [{"url": "."}],  # relative to this document, so it holds behind any proxy
        "security": [{name: []} for name in KEYS] if has_key else [],
        "paths": paths,
        "components": {"schemas": schemas, "responses": {"Error": error}, "securitySchemes": KEYS},
    }
