"""The API key check."""

import hashlib
import hmac

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from firstlight.errors import RequestError
from firstlight.server.replies import error_response

OPEN_PATHS = ("/health", "/version", "/metrics")


def _digest(key: bytes) -> bytes:
    """Digests are compared, so that not even a key's length shows in the time taken."""
    return hashlib.sha256(key).digest()


class RequireKey:
    """Guards every path but the open ones, so that a new route is guarded from the start."""

    def __init__(self, app: ASGIApp, keys: tuple[str, ...], root_path: str) -> None:
        self._app = app
        self._digests = [_digest(key.encode()) for key in keys]
        self._open = {prefix + path for path in OPEN_PATHS for prefix in ("", root_path)}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["path"] in self._open or self._has_key(Headers(scope=scope)):
            await self._app(scope, receive, send)
        else:
            refusal = RequestError(
                "The API key is missing or wrong. Send it as: Authorization: Bearer KEY.", status=401
            )
            await error_response(refusal, scope)(scope, receive, send)

    def _has_key(self, headers: Headers) -> bool:
        scheme, _, bearer = headers.get("authorization", "").partition(" ")
        offered = [bearer.strip() if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")]
        digests = [_digest(key.encode("latin-1")) for key in offered]
        return sum(hmac.compare_digest(digest, known) for digest in digests for known in self._digests) > 0
