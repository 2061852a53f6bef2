"""JSON replies, event streams and errors, as they go on the wire."""

from http import HTTPStatus
from typing import Any

import msgspec
from starlette.responses import Response
from starlette.types import Scope

from firstlight.console import log
from firstlight.errors import EngineError, RequestError
from firstlight.frontend.turns import checkpoint

Json = dict[str, Any]
DONE = b"data: [DONE]\n\n"
KEEP_ALIVE = b": keep-alive\n\n"  # a comment, which clients pass over
ERROR_TYPES = {401: "AuthenticationError", 404: "NotFoundError", 429: "RateLimitError", 503: "ServiceUnavailableError"}
ANTHROPIC_TYPES = {
    401: "authentication_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
}
HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 408: {"Connection": "close"}, 429: {"Retry-After": "1"}}


class CodedError(RequestError):
    """Anthropic's SDKs act on its `code`."""

    def __init__(self, message: str, param: str, status: int, code: str) -> None:
        super().__init__(message, param, status)
        self.code = code


def json_response(content: Json, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(msgspec.json.encode(content), status, headers, "application/json")


def written(content: object) -> msgspec.Raw:
    """Part of a long reply, as JSON already: its dicts would take five times the memory."""
    checkpoint()
    return msgspec.Raw(msgspec.json.encode(content))


def event(content: Json, name: str | None = None) -> bytes:
    return (f"event: {name}\n".encode() if name else b"") + b"data: " + msgspec.json.encode(content) + b"\n\n"


def error_body(error: Exception) -> Json:
    """OpenAI's error shape. Anything unforeseen is logged in full, and the client learns only that it happened."""
    status, param, message = HTTPStatus.INTERNAL_SERVER_ERROR.value, None, str(error)
    if isinstance(error, RequestError):
        status, param = error.status, error.param
    elif not isinstance(error, EngineError):
        log.error("A request failed inside the server.", exc_info=error)
        message = "The server failed on this request. Its log has the cause."
    kind = ERROR_TYPES.get(status, "BadRequestError" if status < 500 else "InternalServerError")
    return {
        "error": {"message": message.encode(errors="replace").decode(), "type": kind, "param": param, "code": status}
    }


def anthropic_error_body(error: Exception) -> Json:
    details = error_body(error)["error"]
    kind = ANTHROPIC_TYPES.get(details["code"], "invalid_request_error" if details["code"] < 500 else "api_error")
    coded = {"details": {"error_code": error.code}} if isinstance(error, CodedError) else {}
    return {"type": "error", "error": details | {"type": kind} | coded}


def error_response(error: Exception, scope: Scope) -> Response:
    body = anthropic_error_body(error) if "/v1/messages" in scope["path"] else error_body(error)
    return json_response(body, body["error"]["code"], HEADERS.get(body["error"]["code"]))
