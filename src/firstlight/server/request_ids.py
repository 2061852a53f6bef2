"""Gives each request an id: a sane X-Request-Id, or else its body's, or a new one. The reply carries it back."""

import re
import string
import urllib.parse
import uuid

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from firstlight.config import limits

SANE = re.compile(rf"[!-~]{{1,{limits.REQUEST_ID}}}")


class RequestIds:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        offered = Headers(scope=scope).get("x-request-id", "")
        from_header = bool(SANE.fullmatch(offered))
        state = {"request_id": offered if from_header else uuid.uuid4().hex, "id_is_from_header": from_header}

        async def send_with_id(message: Message) -> None:
            if message["type"] == "http.response.start":
                request_id = urllib.parse.quote(str(state["request_id"]), safe=string.punctuation)
                message["headers"] = [*message["headers"], (b"x-request-id", request_id.encode())]
            await send(message)

        await self._app({**scope, "state": state}, receive, send_with_id)
