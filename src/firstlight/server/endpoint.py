"""The life of one POST: read and check it off the event loop, answer it, and stop the moment its client leaves."""

import asyncio
import uuid
from collections.abc import Callable
from contextlib import aclosing
from typing import Protocol

from starlette.datastructures import Headers
from starlette.types import Receive, Scope, Send

from firstlight.engine.request import Request
from firstlight.errors import RequestError
from firstlight.server.bridge import Answers
from firstlight.server.replies import Events, Json, error_response, json_response
from firstlight.server.service import Service

MAX_BODY_BYTES = 64 << 20
STREAM_HEADERS = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]


class Exchange(Protocol):
    """One checked call to a route. Building it may be slow and may raise RequestError."""

    requests: list[Request]
    streams: bool

    async def reply(self, answers: Answers) -> Json: ...

    def events(self, answers: Answers) -> Events:
        """The whole stream, with any error inside it."""


class _ClientLeftError(Exception):
    pass


async def _read_body(receive: Receive) -> bytearray:
    body = bytearray()
    while True:
        message = await receive()
        if message["type"] == "http.disconnect":
            raise _ClientLeftError
        body += message.get("body", b"")
        if len(body) > MAX_BODY_BYTES:
            raise RequestError(f"The request is larger than the limit of {MAX_BODY_BYTES >> 20} MiB.", status=413)
        if not message.get("more_body"):
            return body


async def _disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


class Endpoint:
    def __init__(self, service: Service, exchange: Callable[[Service, bytearray, str], Exchange]) -> None:
        self._service, self._exchange = service, exchange

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            body = await _read_body(receive)
        except _ClientLeftError:
            return
        except RequestError as error:
            await error_response(error)(scope, receive, send)
            return
        answering = asyncio.create_task(self._answer(body, scope, receive, send))
        watching = asyncio.create_task(_disconnect(receive))
        try:
            await asyncio.wait([answering, watching], return_when=asyncio.FIRST_COMPLETED)
        finally:
            answering.cancel()
            watching.cancel()
        if answering.done():
            answering.result()

    async def _answer(self, body: bytearray, scope: Scope, receive: Receive, send: Send) -> None:
        request_id = Headers(scope=scope).get("x-request-id") or uuid.uuid4().hex
        try:
            exchange = await asyncio.to_thread(self._exchange, self._service, body, request_id)
            with self._service.bridge.submit(exchange.requests) as answers:
                if exchange.streams:
                    await self._stream(exchange.events(answers), send)
                    return
                response = json_response(await exchange.reply(answers))
        except Exception as error:
            response = error_response(error)
        await response(scope, receive, send)

    @staticmethod
    async def _stream(events: Events, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": list(STREAM_HEADERS)})
        async with aclosing(events):
            async for piece in events:
                await send({"type": "http.response.body", "body": piece, "more_body": True})
        await send({"type": "http.response.body"})
