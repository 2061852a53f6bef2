"""The API key check."""

import hashlib
import hmac
from collections.abc import Iterable
from contextvars import ContextVar

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from firstlight.errors import RequestError
from firstlight.server.replies import error_response

OPEN_PATHS = ("/health", "/version", "/metrics")
caller: ContextVar[bytes] = ContextVar("caller", default=b"")  # the digest of the request's API key


def _digest(key: bytes) -> bytes:
    """Digests are compared, so that not even a key's length shows in the time taken."""
    return hashlib.sha256(key).digest()


class RequireKey:
    """Guards every path but the open ones, so that a new route is guarded from the start."""

    def __init__(self, app: ASGIApp, keys: tuple[str, ...], prefix: str, also_open: Iterable[str] = ()) -> None:
        self._app = app
        self._digests = [_digest(key.encode()) for key in keys]
        self._open = {prefix + path for path in (*OPEN_PATHS, *also_open)}
        self._open |= {path.removesuffix("/") for path in self._open}  # the bare prefix is sent on to PREFIX/

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        caller.set(key := self._matching_key(Headers(scope=scope)))
        if key or scope["path"] in self._open:
            await self._app(scope, receive, send)
        else:
            refusal = RequestError(
                "The API key is missing or wrong. Send it as: Authorization: Bearer KEY.", status=401
            )
            await error_response(refusal, scope)(scope, receive, send)

    def _matching_key(self, headers: Headers) -> bytes:
        scheme, _, bearer = headers.get("authorization", "").partition(" ")
        offered = [bearer.strip() if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")]
        digests = [_digest(key.encode("latin-1")) for key in offered]
        matches = [known for digest in digests for known in self._digests if hmac.compare_digest(digest, known)]
        return matches[0] if matches else b""
